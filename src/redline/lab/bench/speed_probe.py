"""One short request, to see what size of run suits a server."""

import random
from typing import NamedTuple

from redline.lab.client.control import Control
from redline.lab.client.handshake import shake_hands
from redline.lab.client.load import Job
from redline.lab.client.progress import Progress, Report, unheard
from redline.lab.client.request_format import Conversation, Turn
from redline.lab.client.senders import run_here
from redline.lab.client.server_facts import ask_server
from redline.lab.client.target import Target
from redline.lab.client.vocabulary import find_lexicon
from redline.lab.client.workload import Workload

__all__ = ["Pilot", "fly_pilot"]

_TOKENS = 16
_UNKNOWN_SECONDS = 1.0


class Pilot(NamedTuple):
    token_seconds: float  # for one stream alone
    context: int | None
    capacity: int | None


def fly_pilot(target: Target, workload: Workload, report: Report) -> Pilot:
    report(Progress("sizing the run"))
    with Control(target) as control:
        facts = ask_server(control, target)
    lexicon = find_lexicon(target, facts)
    agreement = shake_hands(target, facts, workload, lexicon, unheard)
    draw = lexicon.ids if agreement.ids else lexicon.text
    turn = Turn(draw(random.Random("pilot"), 4), 4, _TOKENS)
    job = Job(agreement.dialect, {0: Conversation([turn])}, timeout=workload.request_timeout)
    [outcome] = run_here(job, unheard).outcomes
    if outcome.error:  # the run itself will say why
        return Pilot(_UNKNOWN_SECONDS, facts.context, facts.capacity)
    tokens = outcome.output_tokens or outcome.counts[-1]
    if len(outcome.arrivals) > 1 and tokens > 1:
        seconds = (outcome.ended - outcome.arrivals[0]) / (tokens - 1)
    else:
        seconds = (outcome.ended - outcome.sent) / tokens
    return Pilot(max(seconds, 1e-6), facts.context, facts.capacity)
