"""Runs a model on the CPU without a scheduler, to see its logits."""

import copy

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages, Tables
from redline.models.decoder import Decoder
from redline.spec.attention.gqa import GqaSpec
from redline.spec.cost.memory import pages_for
from redline.spec.errors import SettingError
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS


def require_plain_attention(shape: ModelShape) -> None:
    if not all(isinstance(layer.attention, GqaSpec) for layer in shape.layers):
        raise SettingError("this benchmark takes only models with plain attention")


class Batched:
    """A model with its own KV cache, for a fixed batch whose requests all advance together."""

    def __init__(self, model: Decoder, shape: ModelShape, rows: int, context: int) -> None:
        self.model, self._divisor, self._lengths = model, shape.logits_divisor, [0] * rows
        pages = torch.arange(rows * pages_for(context), dtype=torch.int32).view(rows, -1)
        history = pages.new_zeros(pages.numel(), PAGE_TOKENS)
        self._tables = Tables(pages, history, pages.new_zeros(rows))
        gqa = shape.layers[0].attention
        assert isinstance(gqa, GqaSpec)
        size = len(shape.layers), 2, pages.numel(), gqa.kv_heads, PAGE_TOKENS, gqa.head_dim
        self._arena = torch.zeros(size, dtype=torch.bfloat16)

    def fork(self) -> "Batched":
        """Returns a batch with the same weights and a copy of the KV cache."""
        other = copy.copy(self)
        other._arena = self._arena.clone()
        return other

    def feed(self, tokens: list[list[int]]) -> Tensor:
        """Appends tokens to each request, and returns the hidden state of each one's last token."""
        return self.forward(tokens)[torch.tensor([len(each) for each in tokens]).cumsum(0) - 1]

    def forward(self, tokens: list[list[int]]) -> Tensor:
        """Like `feed`, but returns the hidden state of every token."""
        counts = torch.tensor([len(each) for each in tokens])
        starts, self._lengths = self._lengths, (torch.tensor(self._lengths) + counts).tolist()
        positions = torch.cat([*map(torch.arange, starts, self._lengths)])
        rows = torch.arange(len(tokens)).repeat_interleave(counts)
        ids = torch.tensor([token for each in tokens for token in each])
        pages = self._tables.pages[rows, positions // PAGE_TOKENS]
        slots = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        columns = torch.tensor([len(ids)]), ids, rows, positions, slots
        batch = Batch(*(column.int() for column in columns), self._tables)
        return self.model.forward(batch, [KvPages(*layer) for layer in self._arena])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden, torch.tensor([len(hidden)], dtype=torch.int32))

    def logprobs(self, logits: Tensor) -> Tensor:
        return (logits.double() / self._divisor).log_softmax(1)
