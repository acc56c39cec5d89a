"""One model in one layout on one machine, settled by the function that the server calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from redline.lab.plan.machine import Machine
from redline.lab.plan.model import Model
from redline.spec import memory
from redline.spec.capacity import NoRoomError, held_bytes
from redline.spec.errors import SettingError
from redline.spec.hardware import Hardware
from redline.spec.parallel import Layout, Share, check_layout, stage_shares, tensor_share
from redline.spec.resolve import resolve
from redline.spec.settings import Settings, validate
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS

__all__ = ["Fit", "fit_layout"]

_AMPLE_BYTES = 2**56
_COLLECTIVE_BYTES = memory.GIB // 2  # an estimate of NCCL's buffers
_FROM_MEMORY = (
    "mem_fraction_static",
    "max_total_tokens",
    "context_length",
    "max_running_requests",
    "cuda_graph_max_bs",
)


@dataclass(frozen=True)
class Fit:
    """Sizes are those of the GPU with the least room. Each data-parallel rank has its own cache."""

    layout: Layout
    shape: ModelShape  # the whole model, as loaded
    share: ModelShape
    resolved: Settings  # of one cache; where nothing fits, as they would be with enough memory
    memory: dict[str, int]
    free_bytes: int
    refusal: str | None  # why it does not fit
    weights_counted: bool  # from the tensors' files rather than the configs

    @property
    def fits(self) -> bool:
        return self.refusal is None

    @property
    def tokens(self) -> int:
        return self.fits * self.layout.dp * self.resolved.max_total_tokens

    @property
    def running(self) -> int:
        return self.fits * self.layout.dp * self.resolved.max_running_requests

    @property
    def limited_by(self) -> str:
        if not self.fits:
            return "weights"
        if self.resolved.origins["max_running_requests"].source != "limited":
            return "max_running_requests"
        return "state" if self._state_pages else "pages"

    def room_for(self, tokens: int) -> int:
        """The requests of this length that the caches hold, whatever the limit on running ones."""
        if tokens > self.resolved.context_length:
            return 0
        each = memory.pages_for(tokens) + self._state_pages
        return self.fits * self.layout.dp * (self.resolved.max_total_tokens // PAGE_TOKENS // each)

    @property
    def _state_pages(self) -> int:
        return memory.state_pages(self.share, self.resolved.kv_cache_dtype)

    def settings(self, requested: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        settings, layout = self.resolved.explain(), self.layout
        if layout.gpus > 1:
            sizes = {f"{name}_size": getattr(layout, name) for name in ("tp", "pp", "dp", "ep")}
            for name, value in (sizes | {"enable_dp_attention": layout.dp_attention}).items():
                if value not in (1, False):
                    settings[name] = _entry(value, value, "user", "")
        if layout.dp_attention and (asked := requested.get("max_running_requests")):
            entry = settings["max_running_requests"]
            entry["requested"] = asked
            entry["reason"] = entry["reason"] or f"for each of {layout.dp} attention groups"
        if self.refusal:
            for name in _FROM_MEMORY:
                asked = requested.get(name)
                settings[name] = _entry(None, asked, "limited", "the model does not fit")
        return settings


def fit_layout(model: Model, requested: Mapping[str, Any], machine: Machine, layout: Layout) -> Fit:
    """Raises SettingError for what the server would refuse however much memory it had."""
    asked = validate(requested)
    if layout.dp_attention and "max_running_requests" in asked:
        asked["max_running_requests"] = max(asked["max_running_requests"] // layout.dp, 1)
    collectives = _COLLECTIVE_BYTES * (layout.tp * layout.pp > 1)
    hardware, whole = _hardware(machine, asked, collectives), tensor_share(model.shape, Layout())
    ample = replace(
        hardware,
        free_memory=_AMPLE_BYTES,
        gpus=tuple(replace(gpu, free_memory=_AMPLE_BYTES) for gpu in hardware.gpus),
    )
    base, shape = resolve(asked, whole, ample, local=model.local)
    if base.device == "cpu" and (layout.gpus > 1 or not machine.local):
        reason = base.origins["device"].reason or "--device cpu is set"
        raise SettingError(f"this plan needs a GPU, but {reason}")
    check_layout(shape, layout)
    device = hardware if base.device == "cpu" else hardware.gpus[base.base_gpu_id]
    counted = None
    if layout.tp * layout.pp == 1 and base.load_format != "dummy":
        counted = model.stored_bytes(shape)

    fits = []
    refusal: str | None
    for stage, share in enumerate(stage_shares(shape, layout)):
        stored = counted or _stage_bytes(share, stage, layout.pp)
        try:
            settled, _ = resolve(
                _stage_request(asked, share),
                share,
                hardware,
                stored_bytes=stored,
                local=model.local,
            )
        except NoRoomError as error:
            settings, refusal = base, str(error)
            held = held_bytes(base, share, stored) | {"pages": 0, "state": 0}
        else:
            origins = {**base.origins, **{name: settled.origins[name] for name in _FROM_MEMORY}}
            values = {name: getattr(settled, name) for name in _FROM_MEMORY}
            settings, refusal = replace(base, origins=origins, **values), None
            held = held_bytes(settings, share, stored)
        held |= {"collectives": collectives} if collectives else {}
        free = device.free_memory + collectives
        fits.append(Fit(layout, shape, share, settings, held, free, refusal, bool(counted)))
    return min(fits, key=lambda fit: (fit.running, fit.tokens, -fit.memory["weights"]))


def _hardware(machine: Machine, asked: Mapping[str, Any], taken: int) -> Hardware:
    card, hardware = machine
    if card is None or (hardware and not taken):
        assert hardware is not None
        return hardware
    gpu = replace(card.gpu, free_memory=max(card.gpu.free_memory - taken, 0))
    return Hardware(0, (gpu,) * (1 + min(asked.get("base_gpu_id", 0), 1023)))


def _stage_bytes(share: Share, stage: int, stages: int) -> int:
    """The first stage has the embedding, and the last the head. An MTP head needs both."""
    size = memory.declared_weight_bytes(share)
    if stages == 1:
        return size
    without = memory.declared_weight_bytes(msgspec.structs.replace(share, vocab=0))
    tables = (stage == 0) + (stage == stages - 1) + share.uses_draft_head
    return without + tables * (size - without) // 2


def _stage_request(asked: dict[str, Any], share: Share) -> dict[str, Any]:
    """A stage without the MTP head verifies as many drafts as the one with it."""
    if share.drafts and not share.uses_draft_head:
        return asked | {"speculative_algorithm": "NGRAM", "speculative_num_steps": share.drafts}
    return asked


def _entry(value: Any, requested: Any, source: str, reason: str) -> dict[str, Any]:
    return {"value": value, "requested": requested, "source": source, "reason": reason}
