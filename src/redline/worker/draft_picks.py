"""Keeps what an MTP head's indexer picked in its first draft pass, for the later passes."""

import numpy as np
import torch
from numpy.typing import NDArray

from redline.layers.attention.base import SharedPicks
from redline.models.decoder import Caches, Decoder


class DraftPicks:
    """GLM-5.2 and later were trained so. A draft then attends to no other draft."""

    def __init__(self, model: Decoder, caches: Caches, rows: int) -> None:
        self._caches, width = caches, model.attention[-1].shared_picks
        self.shared = bool(width)
        self._picks = torch.zeros(rows, width, dtype=torch.int32, device=model.kernels.device)
        self._positions = self._picks.new_zeros(rows)

    def caches(self, tokens: slice | NDArray[np.intp], *, reused: bool) -> Caches:
        """What `Decoder.draft` takes. A later pass may leave out some of the first one's tokens."""
        if not self.shared:
            return self._caches
        return [SharedPicks(self._caches[-1], self._picks[tokens], self._positions[tokens], reused)]
