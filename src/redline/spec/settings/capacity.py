"""Divides a device's memory, and from that settles the cache, the context and the batch."""

from typing import NamedTuple

from redline.spec.cost import memory
from redline.spec.cost.cards import find_card
from redline.spec.cost.memory import GIB, pages_for, size_text
from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.parallel import ParallelConfig, SettingValues, layout_of
from redline.spec.settings.declaration import flag
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.table import Settings
from redline.spec.shape import ModelShape
from redline.spec.sharding import stage_shares
from redline.spec.step import PAGE_TOKENS, most_decoded_tokens

_CPU_CACHE_BYTES = 4 * GIB
_HOST_RESERVE_BYTES = 6 * GIB  # a GPU that shares the host's memory leaves this much to it
_GPU_SPARE_SHARE = 0.02  # for the allocator's rounding and fragments
_FP8_REMEDY = ", or use --kv-cache-dtype fp8_e4m3"
_USEFUL_CONTEXTS = 256  # the most full contexts in a default cache; only tiny models get there


class NoRoomError(SettingError):
    """The weights and the smallest cache do not fit the memory."""


class RankLoad(NamedTuple):
    """What one rank must hold, whatever the size of its cache."""

    share: ModelShape
    weights: int
    step: dict[str, int]  # by use
    page_bytes: int


class _Budget(NamedTuple):
    """The memory for weights and cache that one of vLLM's flags asks for."""

    flag: str
    asked: str  # the flag with its value
    static: int


def state_pages(shape: ModelShape, layout: ParallelConfig, kv_cache_dtype: str) -> int:
    """A request's state pages. All stages share one page table, so the largest need decides."""
    return max(memory.state_pages(share, kv_cache_dtype) for share in stage_shares(shape, layout))


def fullest_rank(
    settings: SettingValues, shape: ModelShape, stored_bytes: int, free: int, card: str = ""
) -> RankLoad:
    """The rank that has memory left for the fewest pages."""
    has_nvlink = (known := find_card(card)) is not None and known.link.name == "nvlink"
    layout, declared, loads = layout_of(settings), memory.declared_weight_bytes(shape), []
    for share in stage_shares(shape, layout):
        # The files may be in wider types than the configs declare.
        stored = stored_bytes * memory.declared_weight_bytes(share) // declared
        weights = memory.loaded_weight_bytes(share, stored)
        step = _step_parts(settings, share)
        if layout.is_linked:
            sizes = settings["device"], _step_tokens(settings, shape)
            step["collectives"] = memory.collective_bytes(share, layout, *sizes, has_nvlink)
        page_bytes = memory.stored_page_bytes(share, settings["kv_cache_dtype"])
        loads.append(RankLoad(share, weights, step, page_bytes))
    return min(loads, key=lambda of: (free - of.weights - sum(of.step.values())) / of.page_bytes)


