"""Random traffic with images, against a worker that only tracks what each feature row holds."""

import random
from collections import deque

import numpy as np
import pytest

from redline.scheduler import encoder_cache, pixels
from redline.scheduler.config import SchedulerConfig
from redline.scheduler.pixels import PixelStore
from redline.scheduler.scheduler import Scheduler
from redline.spec.images import ImageSpan
from redline.spec.sampling import Sampling
from redline.spec.step import SpanKind, StepResult

LARGEST = 300  # tokens


def random_request(rng, tails):
    """An image's digest is its number and its tokens. Few differ, so they recur."""
    images, at = [], 0
    for _ in range(rng.choice([0, 1, 2, 5, 30])):
        tokens = rng.choice([1, 3, 63, 64, 65, 130, LARGEST]) if at < 700 else 1
        at += rng.choice([0, 2, 2, 50]) if tails > 64 else 22  # a page's images must fit the tails
        images.append(ImageSpan(at, 1, tokens, f"{rng.randrange(3)} {tokens}".encode()))
        at += tokens
    prompt = np.zeros(at + rng.choice([not at, 1, 70]), np.int32)
    sampling = Sampling(max_new_tokens=rng.choice([1, 2, 150]), images=tuple(images))
    return prompt, sampling


def check_step(step, features, images_of):
    for admission in step.admissions:
        images_of[admission.row] = admission.sampling.images
    for image in step.images:
        tokens = int(image.pixels.split()[1])
        for index, row in enumerate(image.targets.tolist(), tokens - len(image.targets)):
            features[row] = image.pixels, index
    expected = []
    for row, start, length, kind in zip(
        step.rows, step.starts, step.lengths, step.kinds, strict=True
    ):
        if kind == SpanKind.PREFILL:
            own = {i.start + n: (i.digest, n) for i in images_of[row] for n in range(i.tokens)}
            expected += map(own.get, range(start, start + length))
    rows = [-1] * len(expected) if step.feature_rows is None else step.feature_rows.tolist()
    assert [features[row] if row >= 0 else None for row in rows] == expected


@pytest.mark.parametrize("seed", range(24))
def test_every_token_reads_its_own_feature_and_every_request_ends(seed, monkeypatch):
    rng = random.Random(seed)
    tails, chunk = rng.choice([4, 256]), rng.choice([64, 256, 2048])
    monkeypatch.setattr(encoder_cache, "TAIL_BLOCKS", tails)
    monkeypatch.setattr(pixels, "_MOST_BYTES", rng.choice([0, 20, 2**20]))
    blocks = -(-(LARGEST + chunk) // 64) + 1
    config = SchedulerConfig(
        rows=4,
        pages=rng.choice([48, 200]),
        context=48 * 64,
        vocab=9,
        chunk_tokens=chunk,
        reuse=rng.choice(["nothing", "prompts"]),
        encoder_blocks=blocks,
    )
    store = PixelStore()
    scheduler, requests = Scheduler(config, store), [random_request(rng, tails) for _ in range(12)]
    for number, request in enumerate(requests):
        scheduler.submit(number, *request)
    features, images_of, asked, in_flight, aborted = {}, {}, deque(), deque(), set()
    for _ in range(20000):
        if len(in_flight) < 2 and (plan := scheduler.plan()):
            check_step(plan.step, features, images_of)
            in_flight.append(len(plan.step.read_tokens))
        elif in_flight:
            reads = in_flight.popleft()
            scheduler.commit(StepResult(np.zeros(reads, np.int32), np.zeros(reads, np.float32)))
        elif scheduler.idle:
            break
        asked += store.questions()
        if asked and rng.random() < 0.05:
            aborted.add(asked[0].request)
            scheduler.abort(asked[0].request)
        while asked and rng.random() < 0.5:
            want = asked.popleft()
            image = requests[want.request][1].images[want.number]
            store.put(want.key, b"" if want.request in aborted else image.digest)
    assert scheduler.idle and max(features) < 64 * (tails + blocks)
