"""Settles whether the vision tower is loaded, and the limits on a prompt's images."""

import copy
import json
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.settings.capacity import settle_capacity
from redline.spec.settings.declaration import flag
from redline.spec.settings.pending import PendingSettings
from redline.spec.shape import ModelShape
from redline.spec.vision import MAX_IMAGES, MAX_PIXELS, VisionSpec

_T = TypeVar("_T")
_Pixels = Annotated[int, msgspec.Meta(ge=1, le=MAX_PIXELS)]
_CPU_FLOPS = 8e12  # on a CPU, images are by default scaled down until one takes no more
_IMAGE_SETTINGS: tuple[str, ...] = (
    "limit_mm_data_per_request",
    "mm_process_config",
    "allowed_media_domains",
)


class _Counts(msgspec.Struct):
    """Video and audio are refused whatever their counts."""

    image: Annotated[int, msgspec.Meta(ge=0, le=1024)] = MAX_IMAGES


class _Scaling(msgspec.Struct, forbid_unknown_fields=True):
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None


class _Processing(msgspec.Struct):
    image: _Scaling = msgspec.field(default_factory=_Scaling)


def settle_images(
    pending: PendingSettings, shape: ModelShape, device: Gpu | Hardware, stored_bytes: int
) -> ModelShape:
    """Runs just before `settle_capacity`, which it tries with and without the vision tower."""
    if pending["language_only"] and pending["enable_multimodal"]:
        raise SettingError("--language-only and --enable-multimodal contradict each other")
    for domain in pending["allowed_media_domains"] or ():
        try:
            urlsplit(f"//{domain}").port  # noqa: B018
        except ValueError:
            raise SettingError(f"--allowed-media-domains has the bad host {domain!r}") from None
    reason, unused = "--language-only is set", _IMAGE_SETTINGS
    if not shape.vision:
        pending.fix("language_only", True, reason := shape.why_no_vision)
    elif not pending["language_only"]:
        vision = _with_limits(pending, shape.vision)
        with_tower = replace(shape, vision=vision, uses_vision=True)
        if not vision.max_images:
            pending.fix("language_only", True, reason := "a prompt may hold no images")
            unused = unused[1:]
        elif loss := _cost_of_tower(pending, with_tower, device, stored_bytes):
            reason = f"the vision tower would {loss}; --enable-multimodal loads it anyway"
            pending.limit("language_only", True, reason)
        else:
            return with_tower
    pending.fix("enable_multimodal", False, reason)
    for name in unused:
        pending.fix(name, None, reason)
    return shape


def _with_limits(pending: PendingSettings, vision: VisionSpec) -> VisionSpec:
    count = _read(pending, "limit_mm_data_per_request", _Counts).image
    scaling = _read(pending, "mm_process_config", _Processing).image
    most = scaling.max_pixels or max(vision.max_pixels, scaling.min_pixels or 0)
    if pending["device"] == "cpu" and not (scaling.max_pixels or scaling.min_pixels):
        while vision.flops(most) > _CPU_FLOPS:
            most //= 2
        if most < vision.max_pixels:
            reason = "a larger image would take a CPU minutes, and trip the watchdog"
            pending.limit("mm_process_config", json.dumps({"image": {"max_pixels": most}}), reason)
    least = scaling.min_pixels or min(vision.min_pixels, most)
    if least > most:
        raise SettingError(
            f"{flag(pending.spelling('mm_process_config'))}: min_pixels > max_pixels"
        )
    return replace(vision, min_pixels=least, max_pixels=most, max_images=count)


def _cost_of_tower(
    pending: PendingSettings, with_tower: ModelShape, device: Gpu | Hardware, stored_bytes: int
) -> str | None:
    """Says what loading the tower would cost, if that is too much for a default."""
    if pending["enable_multimodal"] or "language_only" in pending.requested:
        return None

    def sizes(shape: ModelShape) -> tuple[int, int]:
        trial = copy.deepcopy(pending)
        try:
            settle_capacity(trial, shape, device, stored_bytes)
        except SettingError:
            return 0, 0
        return trial["max_total_tokens"], trial["context_length"]

    (cache, context), (most, longest) = (
        sizes(with_tower),
        sizes(replace(with_tower, uses_vision=False)),
    )
    if 2 * cache <= most:
        return "take over half of the KV cache's memory"
    if context < longest == pending["context_length"]:
        return f"cut {flag(pending.spelling('context_length'))} to {context}"
    return None


def _read(pending: PendingSettings, name: str, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(json.loads(pending[name] or "{}"), kind, strict=False)
    except msgspec.ValidationError as error:
        raise SettingError(f"{flag(pending.spelling(name))}: {error}") from None
