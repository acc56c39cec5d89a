"""Settles how many ranks there are, where they run, and how they reach each other."""

from typing import Literal

from redline.spec.errors import SettingError
from redline.spec.parallel import MAX_GPUS, ParallelConfig, SettingValues, layout_of
from redline.spec.settings.kinds import Address
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.vllm_flags import VLLM_MASTER_PORT


def settle_layout(pending: PendingSettings) -> ParallelConfig:
    """Settles the parallel sizes, which depend on neither the model nor the hardware."""
    if pending.vllm_value("enable_expert_parallel"):
        _spread_experts(pending)
    if groups := pending["attn_dp_size"]:
        if groups > 1 and pending.requested.get("dp_size", groups) != groups:
            raise SettingError("--attn-dp-size and --dp-size differ; give one of them")
        if groups > 1:
            pending.fix("dp_size", groups, "follows --attn-dp-size")
        pending.fix("enable_dp_attention", groups > 1, "follows --attn-dp-size")
    if pending["dp_size"] == 1:
        pending.fix("enable_dp_attention", False, "--dp-size is 1")
    layout = layout_of(pending)
    pending.derive("attn_dp_size", layout.attention_groups, "follows --enable-dp-attention")
    pending.fix("enable_dp_lm_head", layout.dp_attention, "follows --enable-dp-attention")
    for name, always in (
        ("enable_flashinfer_allreduce_fusion", "the ranks' sums are always fused with the norm"),
        ("enable_mscclpp", "a small sum always takes one exchange"),
    ):
        pending.fix(name, layout.tp > 1, always if layout.tp > 1 else "--tp-size is 1")
    if layout.dp_attention:
        pending.fix(
            "oea_baseline", 0, "under --enable-dp-attention the groups' steps differ in kind"
        )
    _settle_nodes(pending, layout)
    _settle_disaggregation(pending)
    return layout


def _spread_experts(pending: PendingSettings) -> None:
    """In vLLM, -tp is the size of each DP rank, and the experts are divided among all GPUs."""
    name, groups = "enable_expert_parallel", pending["dp_size"]
    if groups > 1 and not (pending["enable_dp_attention"] or pending["attn_dp_size"]):
        each = pending["tp_size"]
        if each * groups > MAX_GPUS:
            raise SettingError(f"{groups} DP ranks of {each} are more than {MAX_GPUS} ranks")
        reason = f"with --enable-expert-parallel, {groups} DP ranks of {each} share the experts"
        pending.restate("tp_size", each * groups, reason)
        pending.restate("enable_dp_attention", True, reason)
    pending.translate(name, "ep_size", pending["tp_size"])


def ranks_here(settings: SettingValues) -> range:
    """The ranks on this node."""
    count = layout_of(settings).gpus // settings["nnodes"]
    return range(settings["node_rank"] * count, (settings["node_rank"] + 1) * count)


def gpus_here(settings: SettingValues) -> list[int]:
    """The index of the GPU of each rank on this node."""
    first, step = settings["base_gpu_id"], settings["gpu_id_step"]
    return [first + step * n for n in range(len(ranks_here(settings)))]


def collective_library(settings: SettingValues) -> Literal["nccl", "gloo"]:
    """The library that carries all collectives except the small all-reduces."""
    backend, shares_gpu = settings["collective_backend"], settings["gpu_id_step"] == 0
    return "gloo" if backend == "gloo" or (backend == "host" and shares_gpu) else "nccl"


def settle_collectives(pending: PendingSettings, layout: ParallelConfig) -> None:
    """Runs once the device is settled. The back end stays open if a start-up probe must choose."""
    name, gpus = "collective_backend", gpus_here(pending)
    pending.reopen(name)
    if pending["device"] == "cpu" or len(gpus) == 1:
        pending.fix("gpu_id_step", 1, "no two ranks here run on GPUs")
    if not layout.is_linked:
        for unused, value in (name, None), ("disable_custom_all_reduce", False):
            pending.fix(unused, value, "no ranks exchange anything")
    elif pending["device"] == "cpu":
        pending.fix(name, "gloo", "the model runs on the CPU")
    elif len(set(gpus)) < len(gpus):
        if pending[name] != "host" or len(gpus) % layout.tp or pending["disable_custom_all_reduce"]:
            pending.fix(name, "gloo", "NCCL refuses two ranks on one GPU")
    elif pending[name] != "gloo":
        for holds, reason in (
            (layout.tp == 1, "a pipeline only sends from one stage to the next"),
            (len(gpus) % layout.tp, "a stage's ranks are on several machines"),
            (pending["disable_custom_all_reduce"], "--disable-custom-all-reduce is set"),
        ):
            if holds:
                pending.fix(name, "nccl", reason)
    for holds, reason in (
        (layout.tp == 1, "--tp-size is 1"),
        (layout.dp_attention, "under --enable-dp-attention every step runs whole"),
        (pending[name] == "gloo" or len(set(gpus)) < len(gpus), "gloo's exchanges block the host"),
    ):
        if holds:
            pending.fix("disable_two_batch_overlap", True, reason)


def _settle_nodes(pending: PendingSettings, layout: ParallelConfig) -> None:
    nodes, host, port = pending["nnodes"], *map(pending.vllm_value, ("master_addr", "master_port"))
    if host or port:
        host = host or "127.0.0.1"
        address = f"{f'[{host}]' if ':' in host else host}:{port or VLLM_MASTER_PORT}"
        try:
            Address().check(address)
        except ValueError:
            raise SettingError(f"--master-addr must be a host, not {host[:80]!r}") from None
        given = "master_addr" if pending.vllm_value("master_addr") else "master_port"
        pending.translate(given, "dist_init_addr", address)
    if pending.vllm_value("headless") and not pending["node_rank"]:
        raise SettingError("--headless needs a --node-rank above 0, since node 0 serves HTTP")
    if pending["node_rank"] >= nodes:
        raise SettingError(
            f"--node-rank must be below --nnodes {nodes}, not {pending['node_rank']}"
        )
    if layout.gpus % nodes:
        raise SettingError(
            f"--nnodes {nodes} must divide the {layout.gpus} ranks of the layout ({layout})"
        )
    if nodes > 1 and not pending["dist_init_addr"]:
        raise SettingError("--nnodes needs --dist-init-addr: node 0's address, and a free port")
    if nodes == 1:
        pending.fix("dist_init_addr", None, "--nnodes is 1, so the ranks meet on loopback")


def _settle_disaggregation(pending: PendingSettings) -> None:
    name = "disaggregation_transfer_backend"
    if pending["disaggregation_mode"] == "null":
        pending.fix(name, None, "one server does both prefill and decode")
        return
    pending.fix(name, "nixl", "only NIXL moves caches")
    pending.fix("disable_radix_cache", False, "a prompt moves between servers as a cached prefix")
