"""The embedding lookup in plain PyTorch."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.spec.step import FEEDBACK


def embed(table: Tensor, multiplier: float, batch: Batch) -> Tensor:
    """The result of `Kernels.embed` for the batch's real tokens."""
    count = int(batch.count)
    given = batch.token_ids[:count]
    tokens = torch.where(given == FEEDBACK, batch.tables.last_tokens[batch.rows[:count]], given)
    batch.tables.history.view(-1)[batch.slots[:count]] = tokens
    embedded = table[tokens].float() * multiplier
    if not batch.features:
        return embedded
    rows = batch.features.rows[:count]
    return torch.where(rows[:, None] >= 0, batch.features.values[rows].float(), embedded)
