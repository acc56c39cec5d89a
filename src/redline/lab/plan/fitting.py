"""Resolves a model's settings for one layout and machine, with the server's own `resolve`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from redline.lab.plan.machine import Machine
from redline.lab.plan.model import Model
from redline.spec.cost import memory
from redline.spec.errors import SettingError
from redline.spec.hardware import Hardware
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.capacity import NoRoomError, fullest_rank, held_bytes, state_pages
from redline.spec.settings.origins import Origin
from redline.spec.settings.parallel import gpus_here
from redline.spec.settings.resolve import resolve
from redline.spec.settings.table import Settings
from redline.spec.settings.tiers import tier_sizes
from redline.spec.settings.validation import validate
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS

_AMPLE_BYTES = 2**56
_FROM_MEMORY = (
    "mem_fraction_static",
    "max_total_tokens",
    "context_length",
    "max_running_requests",
    "cuda_graph_max_bs",
    "hicache_size",
    "hicache_ratio",
)


class _AnyKernels(ModelShape, frozen=True):
    """A shape that is sized for a GPU even if the GPU has no kernels for it."""

    @property
    def gpu_obstacle(self) -> None:
        return None


@dataclass(frozen=True)
class Fit:
    """What `redline serve` would settle on in one layout.

    Sizes are those of the GPU with the least free memory. Each DP rank has a cache of its own.
    """

    layout: ParallelConfig
    shape: ModelShape  # the whole model, as loaded
    share: ModelShape
    resolved: Settings  # for one DP rank; if the model does not fit, as if memory were ample
    memory: dict[str, int]
    free_bytes: int
    refusal: str | None  # why it does not fit
    weights_counted: bool  # the size comes from the files, not from the configs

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

    def requests_held(self, tokens: int) -> int:
        """The requests of this length that the caches hold, whatever the limit on running ones."""
        return self.conversations_held(tokens)["device"]

    def conversations_held(self, tokens: int) -> dict[str, int]:
        """How many contexts of this length each tier holds, each with one copy of its state."""
        each = memory.pages_for(tokens) + self._state_pages
        caches = self.layout.dp * (self.fits and tokens <= self.resolved.context_length)
        return {tier: caches * (pages // each) for tier, pages in self.tier_pages.items()}

    @cached_property
    def tier_pages(self) -> dict[str, int]:
        """The size of each tier of one DP rank's cache."""
        sizes = tier_sizes(self.resolved, self.shape)
        device = self.resolved.max_total_tokens // PAGE_TOKENS
        return {"device": device, "host": sizes.host_pages, "disk": sizes.disk_pages}

    @property
    def _state_pages(self) -> int:
        return state_pages(self.shape, self.layout, self.resolved.kv_cache_dtype)

    def settings(self, requested: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        settings = self.resolved.explain()
        for name in _FROM_MEMORY if self.refusal else ():
            origin = Origin(requested.get(name), "limited", "the model does not fit")
            settings[name] = {"value": None, **asdict(origin)}
        return settings


def fit_layout(
    model: Model, requested: Mapping[str, Any], machine: Machine, layout: ParallelConfig
) -> Fit:
    """Raises SettingError for what the server would refuse however much memory it had."""
    asked = validate({**requested, **layout.settings})
    hardware = _hardware(machine, asked, layout)
    whole = _AnyKernels(**msgspec.structs.asdict(model.shape))
    ample = replace(
        hardware,
        free_memory=_AMPLE_BYTES,
        gpus=tuple(replace(gpu, free_memory=_AMPLE_BYTES) for gpu in hardware.gpus),
    )
    settings, shape = resolve(asked, whole, ample, local=model.local)
    if settings.device == "cpu" and not machine.local:
        reason = settings.origins["device"].reason or "--device cpu is set"
        raise SettingError(f"this plan needs a GPU, but {reason}")
    gpus = gpus_here(settings)
    free = hardware.free_memory // len(gpus)
    if settings.device == "cuda":
        free = min(hardware.gpus[index].free_memory for index in gpus) // gpus.count(gpus[0])
    refusal = None
    try:
        settings, shape = resolve(
            asked, whole, hardware, stored_bytes=model.stored_bytes, local=model.local
        )
    except NoRoomError as error:
        refusal = str(error)
        # A server that is short of memory gives up default speculation and the vision tower first.
        if settings.origins["speculative_algorithm"].source != "user":
            plain = {**asked, "speculative_algorithm": "NONE"}
            settings, shape = resolve(plain, whole, ample, local=model.local)
        if not settings.enable_multimodal:
            shape = msgspec.structs.replace(shape, uses_vision=False)
    counted = model.stored_bytes(shape)
    stored = counted or memory.declared_weight_bytes(shape)
    card = hardware.gpus[gpus[0]].name if settings.device == "cuda" else ""
    held = held_bytes(settings, shape, stored, free, card)
    held |= {"pages": 0, "state": 0} if refusal else {}
    share = fullest_rank(settings, shape, stored, free, card).share
    return Fit(layout, shape, share, settings, held, free, refusal, bool(counted))


def _hardware(machine: Machine, asked: Mapping[str, Any], layout: ParallelConfig) -> Hardware:
    """The hardware to resolve against. A machine with too few cards gets more of the same."""
    card, hardware = machine.card, machine.local
    last = asked.get("base_gpu_id", 0) + asked.get("gpu_id_step", 1) * (layout.gpus - 1)
    if card is None or (hardware and (layout.gpus == 1 or last < len(hardware.gpus))):
        assert hardware is not None
        return replace(hardware, free_memory=machine.host_bytes or hardware.free_memory)
    gpus = (card.gpu,) * (1 + min(last, 1023))
    # If the host's memory is unknown, it is taken to be enough for what the flags ask.
    assumed = 0
    if any(map(asked.get, ("hicache_size", "hicache_ratio", "kv_offloading_size"))):
        assumed = _AMPLE_BYTES
    elif asked.get("hicache_storage_backend"):  # pages reach the disk through the host
        assumed = card.gpu.free_memory * len(gpus)
    return Hardware(machine.host_memory or assumed, gpus)
