"""The soak's mix of requests, and a client that reads each answer into a comparable form."""

import asyncio
import json
import random
import string
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from redline.lab.client.sse import data_fields

NAN_TOKEN = 300  # no text encodes to it, and `jobs` bans it from being sampled

_STEMS = 6
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    kind: str
    route: str
    body: bytes
    stream: bool
    expected_status: int = 200


@dataclass
class Choice:
    text: str = ""
    scores: list[Any] = field(default_factory=list)  # tokens and logprobs, where the route has them
    prompt_scores: list[Any] = field(default_factory=list)
    ending: Any = None

    def begins(self, whole: "Choice") -> bool:
        """Whether this partial choice is a prefix of the whole one."""
        # An abort in the middle of a character ends the text with U+FFFD.
        text = self.text.rstrip("\ufffd")
        return whole.text.startswith(text) and whole.scores[: len(self.scores)] == self.scores


@dataclass
class Answer:
    status: int = 0  # the HTTP status, or the code of an error inside the stream
    error: str = ""
    retry_after: str = ""
    choices: dict[int, Choice] = field(default_factory=dict)


def jobs(count: int, seed: int, *, with_nan: bool) -> list[Job]:
    """Returns at least `count` requests of every kind.

    Their prompts share prefixes of several pages, so that cached prefixes are hit, forked and
    evicted.
    """
    rng = random.Random(seed)

    def words(length: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase + "     ", k=length))

    stems = [words(rng.choice([63, 64, 65, 200, 400])) for _ in range(_STEMS)]

    def cycle() -> Iterator[tuple[str, str, Json, int]]:
        def prompt() -> str:
            return rng.choice(["", *stems]) + words(rng.choice([1, 10, 40, 150]))

        def sampling(most: int = 64, name: str = "max_tokens") -> Json:
            return {
                name: rng.randint(1, most),
                "temperature": rng.choice([0, 0.7, 1]),
                "top_p": rng.choice([1, 0.9]),
                "seed": rng.randrange(2**32),
                "frequency_penalty": rng.choice([0, 0, 0.5]),
                "logit_bias": {str(NAN_TOKEN): -1e9} if with_nan else {},
            }

        def native(more: Json | None = None, **fields: Any) -> Json:
            return {"sampling_params": sampling() | (more or {}), "return_logprob": True, **fields}

        def chat() -> Json:
            return {"messages": [{"role": "user", "content": prompt()}], **sampling()}

        text, chats = "/v1/completions", "/v1/chat/completions"
        yield "native", "/generate", native(text=prompt(), top_logprobs_num=2), 200
        for _ in range(3):  # these grow after admission, so that the cache fills
            long = {"max_tokens": rng.randint(300, 900), "ignore_eos": True}
            yield "long reply", text, sampling() | long | {"prompt": words(5), "logprobs": 0}, 200
        yield "long prompt", "/generate", native(text=prompt() + words(900)), 200
        yield "batch", "/generate", native(text=[prompt(), prompt()]), 200
        scoring = native({"max_tokens": rng.randrange(2)}, text=prompt(), logprob_start_len=0)
        yield "scoring", "/generate", scoring, 200
        stops = {"prompt": prompt(), "stop": list(words(6)), "logprobs": 1}
        yield "stops", text, stops | sampling(128), 200
        yield "choices", text, {"prompt": prompt(), "n": 3, "logprobs": 0, **sampling(32)}, 200
        yield "chat", chats, chat() | {"logprobs": True}, 200
        form = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
        yield "schema", chats, chat() | {"response_format": form, "logprobs": True}, 200
        yield "anthropic", "/v1/messages", chat() | {"max_tokens": 12, "temperature": 0}, 200
        bad = rng.choice([{"top_p": 2}, {"max_tokens": 10**9}, {"regex": "(a"}])
        yield "invalid", text, {"prompt": prompt(), **bad}, 400
        if with_nan:  # the NaN lands in a private page, or in one that others would share
            ids = [*rng.choice(stems).encode(), *words(70).encode()]
            ids[rng.randrange(len(ids))] = NAN_TOKEN
            yield "NaN", "/generate", native(input_ids=ids), 500

    made: list[Job] = []
    while len(made) < count:
        for kind, route, body, status in cycle():
            stream = rng.random() < 0.6
            data = json.dumps(body | {"stream": stream}).encode()
            made.append(Job(kind, route, data, stream, status))
    return made


async def send(
    session: aiohttp.ClientSession,
    job: Job,
    answer: Answer,
    *,
    events: int | None = None,
    pause: float = 0,
) -> None:
    """Sends a job, and fills `answer` as the reply arrives.

    With `events` it disconnects after so many. `pause` delays the first read, like a slow client.
    """
    headers = {"Content-Type": "application/json"}
    async with session.post(job.route, data=job.body, headers=headers) as response:
        status, answer.retry_after = response.status, response.headers.get("Retry-After", "")
        if status != 200 or not job.stream:
            reply = await response.json()
            for index, part in enumerate(reply if isinstance(reply, list) else [reply]):
                status = _absorb(answer, job, part, index) or status
        else:
            await asyncio.sleep(pause)
            seen, whole = 0, False
            async for data in _events(response):
                whole = data == b"[DONE]" or b'"message_stop"' in data
                if data != b"[DONE]":
                    status = _absorb(answer, job, json.loads(data), 0) or status
                if (seen := seen + 1) == events:
                    return
            if not (whole or answer.error):
                raise aiohttp.ClientPayloadError("the stream has no last event")
        answer.status = status


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    pending = bytearray()
    async for chunk in response.content.iter_any():
        for data in data_fields(pending, chunk):
            yield data


def _absorb(answer: Answer, job: Job, document: Json, index: int) -> int | None:
    """Adds a whole reply or one event to the answer. Returns the status if it is an error."""
    if error := document.get("error"):
        answer.error = error["message"]
        return error.get("code", 500 if job.stream and not answer.retry_after else None)
    if meta := document.get("meta_info"):  # each event holds all that came before
        answer.choices[document.get("index", index)] = Choice(
            document["text"],
            [*zip(*(meta[key] for key in meta if key.startswith("output_")), strict=True)],
            meta["input_token_logprobs"],
            meta["finish_reason"] and meta["finish_reason"]["type"],
        )
    elif job.route == "/v1/messages":
        choice, delta = answer.choices.setdefault(0, Choice()), document.get("delta", document)
        choice.text += "".join(each.get("text", "") for each in document.get("content", [delta]))
        choice.ending = delta.get("stop_reason") or choice.ending
    for part in document.get("choices", ()):
        choice = answer.choices.setdefault(part["index"], Choice())
        message = part.get("message") or part.get("delta") or {}
        choice.text += part.get("text") or message.get("content") or ""
        scores = part["logprobs"] or {}
        choice.scores += scores.get("content") or zip(
            scores.get("tokens", ()), scores.get("token_logprobs", ()), strict=True
        )
        choice.ending = part["finish_reason"] or choice.ending
    return None
