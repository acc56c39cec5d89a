"""Makes a plan: the layout, its capacity and floors, and what other choices would give."""

import contextlib
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec

from redline.lab.io.redaction import redact
from redline.lab.plan.fitting import Fit, fit_layout
from redline.lab.plan.machine import Machine
from redline.lab.plan.model import Model
from redline.spec.cost import memory
from redline.spec.cost.parallel_floor import step_floor
from redline.spec.errors import SettingError
from redline.spec.layers.blocks import MoeSpec
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.spellings import as_typed, flag_words
from redline.spec.settings.tiers import table_obstacle
from redline.spec.shape import ModelShape
from redline.spec.sharding import layout_problems, layouts_of
from redline.spec.step import PAGE_TOKENS

_FORMAT_VERSION = 1
_LENGTHS = 256, 1024, 8192, 32768
_CONVERSATION_LENGTHS = 32_000, 100_000, 200_000
_RANKING_CONCURRENCY = 64
_USUAL_HEAD_DRAFTS = 3  # the default limit is for n-gram drafts, and a head drafts fewer
_DRAFT_COUNTS = {"speculative_num_steps", "speculative_num_draft_tokens"}
_GPU_COUNTS = 2, 4, 8, 16, 32, 64


@dataclass(frozen=True)
class Question:
    """What the user asked `redline plan`."""

    model: Model
    requested: Mapping[str, Any]  # the server's settings, without the layout's
    machine: Machine
    layout: ParallelConfig | None = None  # None asks for the best one on `gpus`
    gpus: int = 1
    concurrency: tuple[int, ...] = ()
    request_tokens: int | None = None
    accept_length: float | None = None

    def fit(self, layout: ParallelConfig, **changes: Any) -> Fit:
        return fit_layout(self.model, {**self.requested, **changes}, self.machine, layout)

    def tokens(self, fit: Fit) -> int:
        return self.request_tokens or min(_LENGTHS[1], fit.resolved.context_length)


def make_plan(question: Question) -> dict[str, Any]:
    """The document that `plan --json` prints. Capacities are summed over all DP ranks."""
    ranked = [] if question.layout else _rank(question, question.gpus)
    fit = ranked[0] if ranked else question.fit(question.layout or ParallelConfig())
    _check_question(question, fit)
    settings, card = fit.resolved, question.machine.card
    on_gpu = card is not None and settings.device == "cuda"
    machine = question.machine if on_gpu else question.machine._replace(card=None)
    lengths = {n for n in _LENGTHS if n < settings.context_length}
    lengths |= {question.tokens(fit), settings.context_length}
    return {
        "format_version": _FORMAT_VERSION,
        "model": redact(settings.model_path),
        "family": fit.shape.family,
        "formats": _formats(fit.shape) | {"cache": settings.kv_cache_dtype},
        "checkpoint_bytes": question.model.checkpoint_bytes(fit.shape),
        "gpu": machine.card and machine.card.gpu.name,
        "gpus": fit.layout.gpus,
        "link": card.link.name if card and fit.layout.is_linked else None,
        **_summary(question, fit),
        "reason": fit.refusal or _limit_reason(fit),
        "weights_from": "tensors" if fit.weights_counted else "configs",
        "cache_bytes_per_token": memory.cache_bytes_per_token(fit.share, settings.kv_cache_dtype),
        "state_bytes_per_request": memory.state_bytes(fit.share, settings.kv_cache_dtype),
        "free_bytes_per_gpu": fit.free_bytes,
        "total_bytes_per_gpu": sum(fit.memory.values()),
        "memory": fit.memory,
        "caches": fit.layout.dp,
        "requests_held": [
            {"tokens": n, "room": fit.requests_held(n), "running": _at_once(fit, n)}
            for n in sorted(lengths)
            if fit.fits
        ],
        **_tiers(question, fit),
        "request_tokens": question.tokens(fit),
        "accept_length": question.accept_length,
        "floors": _floors(question, fit),
        "layouts": [_summary(question, one) | _speeds(question, one) for one in ranked if one.fits],
        "alternatives": [
            {"change": change} | _summary(question, other, **changes)
            for change, other, changes in _alternatives(question, fit)
        ],
        "inputs": machine.inputs(fit.layout.is_linked),
        "settings": redact(fit.settings(question.requested)),
    }


