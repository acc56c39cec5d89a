"""A toy model whose every output hashes all that came before, computed in two ways.

`FakeWorker` keeps its state in pages, as a real worker does, so a wrong page, position, token or
kind of arithmetic changes what it samples. Its recurrent state is a checksum of a row's past, and
its drafts are right or wrong as `script` says. `plain_answer` has no pages, steps or batches.
"""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from redline.spec.copies import CopyKind
from redline.spec.sampling import MAX_PROBES, MAX_TOP_LOGPROBS
from redline.spec.step import (
    FEEDBACK,
    NOT_FINITE,
    PAGE_TOKENS,
    REJECTED,
    SAMPLE,
    UNDRAFTED,
    SpanKind,
    StepResult,
)

VOCAB = 200
POISON = VOCAB - 1  # never sampled; in a prompt, it makes all later logits non-finite
PRIME = 2**31 - 1


def embed(tokens, positions, generated):
    cells = ((np.int64(7919) * tokens + generated + 1) * (31 * positions + 17)) ** 2 % PRIME
    return np.where(tokens == POISON, -1, cells)


def attend(cells):
    """One value per position, from the cells up to it. Negative stands for NaN."""
    mixed = (np.cumsum(cells) % PRIME) ** 2 % PRIME
    return np.where(np.minimum.accumulate(cells) < 0, -1, mixed)


def read(state, target, sampling):
    """The token, its logprob, and the three lists of scores."""
    if state < 0:
        return NOT_FINITE, 0.0, ([], [], [])
    token = (state + sampling.seed) % POISON if target == SAMPLE else target
    top = range(sampling.top_logprobs)
    scores = (
        [(state + rank) % VOCAB for rank in top],
        [-float(state % 97 + rank) for rank in top],
        [-float((state + probe) % 89) for probe in sampling.probe_ids],
    )
    return token, -float((state + token) % 65521), scores


@dataclass
class Answer:
    prompt_logprobs: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    reason: str | None = None


def packed(top_ids, top_logprobs, probe_logprobs):
    floats = np.array([*top_logprobs, *probe_logprobs], np.float32)
    return np.array(top_ids, np.int32).tobytes() + floats.tobytes()


def plain_answer(prompt, sampling, same_arithmetic=False):
    def states(tokens):
        positions = np.arange(len(tokens))
        generated = (positions >= len(prompt)) & (not same_arithmetic)
        return attend(attend(embed(np.array(tokens), positions, generated))).tolist()

    answer, wide = Answer(reason="length"), bool(sampling.top_logprobs or sampling.probe_ids)
    prompt_states = states(prompt)
    for position in range(sampling.prompt_logprobs_from or len(prompt), len(prompt)):
        token, logprob, scores = read(prompt_states[position - 1], prompt[position], sampling)
        if token == NOT_FINITE:
            answer.reason = "error"
            return answer
        answer.prompt_logprobs.append(logprob)
        answer.prompt_scores += [packed(*scores)] * wide
    while len(answer.tokens) < sampling.max_new_tokens and answer.reason == "length":
        token, logprob, scores = read(states([*prompt, *answer.tokens])[-1], SAMPLE, sampling)
        if token == NOT_FINITE:
            answer.reason = "error"
            break
        answer.tokens.append(token)
        answer.logprobs.append(logprob)
        answer.scores += [packed(*scores)] * wide
        if token in sampling.stop_ids:
            answer.reason = "stop"
    return answer


