"""Runs whose every time is made up, so that their figures are known and no clock is needed."""

import heapq
from array import array

from redline.lab.bench.metrics import measure
from redline.lab.bench.timeline import Timeline
from redline.lab.client.load import Outcome
from redline.lab.io.json_lines import read_text
from redline.lab.records import RunRecord, parse_records

ORIGIN = 1000.0


def outcome(number, sent, *, ttft=0.1, tpot=0.02, tokens=51, chunk=1, counted=True, **fields):
    """Unless `counted`, only the final usage says how many tokens came."""
    counts = [*range(chunk, tokens, chunk), tokens]
    times = [ORIGIN + sent + ttft + place * chunk * tpot for place in range(len(counts))]
    defaults = {
        "conversation": number,
        "turn": 0,
        "due": ORIGIN,
        "max_tokens": tokens,
        "prompt_estimate": 100,
        "prompt_tokens": 100,
        "output_tokens": tokens,
    }
    return Outcome(
        sent=ORIGIN + sent,
        ended=times[-1],
        arrivals=array("d", times),
        counts=array("d", counts if counted else range(1, len(counts) + 1)),
        **defaults | fields,
    )


def simulate(requests, limit=None, *, gap=0.0, slots=None, each=lambda number: {}, **common):
    """A client with this `limit` sends a request every `gap` to a server with these `slots`."""
    client, server, outcomes = [0.0] * (limit or requests), [0.0] * (slots or requests), []
    for number in range(requests):
        fields = {"ttft": 0.1} | common | each(number)
        sent = max(heapq.heappop(client), number * gap)
        fields["ttft"] += max(heapq.heappop(server) - sent, 0)
        outcomes.append(outcome(number, sent, due=ORIGIN + number * gap, **fields))
        heapq.heappush(client, outcomes[-1].ended - ORIGIN + 1e-9)
        heapq.heappush(server, outcomes[-1].ended - ORIGIN + 1e-9)
    return outcomes


def record_of(outcomes, limits=None, **fields):
    return RunRecord(**measure(Timeline(outcomes), limits or {}, True) | fields)


def read_records(path):
    return parse_records(read_text(path), str(path))
