"""Sends a few one-token requests before a run, to learn how to talk to the server.

They show which route works, which optional fields the server refuses, and how many tokens it counts
for a prompt.
"""

import random
from typing import Any, NamedTuple

from msgspec.structs import replace

from redline.lab.client.load import Job, Outcome
from redline.lab.client.progress import Progress, Report, ignore_progress
from redline.lab.client.request_format import ROUTES, Conversation, RequestFormat, Turn
from redline.lab.client.senders import run_here
from redline.lab.client.server_facts import ServerFacts
from redline.lab.client.target import BACKENDS, Target
from redline.lab.client.vocabulary import Vocabulary
from redline.lab.client.workload import Workload
from redline.lab.io.redaction import redact_text
from redline.spec.errors import SettingError

# A run can do without these fields if a server refuses them. Chat needs one of the last two.
_OPTIONAL = (
    "ignore_eos",
    "continuous_usage_stats",
    "stream_options",
    "max_completion_tokens",
    "max_tokens",
)
_LENGTH_FIELDS = frozenset(_OPTIONAL[-2:])
_PROBE_SECONDS = 600  # the first request may make the server load its model


class Handshake(NamedTuple):
    """What the handshake learnt about one server."""

    backend: str
    request_format: RequestFormat
    ids: bool  # whether prompts are sent as token ids
    # The server counts a text of n tokens from our `Vocabulary` as `overhead + scale * n` tokens.
    overhead: int = 0
    scale: float = 1.0

    def with_format(self, **changes: Any) -> "Handshake":
        return self._replace(request_format=replace(self.request_format, **changes))


def run_handshake(
    target: Target, facts: ServerFacts, workload: Workload, vocabulary: Vocabulary, report: Report
) -> Handshake:
    """Tries each possible back end in turn, and returns the first that the server accepts.

    With --warmup-requests 0 it sends nothing, unless only a request can tell which back end works.
    """
    ids = _sends_ids(facts, workload)
    overhead = 0 if ids else vocabulary.added_tokens
    candidates = [
        Handshake(name, _request_format(target, facts, workload, name), ids, overhead)
        for name in _backends(target, facts, workload, ids)
    ]
    if workload.warmup_requests == 0 and (len(candidates) == 1 or facts.info is not None):
        return candidates[0]
    refusals = []
    for candidate in candidates:
        candidate, outcome = _adapt(candidate, workload, vocabulary)
        # `transformers serve` lists every model on its disk, but its refusal names the loaded one.
        named = [m for m in facts.models[1:] if m in (outcome.error or "")]
        if named and is_refusal(outcome) and not (target.model or target.served_model_name):
            candidate = candidate.with_format(model=max(named, key=len))
            candidate, outcome = _adapt(candidate, workload, vocabulary)
        if not is_refusal(outcome):
            break
        refusals.append(f"{ROUTES[candidate.request_format.api]} gives {outcome.error}")
    else:
        problem = redact_text("; ".join(refusals), target.secrets)
        raise SettingError(f"{target.base_url} refuses a request of one token: {problem}")
    if names := ", ".join(sorted(candidate.request_format.refused)):
        report(Progress("connecting", note=f"The server refuses {names}; sending none."))
    if target.model is None and facts.info is None and len(facts.models) > 1:
        model, count = candidate.request_format.model, len(facts.models)
        note = f"Of the server's {count} models, using {model}. --model picks another."
        report(Progress("connecting", note=note))
    return candidate if ids else _calibrate(candidate, outcome, workload, vocabulary)


def is_refusal(outcome: Outcome) -> bool:
    """Whether the server rejected the request itself, so that a retry would fail too."""
    return (
        300 <= outcome.status < 500 and outcome.status not in (408, 429)
    ) or outcome.status == 501


def _sends_ids(facts: ServerFacts, workload: Workload) -> bool:
    if facts.settings.get("skip_tokenizer_init") is not True:
        return workload.tokenize_prompt and not workload.from_file
    if workload.from_file:
        raise SettingError("this server has no tokenizer, so it cannot take a dataset's text")
    return True


