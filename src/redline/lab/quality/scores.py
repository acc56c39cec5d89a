"""Has a server score a text, and saves and loads those scores as a reference."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from redline.lab.client.control import Control
from redline.lab.client.progress import Progress, Report
from redline.lab.client.server_facts import ask_server
from redline.lab.client.target import Target
from redline.lab.errors import FileError, UnreachableError
from redline.lab.io.json_lines import read_text
from redline.spec.errors import SettingError

_TOP, _VLLM_TOP = 64, 20  # the most that Redline gives, and that vLLM gives by default
_SECONDS, _MAX_BYTES = 1800, 2**30  # for one passage

Logprob = Annotated[float, msgspec.Meta(le=1e-3)]
Top = Annotated[dict[int, Logprob], msgspec.Meta(min_length=2)]  # by token id


class Passage(msgspec.Struct, frozen=True):
    """One request's text and scores. The fields are stored keys."""

    text: str
    # Each token after the first: its id, its logprob, and the likeliest tokens in its place.
    tokens: list[tuple[int, Logprob, Top]]


class Reference(msgspec.Struct, frozen=True):
    """What --save-reference stores. Its length is its number of scored tokens."""

    format_version: Literal[1]
    kind: Literal["quality"]
    label: str
    passages: list[Passage]

    def __len__(self) -> int:
        return sum(len(passage.tokens) for passage in self.passages)


def load_reference(path: Path) -> Reference:
    try:
        return msgspec.json.decode(read_text(path), type=Reference)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FileError(f"{path} is not a reference of `redline quality`: {error}") from None


def read_texts(path: Path | None, length: int) -> list[str]:
    """Cuts a file into passages of up to `length` characters, before a space where there is one."""
    path = path.expanduser() if path else Path(__file__).with_name("text.txt")
    if not (text := re.sub(r"\r\n?", "\n", read_text(path)).strip()):
        raise FileError(f"{path} is empty")
    return re.findall(rf"(?s).{{{length // 2},{length}}}(?=\s|\Z)|.{{1,{length}}}", text)


def score(target: Target, texts: list[str], report: Report) -> Iterator[Passage]:
    """Asks for one passage at a time, by SGLang's /generate or else by vLLM's `prompt_logprobs`."""
    with Control(target) as control:
        model = target.model or next(iter(ask_server(control).models), None)
        native = True
        for done, text in enumerate(texts):
            report(Progress("scoring", done, len(texts)))
            if native:
                body = {"text": text, "sampling_params": {"max_new_tokens": 1}}
                asks = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": _TOP}
                reply = control.call("POST", "/generate", body | asks, _SECONDS, _MAX_BYTES)
                native = reply.status not in (404, 405)
            if not native:
                asks = {"max_tokens": 1, "prompt_logprobs": _VLLM_TOP, "return_token_ids": True}
                prompt = {"model": model, "prompt": text}
                reply = control.call("POST", "/v1/completions", prompt | asks, _SECONDS, _MAX_BYTES)
            if reply.status != 200:
                kind = UnreachableError if reply.status >= 500 else SettingError
                raise kind(f"{target.base_url} answers {reply.status}: {control.reason(reply)}")
            try:
                tokens = (_sglang if native else _vllm)(msgspec.json.decode(reply.body))
                yield msgspec.convert({"text": text, "tokens": tokens}, Passage)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                problem = "gives no top logprobs for a prompt, or some are not numbers"
                raise SettingError(f"{target.base_url} {problem}") from None


def take(passages: Iterable[Passage], limit: int) -> list[Passage]:
    """Returns the passages cut to `limit` tokens in all, and asks for none after that."""
    taken, left = [], limit
    for passage in passages:
        taken.append(Passage(passage.text, passage.tokens[:left]))
        if not (left := left - len(taken[-1].tokens)):
            break
    if limit - left < 2:
        raise SettingError("the text is too short: it needs at least three tokens")
    return taken


def _sglang(reply: Any) -> list[Any]:
    meta = reply["meta_info"]
    rows = zip(meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:], strict=True)
    return [(own[1], own[0], {entry[1]: entry[0] for entry in top}) for own, top in rows]


def _vllm(reply: Any) -> list[Any]:
    choice, tokens = reply["choices"][0], []
    for own, row in zip(choice["prompt_token_ids"][1:], choice["prompt_logprobs"][1:], strict=True):
        # The text's own token is always listed, however unlikely it is.
        top = sorted(row, key=lambda name: -row[name]["logprob"])[:_VLLM_TOP]
        tokens.append((own, row[str(own)]["logprob"], {int(t): row[t]["logprob"] for t in top}))
    return tokens
