"""Checks the kernels of speculation against plain Python, in a step without a model."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from redline.kernels.batch import Batch, LogitsIndices
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.attention import work
from redline.kernels.ops.drafts.gpu import Drafts
from redline.kernels.ops.drafts.reference import continuation
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import Result, Sizes
from redline.spec.step import MAX_DRAFTS, PAGE_TOKENS, SAMPLE, unroll

_ROWS, _SLOTS, _WIDTH = 12, 5, 64  # requests, draft slots for each, and the hidden size
_GUESS = 3  # the MTP head's draft, which is in no request's text
_SLACK = 7  # how far the planned positions are past the true ones


def check_drafts(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """Requests sit just before the positions where attention's splits grow in number or length."""
    edges = [edge for edge in (6, 128, 256, 4096, 6144) if edge + 2 * _SLACK < sizes.context]
    positions = np.resize(np.array(edges, np.int32), _ROWS) - np.arange(_ROWS, dtype=np.int32) % 6
    rows, draft_slots = np.arange(_ROWS, dtype=np.int32), np.full(_ROWS, _SLOTS, np.int32)
    tables = inputs.tables(_ROWS, sizes.context)
    for tokens in tables.history, tables.last_tokens:
        tokens.copy_(inputs.below(2, *tokens.shape))
    tables.last_tokens[0] = 2  # repeats nothing
    cached, last = tables.history[tables.pages].flatten(1).tolist(), tables.last_tokens.tolist()
    texts = [np.array([*cached[row][:at], last[row]]) for row, at in enumerate(positions)]
    spans = [[int(text[-1]), *continuation(text, _SLOTS - 1).tolist()] for text in texts]
    drafts = Drafts(kernels.runtime, tables, _ROWS * _SLOTS, _WIDTH)
    hidden, sampled = inputs.normal(_ROWS * _SLOTS, _WIDTH), inputs.below(2, _ROWS * _SLOTS)

    def describe(count: int, known: int) -> None:
        items = work.decode_items(rows, rows, positions + _SLACK, positions, 1000)
        words = drafts.describe(rows[:count], draft_slots[:count], known, items)
        drafts.plan[: len(words)] = inputs.ints(words)

    def reads_of(*columns: np.ndarray) -> LogitsIndices:
        count = len(columns[0])
        whole = np.array([count]), np.arange(count), *columns, np.full(count, SAMPLE)
        return LogitsIndices(*map(inputs.ints, whole))

    describe(0, _ROWS)  # the ends of the prompts
    drafts.store_samples(reads_of(rows, positions - 1), sampled, hidden)
    describe(_ROWS, 0)
    head, _ = drafts.prepare_mtp_batch(_ROWS, tables)
    right = _describes(head, last, rows.tolist(), (positions - 1).tolist())
    yield Result("drafts, the head's tokens", float(not right), 0, True)

    drafts.store_drafts(inputs.ints(np.full(_ROWS, _GUESS)), hidden[:_ROWS])
    drafts.ngram(_ROWS)
    made = drafts.row_states[:, -MAX_DRAFTS - 1 :].tolist()
    wanted = [continuation(text, _SLOTS - 1, 1).tolist() or [_GUESS] for text in texts]
    right = [tokens[:count] for count, *tokens in made] == wanted
    yield Result("drafts, from the head or a copy", float(not right), 0, True)

    describe(_ROWS, 0)
    planned = [(row, int(at) + _SLACK, _SLOTS) for row, at in enumerate(positions)]
    batch, reads = (
        inputs.batch(tables, planned, [], width=1000),
        reads_of(*[rows.repeat(_SLOTS)] * 2),
    )
    drafts.ngram(_ROWS)
    drafts.insert_drafts(batch)
    drafts.remap_logits_indices(reads)
    drafts.store_samples(reads, sampled, hidden)
    drafts.verify(_ROWS, hidden)
    owners, offsets = unroll(np.array([len(span) for span in spans], np.int32))
    ids = [token for span in spans for token in span]
    right = _describes(batch, ids, owners.tolist(), (positions[owners] + offsets).tolist())
    yield Result("drafts, a step's tokens", float(not right), 0, True)

    verdicts, newest, kept = [], [], []
    for row, (span, samples) in enumerate(
        zip(spans, sampled.view(_ROWS, -1).tolist(), strict=True)
    ):
        accepted = next(i for i, token in enumerate([*span[1:], None]) if token != samples[i])
        verdicts.append([len(span) - 1, accepted])
        newest.append(samples[accepted])
        kept.append(owners.tolist().index(row) + accepted)
    assert drafts.last_hidden is not None
    right = (drafts.verdicts.tolist(), tables.last_tokens.tolist()) == (verdicts, newest)
    yield Result(
        "drafts, verdicts", float(not right), 0, torch.equal(drafts.last_hidden, hidden[kept])
    )


def _describes(batch: Batch, ids: list[int], rows: list[int], positions: list[int]) -> bool:
    """Whether the batch has these tokens, and a work list with all their splits."""
    assert batch.work is not None
    pages = batch.tables.pages.tolist()
    slots = [
        pages[row][at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
        for row, at in zip(rows, positions, strict=True)
    ]
    columns = batch.token_ids, batch.rows, batch.positions, batch.slots
    found = [column[: int(batch.count)].tolist() for column in columns]
    wanted = [*zip(range(len(ids)), rows, positions, strict=True)]
    ranges = defaultdict[tuple[int, int, int], list[int]](list)
    for (row, *keys, _), *tokens in (
        batch.work.decode[: int(batch.work.decode_count)].unflatten(1, (-1, 4)).tolist()
    ):
        for token, position, *_ in tokens:
            if token >= 0:
                ranges[token, row, position] += keys
    edges = [sorted(each) for each in ranges.values()]
    covered = sorted(ranges) == wanted and all(
        (each[0], each[1:-1:2], each[-1]) == (0, each[2::2], work.NO_END) for each in edges
    )
    return found == [ids, rows, positions, slots] and covered