def obstacles(model: Model, fit: Fit) -> list[str]:
    """Why `redline serve` cannot run what was planned."""
    if model.mismatch:
        return [model.mismatch]
    if fit.resolved.device == "cpu":
        return []
    if model.shape.gpu_obstacle:
        return [f"it runs this model only on the CPU: {model.shape.gpu_obstacle}"]
    return list(layout_problems(model.shape, fit.layout, on_gpu=True))


def _check_question(question: Question, fit: Fit) -> None:
    if question.tokens(fit) > fit.shape.context:
        raise SettingError(f"--request-tokens is more than the model's {fit.shape.context}")
    most = 1 + fit.shape.drafts
    if question.accept_length and most == 1:
        raise SettingError("--accept-length needs speculation, which is off")
    if (question.accept_length or 1) > most:
        raise SettingError(f"--accept-length can be at most {most}: the drafts, and one token more")


def _summary(question: Question, fit: Fit, **changes: Any) -> dict[str, Any]:
    requested = {"model_path": fit.resolved.model_path, **question.requested, **changes}
    words = flag_words(redact(as_typed(requested)))
    blocked, host = obstacles(question.model, fit), question.machine.host_memory
    if host and fit.resolved.device == "cuda" and fit.resolved.load_format != "dummy":
        blocked += filter(None, [table_obstacle(fit.shape, host)])
    return {
        "layout": asdict(fit.layout) | {"name": str(fit.layout)},
        "fits": fit.fits,
        "weight_bytes_per_gpu": fit.memory["weights"],
        "max_total_tokens": fit.tokens,
        "max_running_requests": fit.running,
        "limited_by": fit.limited_by,
        "launch": shlex.join(["redline", "serve", *words, *fit.layout.flags]) if fit.fits else None,
        "launchable": fit.fits and not blocked,
        "obstacles": blocked,
    }


def _tiers(question: Question, fit: Fit) -> dict[str, Any]:
    """The host's figures are None if its cache would be sized from memory that is not known."""
    settings, machine, asked = fit.resolved, question.machine, question.requested
    is_off = settings.disable_radix_cache or asked.get("enable_hierarchical_cache") is False
    is_sized = asked.keys() & {"hicache_size", "hicache_ratio", "kv_offloading_size"}
    is_shared = machine.card and machine.card.gpu.shares_host_memory
    unknown = {} if machine.host_memory or is_off or is_sized or is_shared else {"host": None}
    lengths = {min(n, settings.context_length) for n in _CONVERSATION_LENGTHS}
    if question.request_tokens:
        lengths = {question.request_tokens}
    caches = fit.fits * fit.layout.dp
    tokens = {tier: caches * pages * PAGE_TOKENS for tier, pages in fit.tier_pages.items()}
    return {
        "tier_tokens": tokens | unknown,
        "conversations_held": [
            {"tokens": n, **fit.conversations_held(n), **unknown}
            for n in sorted(lengths)
            if fit.fits
        ],
    }


def _formats(shape: ModelShape) -> dict[str, str | None]:
    """The format of each group of matrices in memory, or None for a group that the model lacks."""
    blocks = [layer.mlp for layer in shape.layers]
    has_mlp = any(not isinstance(block, MoeSpec) or block.shared_width for block in blocks)
    return {
        "attention": shape.held_as(shape.attention_format),
        "mlp": shape.held_as(shape.mlp_format) if has_mlp else None,
        "experts": shape.expert_format if shape.moe else None,
    }


def _limit_reason(fit: Fit) -> str:
    origin = fit.resolved.origins["max_running_requests"]
    if origin.source == "limited":
        return origin.reason
    most = fit.requests_held(1)
    return f"--max-running-requests is {origin.reason or 'set'}; memory allows {most:,}"


def _at_once(fit: Fit, tokens: int) -> int:
    return min(fit.running, fit.requests_held(tokens))


