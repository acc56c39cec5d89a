"""Saves and loads verify's three kinds of JSON file: references, findings and results."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from redline.lab.client.target import Api
from redline.lab.errors import FileError
from redline.lab.io.json_lines import MAX_NESTING, nesting, read_text
from redline.lab.io.output import write_whole
from redline.lab.verify.answer import Answer
from redline.lab.verify.judging.standard import StandardName
from redline.lab.verify.probes import Form, Thread
from redline.lab.verify.result import FORMAT_VERSION, Finding, Result, Server
from redline.spec.files import decode_text

_MAX_BYTES, _HEAD_BYTES = 256 * 2**20, 2**16
_MAX_THREADS, _MAX_TURNS, _MAX_ANSWER_TOKENS = 4096, 64, 4096
_MAX_SIZE = 2**24
_KIND = re.compile(r'"kind"\s*:\s*"(verification|reference|finding)"')
_USES = {
    "reference": "a reference, for `redline verify --against`",
    "finding": "a finding, for `redline verify --replay`",
    "verification": "the result of a verification, for `redline report`",
}


class Reference(msgspec.Struct, frozen=True, kw_only=True):
    """A server's idle answers with their prompts, as --save-reference stores them."""

    format_version: int = FORMAT_VERSION
    kind: Literal["reference"] = "reference"
    server: Server
    api: Api
    form: Form
    extra_request_body: dict[str, Any] = {}  # with its secrets hidden
    threads: Annotated[list[Thread], msgspec.Meta(max_length=_MAX_THREADS)]
    answers: list[list[Answer]]  # one for each probe of each thread
    # A checksum of the threads and answers. Without it, an edit would be blamed on the server.
    checksum: str | None = None

    def __post_init__(self) -> None:
        turns = [len(thread.probes) for thread in self.threads]
        if turns != list(map(len, self.answers)) or not all(0 < n <= _MAX_TURNS for n in turns):
            raise ValueError(f"each thread needs 1 to {_MAX_TURNS} probes, and an answer to each")
        if not turns:
            raise ValueError("it holds no prompt")
        if (self.api == "chat") != (self.form in ("tools", "chat")):
            raise ValueError(f"the {self.api} API takes no prompts in the form {self.form!r}")
        if not isinstance(self.extra_request_body.get("sampling_params", {}), dict):
            raise ValueError("sampling_params must be an object")
        if not all(
            0 < probe.max_tokens <= _MAX_ANSWER_TOKENS and 0 <= thread.size <= _MAX_SIZE
            for thread in self.threads
            for probe in thread.probes
        ):
            raise ValueError(
                f"max_tokens must be from 1 to {_MAX_ANSWER_TOKENS:,}, and size up to {_MAX_SIZE:,}"
            )


class SavedFinding(msgspec.Struct, frozen=True, kw_only=True):
    """One finding, with all that --replay needs to provoke it again."""

    format_version: int = FORMAT_VERSION
    kind: Literal["finding"] = "finding"
    finding: Finding
    standard: StandardName | None = None  # this and `tolerance` are set only if the user gave them
    tolerance: Annotated[float, msgspec.Meta(gt=0, le=1000)] | None = None
    expected: Answer | None
    got: Answer
    # The faulty thread comes first. The others are kept, since they may be the cause.
    reference: Reference


_Stored = TypeVar("_Stored", Reference, SavedFinding, Result)
_KINDS: dict[type, str] = {Reference: "reference", SavedFinding: "finding", Result: "verification"}


def encode(document: Reference | SavedFinding | Result) -> str:
    data = msgspec.json.encode(document)
    return (msgspec.json.format(data) if isinstance(document, Result) else data).decode() + "\n"


def save(path: Path, document: Reference | SavedFinding | Result) -> None:
    if isinstance(document, Reference):
        checksum = _checksum(msgspec.json.encode([document.threads, document.answers]))
        document = msgspec.structs.replace(document, checksum=checksum)
    write_whole(path, encode(document))


def is_ours(path: Path) -> bool:
    """Whether a file starts like one of these documents.

    A pipe is not read, so it is not used up.
    """
    head = b""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    text = decode_text(head, "replace")
    return text.lstrip("\ufeff \t\r\n").startswith("{") and bool(_KIND.search(text))


def load(path: Path, wanted: type[_Stored]) -> _Stored:
    document, name = _document(path), _KINDS[wanted]
    kind = document.get("kind") if isinstance(document, dict) else None
    if kind != name:
        other = (
            f"it is {_USES[kind]}" if kind in tuple(_USES) else "`redline verify` did not write it"
        )
        raise FileError(f"{path} is not a {name}: {other}")
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise FileError(f"{path} has no format_version that is a positive integer")
    if version > FORMAT_VERSION:
        raise FileError(
            f"{path}: format version {version} is newer than {FORMAT_VERSION}; upgrade redline"
        )
    try:
        msgspec.json.encode(document)  # this refuses lone surrogates, which cannot be sent or saved
        loaded = msgspec.convert(document, wanted)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise FileError(f"{path}: {error}") from None
    if isinstance(loaded, Reference) and loaded.checksum:
        content = json.dumps([document["threads"], document["answers"]])
        if loaded.checksum != _checksum(content):
            raise FileError(
                f"{path}: its prompts or answers were changed after it was saved; "
                "if that is meant, delete its checksum"
            )
    return loaded


def _checksum(text: str | bytes) -> str:
    """Hashes the JSON's values, so that reformatting the file does not change the result."""
    values = json.loads(text, parse_int=float, parse_float=lambda number: float(number) + 0.0)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _document(path: Path) -> Any:
    def refuse(constant: str) -> None:
        raise FileError(f"{path} is not JSON: it holds {constant}")

    if not (text := read_text(path, _MAX_BYTES)).strip():
        raise FileError(f"{path} is empty")
    try:
        document = json.loads(text, parse_constant=refuse)
        if nesting(document) <= MAX_NESTING:
            return document
    except RecursionError:
        pass
    except json.JSONDecodeError as error:
        raise FileError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    except ValueError:
        raise FileError(f"{path} is not JSON: a number is too long") from None
    raise FileError(f"{path} is nested more than {MAX_NESTING} deep")