class Transcript:
    """Applies the core's outputs as a front end would."""

    def __init__(self):
        self.answers, self.cached, self.preemptions, self.aborted = {}, {}, {}, set()

    def apply(self, progress):
        for started in progress.started:
            assert started.request not in self.answers
            self.answers[started.request] = Answer()
            self.cached[started.request] = started.cached_tokens
        for part in progress.prompt_logprobs:
            answer = self._open(part.request)
            assert not answer.tokens
            answer.prompt_logprobs += np.frombuffer(part.logprobs, np.float32).tolist()
            if part.scores:
                rows = np.frombuffer(part.scores, np.int32).reshape(len(part.logprobs) // 4, -1)
                answer.prompt_scores += [row.tobytes() for row in rows]
        columns = zip(
            np.frombuffer(progress.requests, np.int64).tolist(),
            np.frombuffer(progress.tokens, np.int32).tolist(),
            np.frombuffer(progress.logprobs, np.float32).tolist(),
            strict=True,
        )
        for index, (request, token, logprob) in enumerate(columns):
            answer = self._open(request)
            answer.tokens.append(token)
            answer.logprobs.append(logprob)
            if index in progress.scores:
                answer.scores.append(progress.scores[index])
        for finished in progress.finished:
            self._open(finished.request).reason = finished.reason
            self.preemptions[finished.request] = finished.preemptions

    def _open(self, request):
        assert request not in self.aborted and self.answers[request].reason is None
        return self.answers[request]


class FakeCopier:
    """Holds the host's and the disk's pages. A copy spoils its targets first, and fills them last.

    So a step that reads a target too early gets a wrong answer. A source must not change meanwhile.
    """

    def __init__(self, layers, host_pages):
        self.layers, self.host = layers, np.zeros((host_pages, 2, PAGE_TOKENS), np.int64)
        self.files, self.running, self.counts = {}, [], Counter()
        self.most_files, self.room_for_files = 0, math.inf
        self.is_disk_full = self.is_disk_stuck = False

    def start(self, copy):
        self.counts[copy.kind.name] += len(copy.keys or copy.host_pages)
        self.running.append((copy, self._source(copy)))
        if copy.kind == CopyKind.LOAD:
            self.layers[:, copy.device_pages] = 777
        elif copy.kind in (CopyKind.STORE, CopyKind.READ):
            self.host[copy.host_pages] = 888

    def endable(self):
        """The indices of the copies that may end next. Writes and deletions keep their order."""
        kinds = [copy.kind for copy, _ in self.running]
        changes = [i for i, kind in enumerate(kinds) if kind in (CopyKind.WRITE, CopyKind.DELETE)]
        on_disk = changes[:1] + [i for i, kind in enumerate(kinds) if kind == CopyKind.READ]
        others = [i for i, kind in enumerate(kinds) if kind in (CopyKind.STORE, CopyKind.LOAD)]
        return others + on_disk * (not self.is_disk_stuck)

    def end(self, index):
        (copy, data), failed = self.running.pop(index), []
        assert np.array_equal(data, self._source(copy))
        if copy.kind == CopyKind.STORE:
            assert (data >= 0).all(), "a NaN has left the device"
            self.host[copy.host_pages] = data
        elif copy.kind == CopyKind.LOAD:
            self.layers[:, copy.device_pages] = data.swapaxes(0, 1)
        for at, key in enumerate(copy.keys):
            has_room = not self.is_disk_full and len(self.files) < self.room_for_files
            if copy.kind == CopyKind.DELETE:
                self.files.pop(key, None)
            elif copy.kind == CopyKind.WRITE and has_room:
                self.files[key] = data[at]
            elif copy.kind == CopyKind.READ and key in self.files:
                self.host[copy.host_pages[at]] = self.files[key]
            else:
                failed.append(at)
        self.most_files = max(self.most_files, len(self.files))
        return {copy.number: failed}

    def _source(self, copy):
        if copy.kind == CopyKind.STORE:
            return self.layers[:, copy.device_pages].swapaxes(0, 1)
        return self.host[copy.host_pages] if copy.kind in (CopyKind.LOAD, CopyKind.WRITE) else ()


class FakeWorker:
    weight_bytes, cache_bytes, graph_bytes, graph_buckets = 1, 2, 3, (4,)
    copier = None

    def __init__(self, *, rows, pages, context, step_tokens, same_arithmetic=False):
        self.step_tokens, self.context, self.same_arithmetic = step_tokens, context, same_arithmetic
        self.layers = np.full((2, pages, PAGE_TOKENS), 12345, np.int64)
        self.table = np.full((rows, -(-context // PAGE_TOKENS)), pages)  # out of range
        self.last_tokens = np.zeros(rows, np.int64)
        self.admissions = {}
        self.queue = deque()
        self.steps = []
        self.closed = False
        self.positions = np.zeros(rows, np.int64)  # of the last sampled token
        self.rng = random.Random(0)

    def script(self, room):
        """How many drafts are made, and how many of them are right."""
        made = self.rng.choice([room, room, self.rng.randint(0, room)])
        return made, self.rng.choice([made, self.rng.randint(0, made)])

    def submit(self, step):
        self.queue.append(step)
        self.steps.append(step)
        assert len(self.queue) <= 2

    def close(self):
        self.closed = True

    def collect(self):
        step = self.queue.popleft()
        for admission in step.admissions:
            self.admissions[admission.row] = admission
            self.table[admission.row] = self.layers.shape[1]
            if len(admission.restored):
                self.layers[:, admission.state_pages] = self.layers[:, admission.restored]
        self.table[step.new_pages[:, 0], step.new_pages[:, 1]] = step.new_pages[:, 2]
        self._check(step)
        count = len(step.read_tokens)
        result = StepResult(
            np.full(count, UNDRAFTED, np.int32),
            np.empty(count, np.float32),
            np.zeros((count, MAX_TOP_LOGPROBS), np.int32),
            np.zeros((count, MAX_TOP_LOGPROBS), np.float32),
            np.zeros((count, MAX_PROBES), np.float32),
            busy_seconds=1 + count / 1000,
        )
        decoded = np.count_nonzero(step.kinds == SpanKind.DECODE)
        first = 0
        for row, bound, length in zip(step.rows[:decoded], step.starts, step.lengths, strict=False):
            assert self.positions[row] <= bound
            self._decode(row, length - 1, first, result)
            first += length
        if decoded < len(step.rows):
            self._fill(step, decoded, first, result)
        for snapshot in step.snapshots:
            assert snapshot.row in step.rows[decoded:]
            self.layers[:, snapshot.pages] = self._checksum(snapshot.row, snapshot.tokens)
        return result

    def _decode(self, row, room, first, result):
        made, right = self.script(room)
        for index in range(first, first + 1 + right):
            start = self.positions[row]
            [state] = self._forward([(row, start, start + 1)], self.last_tokens[[row]], True)
            self._read(result, index, row, start, state, SAMPLE)
        result.tokens[first + 1 + right : first + 1 + made] = REJECTED
        wasted = self.positions[row] + np.arange(made - right)
        self.layers[:, self.table[row, wasted // PAGE_TOKENS], wasted % PAGE_TOKENS] = 54321

    def _fill(self, step, decoded, first, result):
        rows, starts, lengths = (a[decoded:] for a in (step.rows, step.starts, step.lengths))
        spans = list(zip(rows, starts, starts + lengths, strict=True))
        generated = np.repeat(step.kinds[decoded:] == SpanKind.REPLAY, lengths)
        states = self._forward(spans, step.token_ids[first:], generated)
        places = [(row, at) for row, start, end in spans for at in range(start, end)]
        for index in range(first, len(step.read_tokens)):
            token = step.read_tokens[index] - first
            self._read(result, index, *places[token], states[token], step.read_targets[index])

    def _forward(self, spans, tokens, generated):
        rows = np.concatenate([np.full(end - start, row) for row, start, end in spans])
        positions = np.concatenate([np.arange(start, end) for _, start, end in spans])
        slots = self.table[rows, positions // PAGE_TOKENS], positions % PAGE_TOKENS
        values = embed(tokens, positions, generated & (not self.same_arithmetic))
        for layer in self.layers:
            layer[slots] = values
            values = np.concatenate(
                [attend(self._cells(layer, row, end))[start:] for row, start, end in spans]
            )
        for row, start, end in sorted(spans):
            if len(pages := self.admissions[row].state_pages):
                assert not start or (self.layers[:, pages] == self._checksum(row, start)).all()
                self.layers[:, pages] = self._checksum(row, end)
        return values

    def _cells(self, layer, row, end):
        return layer[self.table[row, : -(-end // PAGE_TOKENS)]].ravel()[:end]

    def _checksum(self, row, end):
        return self._cells(self.layers[0], row, end).sum()

    def _read(self, result, index, row, position, state, target):
        token, logprob, scores = read(int(state), int(target), self.admissions[row].sampling)
        result.tokens[index], result.logprobs[index] = token, logprob
        wide = result.top_ids, result.top_logprobs, result.probe_logprobs
        for array, values in zip(wide, scores, strict=True):
            array[index, : len(values)] = values
        if target == SAMPLE:
            self.last_tokens[row], self.positions[row] = max(token, 0), position + 1

    def _check(self, step):
        """Asserts that the step is as `Step` documents it."""
        arrays = step.rows, step.starts, step.lengths, step.kinds, step.token_ids, step.new_pages
        assert all(a.dtype == np.int32 for a in (*arrays, step.read_tokens, step.read_targets))
        assert len(step.read_tokens) <= step.lengths.sum() == len(step.token_ids)
        assert 0 < len(step.token_ids) <= self.step_tokens
        prefill = (step.kinds == SpanKind.PREFILL).tolist()
        assert prefill == sorted(prefill)
        assert len(set(zip(step.rows.tolist(), prefill, strict=True))) == len(prefill)
        for row, start, length, kind in zip(*(a.tolist() for a in arrays[:4]), strict=True):
            prompt, end = self.admissions[row].prompt_length, start + length
            assert start < end <= self.context
            if kind == SpanKind.PREFILL:
                assert start % PAGE_TOKENS == 0
                assert end == prompt or (end < prompt and end % PAGE_TOKENS == 0)
            else:
                assert (
                    prompt <= start and end < prompt + self.admissions[row].sampling.max_new_tokens
                )
        decoded = int(step.lengths[step.kinds == SpanKind.DECODE].sum())
        assert step.read_tokens[:decoded].tolist() == list(range(decoded))
        assert (step.token_ids == FEEDBACK).tolist() == [
            index < decoded for index in range(len(step.token_ids))
        ]
