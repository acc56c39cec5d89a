"""Has the server prefill the agents' first contexts, before the measurement starts."""

from msgspec.structs import replace

from redline.lab.client.load import Job, Outcome
from redline.lab.client.progress import Report
from redline.lab.client.request_format import Conversation
from redline.lab.client.senders import run_here

_AT_ONCE = 2  # requests for each replica: one in prefill, and the next one queued
_GOLDEN_RATIO = 0.618034  # its multiples, modulo 1, are spread evenly from 0 to 1


def read_contexts(job: Job, count: int, replicas: int, report: Report) -> tuple[Job, list[Outcome]]:
    """Sends the first turn of the first `count` conversations, where that has not been done.

    Returns a job that goes on from there, and the outcomes. A conversation whose turn failed will
    start from its beginning, and so will one that has no other turn.
    """
    histories = job.histories or {}
    firsts = {
        index: replace(each, turns=each.turns[:1])
        for index, each in job.conversations.items()
        if index < count and index not in histories and len(each.turns) > 1
    }
    first = Job(job.request_format, firsts, _AT_ONCE * replicas, speller=job.speller, histories={})
    result = run_here(first, lambda progress: report(progress._replace(stage="reading contexts")))
    histories = histories | result.histories
    conversations = dict(job.conversations)
    for index in histories.keys() & conversations.keys():
        conversations[index] = _in_mid_wait(conversations[index], histories[index].turns, index)
    return replace(job, conversations=conversations, histories=histories), result.outcomes


def _in_mid_wait(conversation: Conversation, done: int, index: int) -> Conversation:
    """Leaves only a part of the next wait, or all agents would begin theirs at the same moment."""
    turns = list(conversation.turns)
    if done < len(turns):
        turns[done] = replace(turns[done], wait=turns[done].wait * (index * _GOLDEN_RATIO % 1))
    return replace(conversation, turns=turns)