def settle_capacity(
    pending: PendingSettings, shape: ModelShape, device: Gpu | Hardware, stored_bytes: int
) -> None:
    _check_context(pending, shape)
    free, usual_cache = device.free_memory, None
    where = f"on the {pending['device']} device"
    if isinstance(device, Hardware):
        usual_cache = _CPU_CACHE_BYTES
    elif device.shares_host_memory:
        left = _HOST_RESERVE_BYTES + shape.table_bytes * (pending["load_format"] != "dummy")
        free = usual_cache = max(free - left, 0)
        where += f", besides {size_text(left)} left to the host"
    share, weights, step, page_bytes = fullest_rank(
        pending,
        shape,
        stored_bytes,
        device.free_memory,
        device.name if isinstance(device, Gpu) else "",
    )
    workspace, layout = sum(step.values()), layout_of(pending)
    where += " for each rank" * (layout.gpus > 1)
    if pending["device"] == "cuda":
        workspace += int(free * _GPU_SPARE_SHARE)
    state = state_pages(shape, layout, pending["kv_cache_dtype"])
    if weights + workspace + (1 + state) * page_bytes > free:
        raise NoRoomError(
            f"the model does not fit: weights take {size_text(weights)} and a step "
            f"{size_text(workspace)}, but {size_text(free)} is free {where}; "
            "use a quantized checkpoint, free some memory or lower --chunked-prefill-size"
        )

    budget = _vllm_budget(pending, device, weights, workspace)
    static, remedies = _static_bytes(
        pending, free, weights, workspace, page_bytes, state, usual_cache, budget
    )
    pages = (static - weights) // page_bytes
    if pages <= state:
        asked = (
            budget.asked if budget else f"--mem-fraction-static {pending['mem_fraction_static']}"
        )
        step_note = ""
        if budget and budget.flag == "--gpu-memory-utilization":
            step_note = (
                f"; a step's {size_text(workspace)} count too, so lower --max-num-batched-tokens"
            )
        raise NoRoomError(
            f"{asked} leaves no cache: it allows {size_text(static)} of {size_text(free)} free, "
            f"and the weights take {size_text(weights)}{step_note}"
        )
    if pending["kv_cache_dtype"] != "fp8_e4m3":
        remedies += _FP8_REMEDY
    arithmetic = (
        f"{size_text(static)} of {size_text(free)} free, less {size_text(weights)} of weights, "
        f"holds {pages * PAGE_TOKENS} tokens of {page_bytes // PAGE_TOKENS} bytes; {remedies}"
    )
    _settle_cache(
        pending, pages, arithmetic, state, memory.state_bytes(share, pending["kv_cache_dtype"])
    )


