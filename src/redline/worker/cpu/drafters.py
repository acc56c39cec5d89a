"""Guesses at a request's next tokens. A wrong guess costs time, and never changes a result."""

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Batch, LogitsIndices
from redline.kernels.ops.drafts.reference import continuation
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.spec.step import PAGE_TOKENS, SAMPLE, UNDRAFTED, Ints
from redline.worker.draft_picks import DraftPicks
from redline.worker.dspark import BlockDrafts
from redline.worker.head import sample_tokens
from redline.worker.inputs import slots_of
from redline.worker.state import DeviceState


class NgramDrafter:
    """Finds the longest earlier repeat of a request's last tokens, and offers what came next."""

    def __init__(self, state: DeviceState) -> None:
        self._pages = state.pages
        self._history = state.tables.history.numpy()
        self._last_tokens = state.tables.last_tokens.numpy()

    def overwrite(self, drafts: Ints, rows: Ints, positions: Ints, counts: Ints) -> None:
        """Writes copies into `drafts`, which holds the MTP head's guesses or else UNDRAFTED."""
        guessed = np.count_nonzero(drafts != UNDRAFTED, axis=1)
        for span in np.flatnonzero(counts > guessed):
            row, position = rows[span], positions[span]
            cached = self._history[self._pages[row, : -(-position // PAGE_TOKENS)]].ravel()
            tokens = np.append(cached[:position], self._last_tokens[row])
            found = continuation(tokens, counts[span], guessed[span])
            drafts[span, : len(found)] = found


class HeadDrafter:
    """Runs the checkpoint's MTP head, again and again on its own output.

    The head caches a position under that position's page, though it also read the next token.
    So the last position of a shared page may have seen another request's: that can spoil a draft.
    """

    def __init__(self, model: Decoder, state: DeviceState) -> None:
        self._model, self._state = model, state
        # By row: the hidden state of its last cached token.
        self._latest = np.zeros((len(state.pages), model.shape.hidden_width), np.float32)
        self._picks = DraftPicks(model, state.caches, len(state.pages))

    def propose(self, rows: Ints, positions: Ints, counts: Ints, passes: int) -> Ints:
        """[rows, passes]: up to `counts` drafts each, then UNDRAFTED.

        They follow the row's last sampled token, which is at `positions` and not cached yet.
        """
        drafts = np.full((len(rows), passes), UNDRAFTED, np.int32)
        hidden, tokens = self._latest[rows], self._state.tables.last_tokens.numpy()[rows]
        for depth in range(drafts.shape[1]):
            going = counts > depth
            batch = self._batch(rows[going], positions[going] + depth - 1, tokens[going])
            among_first = np.flatnonzero(going[counts > 0]) if depth else slice(len(batch.rows))
            caches = self._picks.caches(among_first, reused=depth > 0)
            x = self._model.draft(torch.from_numpy(hidden[going]), batch, caches)
            reads, out = _reads(rows[going], positions[going] + depth)
            sample_tokens(self._model, self._state, x, reads, out, drafting=True)
            hidden[going] = x.numpy()
            drafts[going, depth] = tokens[going] = np.maximum(out.tokens.numpy(), 0)
        return drafts

    def observe(self, hidden: Tensor, rows: Ints, positions: Ints, followers: Ints) -> None:
        """Takes the hidden states of a step's tokens, less rejected drafts, and each next token."""
        if not len(rows):
            return
        self._model.fill_draft_cache(
            hidden, self._batch(rows, positions, followers), self._state.caches
        )
        order = np.argsort(positions, kind="stable")  # so that each row's last is stored last
        self._latest[rows[order]] = hidden.numpy()[order]

    def _batch(self, rows: Ints, positions: Ints, followers: Ints) -> Batch:
        slots = slots_of(self._state.pages, rows, positions)
        count, ids, row_ids, position_ids, slot_ids = map(
            _ints, ([len(rows)], followers, rows, positions, slots)
        )
        return Batch(count, ids, row_ids, position_ids, slot_ids, self._state.head_tables)


class DSparkDrafter(HeadDrafter):
    """Runs DSpark's drafter, which makes all of a request's drafts from one pass."""

    def __init__(self, model: Decoder, state: DeviceState, context: int) -> None:
        super().__init__(model, state)
        self._blocks = BlockDrafts(model, state, context)

    def propose(self, rows: Ints, positions: Ints, counts: Ints, passes: int) -> Ints:
        drafts = np.full((len(rows), passes), UNDRAFTED, np.int32)
        if not passes:
            return drafts
        spans = np.flatnonzero(counts)
        rows, positions, counts = rows[spans], positions[spans], counts[spans]
        tokens = self._state.tables.last_tokens.numpy()[rows]
        logits = self._blocks.logits(_ints(tokens), _reads(rows, positions)[0])
        for depth in range(min(passes, self._blocks.depth)):
            going = counts > depth
            reads, out = _reads(rows[going], positions[going] + depth)
            own = next(logits)[torch.from_numpy(going)]
            self._blocks.sample(own, _ints(tokens[going]), reads, out)
            drafts[spans[going], depth] = tokens[going] = np.maximum(out.tokens.numpy(), 0)
        return drafts


def _reads(rows: Ints, positions: Ints) -> tuple[LogitsIndices, Samples]:
    """Asks for a sample from each row of a batch, and has room for them."""
    columns = [len(rows)], range(len(rows)), rows, positions, [SAMPLE] * len(rows)
    return LogitsIndices(*map(_ints, columns)), Samples.empty(len(rows), torch.device("cpu"))


def _ints(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))
