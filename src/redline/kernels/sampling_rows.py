"""Each request's sampling parameters, and the results, in the form that the kernels take."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from redline.spec.sampling import (
    MAX_LOGIT_BIASES,
    MAX_PROBES,
    MAX_STOP_IDS,
    MAX_TOP_LOGPROBS,
    RESULT_WORDS,
    Sampling,
)

# `struct Row` in ops/sampling/ranking.cuh has the same fields in the same order.
ROW = np.dtype(
    [
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("prompt_length", np.int32),
        ("min_new_tokens", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("top_logprobs", np.int32),
        ("probe_count", np.int32),
        ("stop_count", np.int32),
        ("bias_count", np.int32),
        ("masked", np.int32),
        ("probe_ids", np.int32, MAX_PROBES),
        ("stop_ids", np.int32, MAX_STOP_IDS),
        ("bias_ids", np.int32, MAX_LOGIT_BIASES),
        ("bias_values", np.float32, MAX_LOGIT_BIASES),
    ]
)
ROW_WORDS = ROW.itemsize // 4


class Samples(NamedTuple):
    """Output buffers, with one entry per row of logits. `StepResult` has the same fields."""

    tokens: Tensor  # int32 [reads]
    logprobs: Tensor  # fp32 [reads]
    top_ids: Tensor  # int32 [reads, MAX_TOP_LOGPROBS]
    top_logprobs: Tensor  # fp32 [reads, MAX_TOP_LOGPROBS]
    probe_logprobs: Tensor  # fp32 [reads, MAX_PROBES]

    @classmethod
    def empty(cls, reads: int, device: torch.device, pinned: bool = False) -> "Samples":
        def empty(dtype: torch.dtype, *width: int) -> Tensor:
            return torch.empty((reads, *width), dtype=dtype, device=device, pin_memory=pinned)

        return cls(
            empty(torch.int32),
            empty(torch.float32),
            empty(torch.int32, MAX_TOP_LOGPROBS),
            empty(torch.float32, MAX_TOP_LOGPROBS),
            empty(torch.float32, MAX_PROBES),
        )

    @classmethod
    def packed(cls, reads: int, device: torch.device) -> tuple[Tensor, "Samples"]:
        """One int32 buffer, and the five tensors that lie in it one after the other."""
        words = torch.empty(reads * RESULT_WORDS, dtype=torch.int32, device=device)
        like = cls.empty(reads, torch.device("meta"))
        parts = words.split([*(each.numel() for each in like), 2 * reads])
        return words, cls(
            *(a.view(b.dtype).view(b.shape) for a, b in zip(parts, like, strict=False))
        )


class VocabShare(NamedTuple):
    """How the logits are divided. Rank r answers for the `size` ids from `r * size` on."""

    vocab: int
    size: int
    ranks: int
    rank: int
    first_id: int  # of this rank's logits; the last shares start early, so that all are as long


def needs_all_logits(sampling: Sampling) -> bool:
    """Whether sample.cu may read more of a row than each segment's best token and its winner."""
    is_greedy = sampling.temperature == 0 or sampling.top_k == 1
    is_cut = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
    return bool(
        (is_cut and not is_greedy)
        or sampling.top_logprobs
        or sampling.probe_ids
        or sampling.grammar
        or sampling.logit_bias
        or (sampling.stop_ids and sampling.min_new_tokens)
        or sampling.repetition_penalty != 1
        or sampling.frequency_penalty
        or sampling.presence_penalty
    )


def encode_row(sampling: Sampling, prompt_length: int) -> NDArray[np.int32]:
    """A request's parameters as one ROW record, which is ROW_WORDS int32 words."""
    record = np.zeros(1, ROW)
    record["seed_high"], record["seed_low"] = divmod(sampling.seed, 2**32)
    record["masked"] = bool(sampling.grammar)
    for name in ROW.fields or ():
        if name in Sampling.__struct_fields__ and not name.endswith("_ids"):
            record[name] = getattr(sampling, name)
    # The kernels count generated tokens from `prompt_length` on, also towards the minimum.
    record["prompt_length"] = prompt_length - sampling.generated_in_prompt
    record["min_new_tokens"] += sampling.generated_in_prompt
    for name, values in (
        ("probe_ids", sampling.probe_ids),
        ("stop_ids", sampling.stop_ids),
        ("bias_ids", [token for token, _ in sampling.logit_bias]),
        ("bias_values", [bias for _, bias in sampling.logit_bias]),
    ):
        record[name][0, : len(values)] = values
        record[name.split("_")[0] + "_count"] = len(values)
    return record.view(np.int32)
