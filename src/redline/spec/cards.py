"""The ceilings of the cards whose floor can be given without measuring them first."""

import math
import re

from redline.spec.errors import SettingError
from redline.spec.floor import Ceilings

# By the words of a card's name, the more particular first: GB/s, and dense TFLOP/s in bf16 and FP8.
_CARDS = {
    # Nominal, so a little above what can be reached.
    "H100 PCIe": (2000, 756, 1513),
    "H100 NVL": (3900, 835, 1671),
    "B200": (8000, 2250, 4500),
    "RTX PRO 6000 Server": (1597, 504, 1008),
    "RTX PRO 6000": (1792, 504, 1008),
    # Measured by `benchmarks/ceilings.py`.
    "H200": (4310, 778, 1425),
    "H100": (3203, 797, 1463),
}


def find_ceilings(name: str) -> Ceilings | None:
    """From a name as the driver or a user writes it."""
    words = set(_words(name))
    return next((_ceilings(*v) for card, v in _CARDS.items() if words >= set(_words(card))), None)


def parse_card(text: str) -> Ceilings:
    """A card's name, or its three ceilings."""
    if ceilings := find_ceilings(text):
        return ceilings
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != 3 or not all(0 < number < math.inf for number in numbers):
        raise SettingError(
            f"--gpu {text} is not known; name an H100, H200, B200 or RTX PRO 6000, or give GB/s "
            "and bf16 and FP8 TFLOP/s, like 3203,797,1463"
        )
    return _ceilings(*numbers)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _ceilings(gb_per_s: float, bf16_tflops: float, fp8_tflops: float) -> Ceilings:
    return Ceilings(gb_per_s * 1e9, bf16_tflops * 1e12, fp8_tflops * 1e12)
