"""Keeps a sequence's top logprobs as packed bytes, at 8 bytes each, until a reply needs them."""

import functools
import struct
from typing import NamedTuple

from redline.spec.sampling import Sampling

_row_format = functools.cache(struct.Struct)


class Scores(NamedTuple):
    """What a request asked for at one position, beyond the logprob of its own token."""

    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]
    probe_logprobs: tuple[float, ...]


class ScoreRows:
    """One row of `StepOutputs.scores` for each position. Rows are only ever appended."""

    __slots__ = ("_format", "_packed", "_top")

    def __init__(self, sampling: Sampling) -> None:
        self._top = top = sampling.top_logprobs
        self._format = _row_format(f"{top}i{top + len(sampling.probe_ids)}f")
        self._packed = bytearray()

    def extend(self, rows: bytes) -> None:
        self._packed += rows

    def __getitem__(self, position: int) -> Scores:
        """The row is empty where the request asked for neither top logprobs nor probes."""
        top = self._top
        values = self._format.unpack_from(self._packed, position * self._format.size)
        return Scores(values[:top], values[top : 2 * top], values[2 * top :])
