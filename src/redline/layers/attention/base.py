"""What every attention layer offers to the decoder and to the worker."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from redline.kernels.batch import Arena, Batch, BlockOutput, SparseCache
from redline.layers.forward_pass import ForwardPass
from redline.spec.layers.cache import CacheLayout, LayerCache
from redline.spec.step import Ints, Step


class CacheMemory(NamedTuple):
    """One rank's KV cache and recurrent state. `spec/layers/cache.py` explains the layout."""

    layout: CacheLayout
    dtype: torch.dtype  # of cached keys and values
    drafts: int  # the most that a request's state has room for
    chunks: Tensor  # [chunks, pages, chunk bytes / 4], viewed as fp32
    arena: Arena  # the last chunk, and the tables of the requests' state pages


class SharedPicks(NamedTuple):
    """An MTP head's cache view, if its later draft passes attend to what the first picked."""

    cache: Any  # from `cache_view`
    picks: Tensor  # int32 [tokens, picks]
    positions: Tensor  # int32 [tokens] where the picks were made
    reused: bool  # if not, this is the first pass, which fills in both tensors


class Bucket(NamedTuple):
    """The most that one CUDA graph's steps can hold."""

    tokens: int
    spans: int
    has_prompts: bool
    chained: bool  # tokens may attend to others of the same step, and share their reads
    sm_count: int
    has_wgmma: bool
    only_reads: bool = False  # of the last layer's output, only the reads' rows are used


class Spans(NamedTuple):
    """Runs of consecutive tokens, each from one request."""

    firsts: Ints  # the index of the first token in the batch
    rows: Ints
    starts: Ints  # the first position
    lengths: Ints


class StepSpans(NamedTuple):
    """A step as the GPU's work lists need it."""

    generated: Spans
    decoding: NDArray[np.bool_]  # by generated span; the others are replayed after a preemption
    prompts: Spans
    snapshots: Sequence[tuple[int, int, int]]  # a row, the tokens before it, and its state table
    reads: Ints  # indices into the batch
    pages: Ints  # the host's copy of `Tables.pages`


# Gives a list's items and their count on the device. A list that the bucket lacks has no items.
ListViews = Callable[[str], tuple[Any, Tensor]]


class WorkLists(Protocol):
    """The int32 lists that an attention kind's GPU kernels walk, for one bucket.

    The worker reserves room for them in its input buffer, and copies them in with each step.
    """

    sizes: dict[str, tuple[int, int]]  # by the list's name: the most items, and the words of each

    def build(self, spans: StepSpans) -> dict[str, Ints]:
        """One step's items, by list."""

    def attach(self, batch: Batch, views: ListViews) -> Batch:
        """Returns the batch with the lists where the kernels look for them."""


class AttentionLayer:
    """Runs what an `AttentionSpec` describes. It is built from that, its weights and the kernels.

    A new kind subclasses this, and is added to `_ATTENTION` in `models/layer.py`. The methods
    after `cache_view` are called on one layer of each kind, on behalf of all its layers.
    """

    groups_prefixes = False  # whether `finds_prefixes` can be true
    is_last = False  # the `Decoder` sets it on its last layer
    shared_picks = 0  # if not 0, an MTP head's layer also takes `SharedPicks` of this width

    def __call__(self, x: Tensor, cache: Any, step: ForwardPass) -> BlockOutput:
        """Caches the batch's tokens, and attends. `cache` comes from `cache_view`."""
        raise NotImplementedError

    def store(self, x: Tensor, cache: Any, batch: Batch) -> None:
        """Only caches the tokens. An MTP head does this for those it does not draft from."""
        raise NotImplementedError

    def cache_view(self, memory: CacheMemory, placed: LayerCache) -> Any:
        """This layer's part of the cache, in the form that its kernels take."""
        return SparseCache(memory.arena, placed)

    def begin(self, step: ForwardPass) -> None:
        """Runs at the start of each forward pass."""

    def cpu_batch(self, batch: Batch, step: Step, memory: CacheMemory, accepted: Ints) -> Batch:
        """Adds what the CPU's kernels need. `accepted` counts each row's last accepted drafts."""
        return batch

    def work_lists(self, bucket: Bucket, memory: CacheMemory) -> WorkLists | None:
        return None

    def finds_prefixes(self, memory: CacheMemory, pages: Ints, rows: Ints, starts: Ints) -> bool:
        """Whether these decoding rows share so many pages that a `chained` bucket is faster."""
        return False

    def draft_items(self, bucket: int, sm_count: int, rows: Ints, reach: Ints) -> Ints | None:
        """The GPU's decode list for an MTP head's passes, in which no row goes beyond `reach`."""
        return None
