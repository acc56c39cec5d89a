"""The settings of the device, of several ranks, and of a prefill/decode pair."""

from dataclasses import dataclass
from typing import Literal

from redline.spec.parallel import MAX_GPUS
from redline.spec.settings.declaration import declare
from redline.spec.settings.kinds import (
    Address,
    Choice,
    Integer,
    Seconds,
    Switch,
    Text,
    Texts,
)

_DEVICE, _LAYOUT, _DISAGG = "Device", "Several devices", "Prefill/decode disaggregation"
_RANKS = Integer(1, MAX_GPUS)


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    device: Literal["cpu", "cuda"] = declare(
        _DEVICE,
        Choice(("auto", "cpu", "cuda")),
        "auto",
        "auto uses a GPU of compute capability 9.0 or later if there is one, and otherwise the "
        "CPU.",
    )
    base_gpu_id: int = declare(
        _DEVICE,
        Integer(0),
        0,
        "The index of the visible GPU to use, or of the first one if there are several ranks.",
    )
    disable_tile_tuning: bool = declare(
        _DEVICE,
        Switch(),
        False,
        "Skip the minute in which a model's first start tunes its most used GEMM tiles, on a GPU "
        "for which no tuned table ships. Answers are the same.",
    )

    tp_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Tensor parallelism: the number of ranks that each hold a shard of every layer.",
        "tensor_parallel_size",
    )
    pp_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Pipeline parallelism: the number of stages that each hold some of the layers.",
        "pipeline_parallel_size",
    )
    ep_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Expert parallelism: the --tp-size ranks form this many groups, each with different "
        "experts.",
        "ep",
        "expert_parallel_size",
    )
    dp_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Data parallelism: the number of DP ranks, each with its own requests and KV cache. They "
        "are whole replicas, unless --enable-dp-attention is set.",
        "data_parallel_size",
    )
    enable_dp_attention: bool = declare(
        _LAYOUT,
        Switch(),
        False,
        "Divide the --tp-size ranks into --dp-size groups. Each group runs attention for its own "
        "requests, and all share the MLPs and experts.",
    )
    attn_dp_size: int = declare(
        _LAYOUT, _RANKS, None, "The same as --dp-size with --enable-dp-attention."
    )
    enable_dp_lm_head: bool = declare(
        _LAYOUT,
        Switch(),
        False,
        "Always on with --enable-dp-attention: each DP rank has its own LM head.",
    )
    gpu_id_step: int = declare(
        _LAYOUT,
        Integer(0),
        1,
        "The distance between the GPU indices of consecutive ranks. 0 puts all ranks on one GPU, "
        "for tests.",
    )
    collective_backend: Literal["symmetric", "host", "nccl", "gloo"] | None = declare(
        _LAYOUT,
        Choice(("auto", "symmetric", "host", "nccl", "gloo")),
        "auto",
        "What carries the all-reduces. With symmetric (peer memory) or host (pinned memory), a "
        "small one takes a single launch, and NCCL carries the rest. On CPUs, auto is gloo. On "
        "GPUs, auto checks and times each at start-up. Answers are the same with each.",
    )
    disable_custom_all_reduce: bool = declare(
        _LAYOUT, Switch(), False, "Use NCCL for the all-reduce, without trying another way."
    )
    disable_two_batch_overlap: bool = declare(
        _LAYOUT,
        Switch(),
        False,
        "Run every step whole. Otherwise, where the link is slow enough, a large step runs as two "
        "halves, so that one's all-reduce overlaps the other's arithmetic. Answers are the same.",
    )
    enable_flashinfer_allreduce_fusion: bool = declare(
        _LAYOUT,
        Switch(),
        False,
        "Always on with --tp-size, on any card: one kernel does the all-reduce's sum in a fixed "
        "order, the residual add and the norm.",
    )
    enable_mscclpp: bool = declare(
        _LAYOUT, Switch(), False, "Always on with --tp-size: a small all-reduce takes one exchange."
    )
    nnodes: int = declare(
        _LAYOUT, _RANKS, 1, "The number of machines that the ranks are spread over."
    )
    node_rank: int = declare(
        _LAYOUT,
        Integer(0, MAX_GPUS - 1),
        0,
        "The index of this machine among the --nnodes. Node 0 serves HTTP.",
    )
    dist_init_addr: str | None = declare(
        _LAYOUT,
        Address(),
        None,
        "The address and port on which node 0 waits for the other nodes.",
        "nccl_init_addr",
    )
    dist_timeout: float = declare(
        _LAYOUT,
        Seconds(),
        1800.0,
        "How long the nodes wait for each other at start-up, and a rank that has loaded its "
        "weights for the others.",
    )

    disaggregation_mode: Literal["null", "prefill", "decode"] = declare(
        _DISAGG,
        Choice(("null", "prefill", "decode")),
        "null",
        "Makes this the prefill server or the decode server of a pair behind sglang-router. With "
        "null, one server does both.",
    )
    disaggregation_bootstrap_port: int = declare(
        _DISAGG,
        Integer(1, 65535),
        8998,
        "The port on which a prefill server listens for decode servers.",
    )
    disaggregation_transfer_backend: str | None = declare(
        _DISAGG, Text(), None, "Always nixl: the KV cache moves between servers through NIXL."
    )
    disaggregation_allowed_hosts: tuple[str, ...] | None = declare(
        _DISAGG,
        Texts(),
        None,
        "The prefill servers that a decode server may connect to, as names, addresses or networks. "
        "Default: its own machine.",
    )
    disaggregation_timeout: float = declare(
        _DISAGG,
        Seconds(),
        300.0,
        "How long a decode server waits for the prefill server to compute a prompt.",
    )