def held_bytes(
    settings: Settings, shape: ModelShape, stored_bytes: int, free: int = 0, card: str = ""
) -> dict[str, int]:
    """What a server with these settings holds on its fullest device, by use.

    Pages and state share one allocation. This is its division with the most running requests.
    """
    _, weights, step, page_bytes = fullest_rank(settings, shape, stored_bytes, free, card)
    each = state_pages(shape, layout_of(settings), settings.kv_cache_dtype)
    state = settings.max_running_requests * each
    return {
        "weights": weights,
        "pages": (settings.max_total_tokens // PAGE_TOKENS - state) * page_bytes,
        "state": state * page_bytes,
        **step,
    }


def _step_tokens(settings: SettingValues, shape: ModelShape) -> int:
    decoded = most_decoded_tokens(settings["max_running_requests"], shape.drafts)
    return settings["chunked_prefill_size"] + decoded


def _step_parts(settings: SettingValues, shape: ModelShape) -> dict[str, int]:
    return memory.workspace_parts(
        shape,
        settings["device"],
        step_tokens=_step_tokens(settings, shape),
        rows=settings["max_running_requests"],
        context=settings["context_length"],
        pooled=layout_of(settings).attention_groups,
    )


def _check_context(pending: PendingSettings, shape: ModelShape) -> None:
    pending.derive("context_length", shape.context, "the model's limit")
    if pending["context_length"] > shape.context:
        raise SettingError(
            f"{flag(pending.spelling('context_length'))} {pending['context_length']} is more than "
            f"the model's {shape.context}; to go beyond it, set max_position_embeddings in "
            "--json-model-override-args"
        )


def _vllm_budget(
    pending: PendingSettings, device: Gpu | Hardware, weights: int, workspace: int
) -> _Budget | None:
    """vLLM's share is of all the device's memory, free or not, and includes the workspace."""
    total = max(device.free_memory, device.total_memory if isinstance(device, Gpu) else 0)
    # `holder` is the flag that decides the budget, and overrules the later ones.
    budget = None
    holder = "--mem-fraction-static" if "mem_fraction_static" in pending.requested else ""
    for name in "kv_cache_memory_bytes", "gpu_memory_utilization":
        value = pending.vllm_value(name)
        if value and holder:
            pending.overrule(name, f"{holder} is given")
        elif value:
            is_share, holder = name == "gpu_memory_utilization", flag(name)
            static = max(int(value * total) - workspace, 0) if is_share else weights + value
            budget = _Budget(holder, f"{holder} {value}", static)
    return budget


def _static_bytes(
    pending: PendingSettings,
    free: int,
    weights: int,
    workspace: int,
    page_bytes: int,
    state: int,
    usual_cache: int | None,
    budget: _Budget | None,
) -> tuple[int, str]:
    """The memory for weights and cache, and how the user could get more.

    `usual_cache` caps the default cache where the memory is the host's, and is None elsewhere.
    """
    name, most = "mem_fraction_static", free - workspace
    step_reason = f"the largest step needs {size_text(workspace)} of the {size_text(free)} free"
    at_most = "free some memory, lower --chunked-prefill-size"
    if budget and budget.static <= most:
        reason = f"{budget.asked} leaves {size_text(budget.static)} for the weights and the cache"
        pending.derive(name, _share(budget.static, free), reason)
        return budget.static, f"raise {budget.flag}"
    if budget:
        pending.limit(name, _share(most, free), f"{step_reason}, so {budget.asked} cannot be met")
        return most, at_most
    if name in pending.requested:
        if pending[name] * free <= most:
            return int(pending[name] * free), "raise --mem-fraction-static"
        pending.limit(name, _share(most, free), f"{step_reason}; lower --chunked-prefill-size")
        return most, at_most
    if usual_cache is not None:
        # Other programs need the host's memory, so more is taken only for a stated need.
        needed = max(pending.requested.get(n, 1) for n in ("max_total_tokens", "context_length"))
        cache = max(
            min(usual_cache, (most - weights) // 2), (pages_for(needed) + state) * page_bytes
        )
        if weights + cache < most:
            reason = f"{size_text(weights)} of weights and up to {size_text(cache)} of cache"
            pending.derive(name, _share(weights + cache, free), reason)
            remedy = "to take more of the host's memory, set --context-length or --max-total-tokens"
            return weights + cache, remedy
    pending.derive(name, _share(most, free), step_reason)
    return most, at_most


def _settle_cache(
    pending: PendingSettings, affordable_pages: int, arithmetic: str, state: int, state_bytes: int
) -> None:
    """`state` counts the pages that each request holds besides those of its tokens."""
    name, affordable = "max_total_tokens", affordable_pages * PAGE_TOKENS
    contexts = max(pending["max_running_requests"], _USEFUL_CONTEXTS)
    useful = contexts * (pages_for(pending["context_length"]) + state) * PAGE_TOKENS
    if useful < affordable:
        pending.derive(name, useful, f"enough for {contexts} requests of full length")
    pending.derive(name, affordable, arithmetic)
    if pending[name] > affordable:
        pending.limit(name, affordable, arithmetic)
    pages = pending[name] // PAGE_TOKENS
    pending.limit(name, pages * PAGE_TOKENS, f"the cache holds whole pages of {PAGE_TOKENS} tokens")

    tokens = pending[name]
    cause = arithmetic if tokens == affordable else f"--max-total-tokens is {tokens}"
    holding = f"{state} pages for its {size_text(state_bytes)} of recurrent state"
    if pages <= state:
        raise SettingError(
            f"{cause}, but a request takes {holding}; give at least {(state + 1) * PAGE_TOKENS}"
        )
    longest = tokens - state * PAGE_TOKENS
    if pending["context_length"] > longest:
        request = (
            f"a request of {pending['context_length']} tokens" + bool(state) * f" and {holding}"
        )
        pending.limit("context_length", longest, f"{request} would not fit the cache: {cause}")
    if pending["max_running_requests"] > (most := pages // (1 + state)):
        needs = f"a page of {PAGE_TOKENS} tokens" + bool(state) * f" and {holding}"
        reason = f"each request needs {needs}, and there are {pages}"
        cause = cause.removesuffix(_FP8_REMEDY) if state else cause  # state stays in fp32
        pending.limit("max_running_requests", most, f"{reason}: {cause}")


def _share(part: int, whole: int) -> float:
    return max(1000 * part // whole, 1) / 1000
