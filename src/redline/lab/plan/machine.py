"""The machine to plan for: a named card, a card in a user's file, or the local one."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from redline.lab.errors import FileError
from redline.spec.cost.cards import (
    CARD_NAMES,
    LINKS,
    MIB,
    Basis,
    Card,
    Ceilings,
    Link,
    find_card,
    free_of_total,
    make_ceilings,
)
from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.model_config import read_json

_MAX_FILE_BYTES = 2**16
_File = TypeVar("_File")
_Figure = Annotated[float, msgspec.Meta(ge=1e-3, le=1e8)]
_RATES = "bandwidth_gb_s", "bf16_tflops", "fp8_tflops"


class Machine(NamedTuple):
    card: Card | None  # None if there is only a CPU
    local: Hardware | None = None  # set if the plan is for this very machine
    host_bytes: int | None = None  # the host's available memory, if the user has given it

    @property
    def host_memory(self) -> int | None:
        return self.host_bytes or (self.local.free_memory if self.local else None)

    def inputs(self, linked: bool) -> list[dict[str, Any]]:
        """Each figure that the plan rests on, and where it comes from."""
        rows: list[tuple[str, float, str, Basis]] = []
        if card := self.card:
            rows.append(("free memory", card.gpu.free_memory // MIB, "MiB", card.memory_basis))
            names = (
                ("memory bandwidth", 1e9, "GB/s"),
                ("bf16", 1e12, "TFLOP/s"),
                ("FP8", 1e12, "TFLOP/s"),
            )
            rates = zip(names, card.ceilings or (), card.ceiling_bases, strict=False)
            rows += [
                (name, rate / scale, unit, origin) for (name, scale, unit), rate, origin in rates
            ]
            if linked:
                name, rate, latency, rate_basis, latency_basis, larger_groups = card.link
                rows.append((f"{name} rate", rate / 1e9, "GB/s each way", rate_basis))
                rows.append((f"{name} latency", round(latency * 1e6, 3), "us", latency_basis))
                for gpus, rate, latency in larger_groups:
                    where = f"from --tp-size {gpus}"
                    rows.append((f"rate {where}", rate / 1e9, "GB/s each way", rate_basis))
                    rows.append((f"latency {where}", round(latency * 1e6, 3), "us", latency_basis))
        if self.host_memory:
            basis: Basis = "given" if self.host_bytes else "measured"
            name = "free host memory" if card else "free memory"
            rows.append((name, self.host_memory // MIB, "MiB", basis))
        return [dict(zip(("name", "value", "unit", "basis"), row, strict=True)) for row in rows]


class _CardFile(msgspec.Struct, forbid_unknown_fields=True):
    format_version: Literal[1] = 1
    name: str | None = None
    like: str | None = None
    memory_mib: _Figure | None = None
    free_mib: _Figure | None = None
    shares_host_memory: bool | None = None
    compute_capability: Annotated[float, msgspec.Meta(ge=1, le=100)] | None = None
    bandwidth_gb_s: _Figure | None = None
    bf16_tflops: _Figure | None = None
    fp8_tflops: _Figure | None = None
    link: str | None = None
    link_gb_s: _Figure | None = None
    link_latency_us: _Figure | None = None
    measured: list[str] = []


class _LinkFile(msgspec.Struct):
    """What the plan reads of the file that `redline selftest --gpus` writes."""

    format_version: Literal[1]
    link_gb_s: _Figure
    link_latency_us: _Figure
    ranks: Annotated[int, msgspec.Meta(ge=2)]
    backend: Literal["symmetric", "host", "nccl", "gloo"]


def local_machine(hardware: Hardware, index: int) -> Machine:
    if index >= len(hardware.gpus):
        return Machine(None, hardware)
    gpu = hardware.gpus[index]
    known = find_card(gpu.name) or Card(gpu, None, LINKS["pcie"])
    return Machine(replace(known, gpu=gpu, memory_basis="measured"), hardware)


def named_card(text: str) -> Card:
    path = os.path.expanduser(text)
    if os.path.isfile(path):
        try:
            return _card_of(_read(Path(path), _CardFile), Path(path).stem)
        except SettingError as error:
            raise FileError(f"{path}: {error}") from None
    if os.sep in text or text.lower().endswith(".json"):
        raise FileError(f"--gpu {text}: there is no such file")
    if card := find_card(text):
        return card
    raise SettingError(
        f"--gpu {text} is not known; give local, a JSON file or one of {', '.join(CARD_NAMES)}"
    )


def with_named_link(card: Card, text: str | None) -> Card:
    """`text` is a link's name, or a file of measurements."""
    if text is None or text.lower() == card.link.name:
        return card
    if text.lower() in LINKS:
        return replace(card, link=LINKS[text.lower()])
    if not os.path.isfile(path := os.path.expanduser(text)):
        raise FileError(f"--link {text} is neither a file nor one of {', '.join(LINKS)}")
    file = _read(Path(path), _LinkFile)
    name, rate = f"{file.backend} among {file.ranks}", 1e9 * file.link_gb_s
    return replace(card, link=Link(name, rate, 1e-6 * file.link_latency_us, "measured", "measured"))


