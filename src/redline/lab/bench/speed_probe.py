"""Times one short request, so that `redline bench` can pick run sizes that suit the server."""

from typing import NamedTuple

from redline.lab.client.control import Control
from redline.lab.client.handshake import run_handshake, send_probe
from redline.lab.client.progress import Progress, Report, ignore_progress
from redline.lab.client.server_facts import ask_server
from redline.lab.client.target import Target
from redline.lab.client.vocabulary import find_vocabulary
from redline.lab.client.workload import Workload

_TOKENS = 16
_UNKNOWN_SECONDS = 1.0


class ServerSpeed(NamedTuple):
    token_seconds: float  # seconds for each token of a single stream
    context: int | None
    capacity: int | None


def probe_speed(target: Target, workload: Workload, report: Report) -> ServerSpeed:
    report(Progress("sizing the run"))
    with Control(target) as control:
        facts = ask_server(control, target)
    vocabulary = find_vocabulary(target, facts)
    handshake = run_handshake(target, facts, workload, vocabulary, ignore_progress)
    outcome = send_probe(handshake, workload, vocabulary, 4, _TOKENS)
    if outcome.error:  # the run itself will report the error
        return ServerSpeed(_UNKNOWN_SECONDS, facts.context, facts.capacity)
    tokens = outcome.output_tokens or outcome.counts[-1]
    if len(outcome.arrivals) > 1 and tokens > 1:
        seconds = (outcome.ended - outcome.arrivals[0]) / (tokens - 1)
    else:
        seconds = (outcome.ended - outcome.sent) / tokens
    return ServerSpeed(max(seconds, 1e-6), facts.context, facts.capacity)