def _floors(question: Question, fit: Fit) -> list[dict[str, Any]]:
    most = _at_once(fit, question.tokens(fit))
    levels = question.concurrency or (*(4**n for n in range(9) if 4**n < most), most)
    return [floor for level in levels if most and (floor := _floor(question, fit, level))]


def _floor(question: Question, fit: Fit, concurrency: int) -> dict[str, Any] | None:
    """One row of the floors. Requests beyond those that can run at once only wait."""
    card, tokens = question.machine.card, question.tokens(fit)
    running = min(concurrency, _at_once(fit, tokens))
    if not (card and card.ceilings and running and fit.resolved.device == "cuda"):
        return None
    shape = fit.shape
    if not question.accept_length:
        shape = msgspec.structs.replace(shape, drafts=0, uses_draft_head=False)
    elif shape.uses_draft_head and not _DRAFT_COUNTS & question.requested.keys():
        drafts = max(_USUAL_HEAD_DRAFTS, math.ceil(question.accept_length) - 1)
        shape = msgspec.structs.replace(shape, drafts=drafts)
    floor = step_floor(
        shape,
        fit.layout,
        card.ceilings,
        card.link,
        concurrency=running,
        context=tokens,
        fp8_cache=fit.resolved.kv_cache_dtype == "fp8_e4m3",
    )
    seconds = sum(floor.seconds.values())
    return {
        "concurrency": concurrency,
        "running": running,
        "step_ms": 1000 * seconds,
        "tokens_per_s": running * (question.accept_length or 1) / seconds,
        "experts_touched": floor.experts_touched,
        "tokens_per_expert": floor.tokens_per_expert,
        "collectives": len(floor.exchanges),
        "sent_bytes": sum(each.sent_bytes for each in floor.exchanges),
        "bound": max(floor.seconds, key=floor.seconds.__getitem__),
        **{f"{name}_ms": 1000 * part for name, part in floor.seconds.items()},
    }


def _speeds(question: Question, fit: Fit) -> dict[str, Any]:
    concurrency = max(question.concurrency, default=_RANKING_CONCURRENCY)
    alone, loaded = (_floor(question, fit, level) or {} for level in (1, concurrency))
    return {
        "concurrency": concurrency,
        "tokens_per_s": loaded.get("tokens_per_s"),
        "bound": loaded.get("bound"),
        "single_step_ms": alone.get("step_ms"),
    }


def _rank(question: Question, gpus: int) -> list[Fit]:
    """All layouts, the fastest first. Those that do not fit come last, the nearest miss first."""
    shape = question.fit(ParallelConfig()).shape
    if not question.model.shape.gpu_obstacle:  # a fit's shape ignores the GPU kernels' limits
        shape = ModelShape(**msgspec.structs.asdict(shape))
    fits = list(
        map(question.fit, layouts_of(shape, gpus, on_gpu=question.machine.card is not None))
    )

    def merit(fit: Fit) -> tuple[float, ...]:
        speed = _speeds(question, fit)["tokens_per_s"] or 0
        return fit.fits, round(speed), fit.tokens, -fit.memory["weights"]

    return sorted(fits, key=merit, reverse=True)


def _alternatives(question: Question, fit: Fit) -> Iterator[tuple[str, Fit, dict[str, Any]]]:
    layout = fit.layout
    if fit.resolved.device == "cpu":
        return
    if not fit.fits:
        for gpus in dict.fromkeys([layout.gpus, *(n for n in _GPU_COUNTS if n > layout.gpus)]):
            if (best := _rank(question, gpus)[0]).fits:
                yield f"{gpus} GPUs: {best.layout}", best, {}
                break
        return
    if fit.resolved.kv_cache_dtype != "fp8_e4m3":
        changes = {"kv_cache_dtype": "fp8_e4m3"}
        yield "--kv-cache-dtype fp8_e4m3", question.fit(layout, **changes), changes
    if layout.tp > 1 and layout.dp == 1:
        for dp in (n for n in range(2, layout.tp + 1) if layout.tp % n == 0):
            with contextlib.suppress(SettingError):  # these ranks do not divide the heads
                other = question.fit(replace(layout, dp=dp, dp_attention=True))
                yield f"--dp-size {dp} --enable-dp-attention", other, {}
