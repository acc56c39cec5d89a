"""The cards that can be planned for without having one, and where each figure comes from."""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu

MIB = 2**20

# Where a figure comes from. "reported" is by the card's owners, and "given" is by the user.
Basis = Literal["data sheet", "measured", "reported", "estimate", "given"]


class Ceilings(NamedTuple):
    """A card's best rates."""

    bytes_per_s: float
    bf16_flops: float
    fp8_flops: float


class Link(NamedTuple):
    """What joins two GPUs. The rate is in one direction."""

    name: str
    bytes_per_s: float
    latency_s: float  # of one exchange
    rate_basis: Basis = "data sheet"
    latency_basis: Basis = "estimate"
    # Some links are slower among more GPUs. Each entry is a number of GPUs, with the rate and the
    # latency that apply from that number on.
    larger_groups: tuple[tuple[int, float, float], ...] = ()

    def among(self, gpus: int) -> "Link":
        reached = [figures for least, *figures in self.larger_groups if gpus >= least]
        rate, latency = reached[-1] if reached else (self.bytes_per_s, self.latency_s)
        return self._replace(bytes_per_s=rate, latency_s=latency, larger_groups=())


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    ceilings: Ceilings | None
    link: Link
    memory_basis: Basis = "reported"
    ceiling_bases: tuple[Basis, Basis, Basis] = ("data sheet", "data sheet", "data sheet")


LINKS = {
    link.name: link
    for link in (
        Link("nvlink", 450e9, 5e-6),
        # These are for NCCL on PCIe 5.0 x16. Beyond two GPUs, it goes through the host unless
        # they share a switch.
        Link("pcie", 54e9, 10e-6, "reported", "estimate", ((3, 38e9, 14e-6), (5, 38e9, 24e-6))),
        Link("pcie-no-p2p", 22e9, 20e-6, "estimate", "estimate", ((5, 22e9, 30e-6),)),
        Link("ethernet", 25e9, 30e-6),  # 200 Gb/s
    )
}
_DRIVER_RESERVE_MIB = 616  # nvidia-smi counts this much, but it is never free (on an H200)
_MEASURED: tuple[Basis, Basis, Basis] = "measured", "measured", "measured"
_SCALED: tuple[Basis, Basis, Basis] = "data sheet", "estimate", "estimate"


def free_of_total(total_mib: float) -> int:
    """The bytes that are free on an idle card, from the total that nvidia-smi shows."""
    return max(int((total_mib - _DRIVER_RESERVE_MIB) * MIB), 1)


def make_ceilings(gb_per_s: float, bf16_tflops: float, fp8_tflops: float) -> Ceilings:
    return Ceilings(gb_per_s * 1e9, bf16_tflops * 1e12, fp8_tflops * 1e12)


# `find_card` takes the first match, so a name that contains another comes first. Rates are dense,
# with fp32 accumulation. A data sheet's rates cannot quite be reached. Measured ones are from
# `benchmarks/harness/ceilings.py`.
_CARDS = (
    Card(
        Gpu("H100 PCIe", (9, 0), free_of_total(81559)),
        make_ceilings(2000, 756, 1513),
        LINKS["pcie"],
    ),
    Card(
        Gpu("H100 NVL", (9, 0), free_of_total(95830)), make_ceilings(3900, 835, 1671), LINKS["pcie"]
    ),
    Card(
        Gpu("H100", (9, 0), free_of_total(81559)),
        make_ceilings(3203, 797, 1463),
        LINKS["nvlink"],
        ceiling_bases=_MEASURED,
    ),
    Card(
        Gpu("H200", (9, 0), free_of_total(143771)),
        make_ceilings(4610, 778, 1425),
        LINKS["nvlink"],
        memory_basis="measured",
        ceiling_bases=_MEASURED,
    ),
    Card(
        Gpu("B200", (10, 0), free_of_total(183359)),
        make_ceilings(8000, 2250, 4500),
        LINKS["nvlink"]._replace(bytes_per_s=900e9),
    ),
    Card(
        Gpu("RTX PRO 6000 Server", (12, 0), free_of_total(97887)),
        make_ceilings(1597, 504, 1008),
        LINKS["pcie"],
        ceiling_bases=_SCALED,  # the TFLOP/s are those of the workstation edition
    ),
    Card(
        Gpu("RTX PRO 6000 Max-Q", (12, 0), free_of_total(97887)),
        make_ceilings(1792, 440, 880),
        LINKS["pcie"],
        ceiling_bases=_SCALED,  # by its boost clock of 2,288 MHz
    ),
    Card(
        Gpu("RTX PRO 6000", (12, 0), free_of_total(97887)),
        make_ceilings(1792, 504, 1008),
        LINKS["pcie"],
    ),
    Card(
        Gpu("RTX 5090", (12, 0), free_of_total(32607)),
        make_ceilings(1792, 209.5, 419),
        LINKS["pcie-no-p2p"],
    ),
    # An idle system leaves 115 GiB free. The rates are scaled from 1 PFLOP/s of sparse FP4.
    Card(
        Gpu("GB10", (12, 1), 115 * 1024 * MIB, shares_host_memory=True),
        make_ceilings(273, 125, 250),
        LINKS["ethernet"],
        ceiling_bases=_SCALED,
    ),
)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+(?=\d{4})|[a-z0-9]+", name.lower())


CARD_NAMES = tuple(sorted("-".join(_words(card.gpu.name)) for card in _CARDS))


def find_card(name: str) -> Card | None:
    """Finds a card by its name, as the driver or a user writes it."""
    words = set(_words(name))
    return next((card for card in _CARDS if words >= set(_words(card.gpu.name))), None)


def find_ceilings(name: str) -> Ceilings | None:
    return card.ceilings if (card := find_card(name)) else None


def parse_card(text: str) -> Ceilings:
    """Parses a card's name, or its three ceilings with commas between."""
    if ceilings := find_ceilings(text):
        return ceilings
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != 3 or not all(0 < number < math.inf for number in numbers):
        raise SettingError(
            f"--gpu {text} is not known; name one of {', '.join(CARD_NAMES)}, or give GB/s "
            "and bf16 and FP8 TFLOP/s, like 3203,797,1463"
        )
    return make_ceilings(*numbers)
