"""The resolved settings that a worker needs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from redline.spec.parallel import Part, RankInfo
from redline.spec.shape import ModelShape


@dataclass(frozen=True, kw_only=True)
class DiskConfig:
    folder: str
    identity: str  # a hash of all that fixes a page's bits
    part: str  # the subfolder for this rank's share of each page
    parts: int  # how many such subfolders this machine has
    sharers: int  # how many ranks write to this one
    limit: int  # bytes, for the whole folder
    removes_obsolete: bool  # this rank deletes other models' and builds' pages to keep to it


@dataclass(frozen=True)
class TierConfig:
    """A rank's cache below its device."""

    host_pages: int
    disk_pages: int
    sharer: Part  # its place among the ranks that hold the same pages
    shared_file: int | None  # the descriptor of their host memory, if there are several
    disk: DiskConfig | None


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """The executor builds one for each rank, and may send it to another process."""

    folder: Path
    shape: ModelShape  # the whole model's, not this rank's share
    device: str  # "cpu", or "cuda:N"
    cache_dtype: Literal["float32", "bfloat16", "fp8_e4m3"]
    rows: int  # the most running requests; each keeps one row of the worker's tables
    pages: int
    context: int  # positions per row
    step_tokens: int  # the most tokens in one step
    graph_rows: int = 0  # steps without prefill run as graphs up to this many requests
    prefill_graphs: bool = False
    two_batch_overlap: bool = False
    tile_tuning: bool = False  # at a first start on a card without a shipped table
    dummy_weights: bool = False
    seed: int = 0  # for dummy weights
    oea_baseline: int = 0
    state_pages: int = 0  # for each request
    # Set if KV pages travel to or from other servers, which are on this machine or beyond it.
    transfers: Literal["loopback", "network"] | None = None
    tiers: TierConfig | None = None
    rank: RankInfo = field(default_factory=RankInfo)