def _backends(target: Target, facts: ServerFacts, workload: Workload, ids: bool) -> list[str]:
    """Returns the names of the back ends that could serve this workload, the best first."""
    if target.backend:
        names = [target.backend]
    elif facts.info is not None:
        names = ["sglang", "sglang-oai", "sglang-oai-chat"]
    else:
        names = ["openai", "openai-chat", *([] if facts.models else ["sglang"])]
    if ids or workload.apply_chat_template:
        names = [name for name in names if BACKENDS[name] != "chat"]
        if not names:
            cause = "token ids" if ids else "--apply-chat-template"
            raise SettingError(
                f"--backend {target.backend} cannot take {cause}; try sglang or vllm"
            )
    elif _prefers_chat(workload):
        names.sort(key=lambda name: BACKENDS[name] != "chat")
    if not (target.served_model_name or target.model or facts.models or facts.model_path):
        names = [name for name in names if BACKENDS[name] == "generate"]
        if not names or (facts.info is None and not target.backend):
            raise SettingError(f"{target.base_url}/v1/models names no model; give --model")
    return names


def _prefers_chat(workload: Workload) -> bool:
    if workload.agentic:  # a trace does not say where its messages begin
        return not workload.dataset_path
    return workload.turns > 1 or workload.dataset_name == "openai"


def _request_format(
    target: Target, facts: ServerFacts, workload: Workload, backend: str
) -> RequestFormat:
    api = BACKENDS[backend]
    fields: dict[str, Any] = {}
    if workload.return_logprob:
        key = "return_logprob" if api == "generate" else "logprobs"
        fields[key] = 1 if api == "completions" else True
    if workload.return_routed_experts:
        fields["return_routed_experts"] = True
    listed = facts.models[0] if facts.models else facts.model_path
    return RequestFormat(
        base_url=target.base_url,
        api=api,
        model=target.served_model_name or target.model or listed,
        headers=target.request_headers,
        stream=not workload.disable_stream,
        ignore_eos=not workload.disable_ignore_eos,
        fields=fields | workload.extra_request_body,
    )


def _adapt(
    candidate: Handshake, workload: Workload, vocabulary: Vocabulary
) -> tuple[Handshake, Outcome]:
    """Retries a probe, each time without an optional field that the server's refusal names."""
    while True:
        outcome = send_probe(candidate, workload, vocabulary, 1)
        api, refused = candidate.request_format.api, candidate.request_format.refused
        error = outcome.error or ""
        named = [
            name
            for name in _OPTIONAL
            if name in error and name not in refused
            if name not in _LENGTH_FIELDS or (api == "chat" and not refused & _LENGTH_FIELDS)
        ]
        if not named or not is_refusal(outcome) or api == "generate":
            return candidate, outcome
        first = min(named, key=lambda name: (name in _LENGTH_FIELDS, error.find(name)))
        candidate = candidate.with_format(refused=refused | {first})


def _calibrate(
    candidate: Handshake, short: Outcome, workload: Workload, vocabulary: Vocabulary
) -> Handshake:
    """Fits `overhead` and `scale` to the server's counts for a short and a longer prompt."""
    if short.error or not short.prompt_tokens:
        return candidate
    length = 129 if workload.agentic else min(max(workload.longest[0] // 8, 9), 129)
    long = send_probe(candidate, workload, vocabulary, length)
    scale = ((long.prompt_tokens or 0) - short.prompt_tokens) / (length - 1)
    if long.error or not 0.5 <= scale <= 8:
        return candidate
    if abs(scale - 1) < 0.15 and vocabulary.has_tokenizer:  # a template can split one word
        scale = 1.0
    overhead = max(round((long.prompt_tokens or 0) - scale * length), 0)
    return candidate._replace(overhead=overhead, scale=scale)


def send_probe(
    handshake: Handshake, workload: Workload, vocabulary: Vocabulary, length: int, new: int = 1
) -> Outcome:
    """Sends one random prompt of `length` tokens, and asks for `new` tokens."""
    generate = vocabulary.ids if handshake.ids else vocabulary.text
    turn = Turn(generate(random.Random("probe"), length), length, new)
    timeout = workload.request_timeout or _PROBE_SECONDS
    job = Job(handshake.request_format, {0: Conversation([turn])}, timeout=timeout)
    return run_here(job, ignore_progress).outcomes[0]