def _read(path: Path, kind: type[_File]) -> _File:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise FileError(f"{path} is larger than the limit of {_MAX_FILE_BYTES >> 10} KiB")
    try:
        return msgspec.convert(read_json(path), kind, strict=False)
    except msgspec.ValidationError as error:
        raise FileError(f"{path}: {error}") from None


def _card_of(file: _CardFile, stem: str) -> Card:
    given = {key for key, value in msgspec.structs.asdict(file).items() if value is not None}
    if unknown := sorted(set(file.measured) - given):
        raise SettingError(f"`measured` lists {unknown[0]!r}, which the file does not give")
    like = find_card(file.like) if file.like else None
    if file.like and not like:
        raise SettingError(f"`like` must be one of {', '.join(CARD_NAMES)}")
    memory_key = "free_mib" if file.free_mib else "memory_mib"
    missing = [key for key in (memory_key, "compute_capability", *_RATES) if key not in given]
    if missing and not like:
        raise SettingError(f"it lacks {', '.join(missing)}; give them, or name a card in `like`")
    if file.link not in (None, *LINKS):
        raise SettingError(f"the link must be one of {', '.join(LINKS)}, not {file.link!r}")
    card = with_named_link(like or Card(Gpu("", (0, 0), 0), None, LINKS["pcie"]), file.link)

    def basis(key: str, otherwise: Basis) -> Basis:
        return "measured" if key in file.measured else "given" if key in given else otherwise

    gpu = replace(card.gpu, name=file.name or stem)
    if file.free_mib:
        gpu = replace(gpu, free_memory=int(file.free_mib * MIB))
    elif file.memory_mib:
        gpu = replace(gpu, free_memory=free_of_total(file.memory_mib))
    if file.compute_capability:
        gpu = replace(gpu, capability=divmod(round(10 * file.compute_capability), 10))
    if file.shares_host_memory is not None:
        gpu = replace(gpu, shares_host_memory=file.shares_host_memory)
    ceilings = make_ceilings(*(getattr(file, key) or 0 for key in _RATES))
    if card.ceilings:
        ceilings = Ceilings(*(a or b for a, b in zip(ceilings, card.ceilings, strict=True)))
    rate, latency = 1e9 * (file.link_gb_s or 0), 1e-6 * (file.link_latency_us or 0)
    link = card.link._replace(
        bytes_per_s=rate or card.link.bytes_per_s,
        latency_s=latency or card.link.latency_s,
        rate_basis=basis("link_gb_s", card.link.rate_basis),
        latency_basis=basis("link_latency_us", card.link.latency_basis),
        larger_groups=tuple((n, rate or r, latency or s) for n, r, s in card.link.larger_groups),
    )
    bandwidth, bf16, fp8 = map(basis, _RATES, card.ceiling_bases)
    return Card(gpu, ceilings, link, basis(memory_key, card.memory_basis), (bandwidth, bf16, fp8))
