"""Times one short request, so that `redline bench` can pick run sizes that suit the server."""

from redline.lab.client.control import Control
from redline.lab.client.handshake import run_handshake, send_probe
from redline.lab.client.progress import Progress, Report, ignore_progress
from redline.lab.client.server_facts import ServerFacts, ask_server
from redline.lab.client.target import Target
from redline.lab.client.vocabulary import find_vocabulary
from redline.lab.client.workload import Workload

_TOKENS = 16
_UNKNOWN_SECONDS = 1.0


def probe_speed(target: Target, workload: Workload, report: Report) -> tuple[float, ServerFacts]:
    """Returns the seconds for each token of a single stream, and the server's facts."""
    report(Progress("sizing the run"))
    with Control(target) as control:
        facts = ask_server(control)
    vocabulary = find_vocabulary(target, facts)
    handshake = run_handshake(target, facts, workload, vocabulary, ignore_progress)
    outcome = send_probe(handshake, workload, vocabulary, 4, _TOKENS)
    if outcome.error:  # the run itself will report the error
        return _UNKNOWN_SECONDS, facts
    tokens = outcome.output_tokens or outcome.counts[-1]
    if len(outcome.arrivals) > 1 and tokens > 1:
        seconds = (outcome.ended - outcome.arrivals[0]) / (tokens - 1)
    else:
        seconds = (outcome.ended - outcome.sent) / tokens
    return max(seconds, 1e-6), facts
