"""Hides secrets before anything is stored or shown, and escapes control codes for terminals."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

HIDDEN = "[hidden]"
_MAX_DEPTH = 32
_SHORTEST_SECRET = 6  # characters; replacing a key like "1" or "none" would garble the text

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|secret|private|license)_?keys?|secrets?|password|passwd|passphrase"
    r"|credentials?|authorization|cookies?)(?:_|$)|(?:^|_)(?:auth|keys?|token)$"
)
# Names such as eos_token end in "token", but hold no secret.
_VOCABULARY_TOKEN = re.compile(r"(?:^|_)(?:bos|eos|pad|unk|sep|mask|stop|start|end|per)_token$")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s\"']{1,512}@")
_URL_PARAMETER = re.compile(r"(?i)([?&][\w-]{0,32}(?:key|token|secret|sig|signature)=)[^&\s\"']+")
_BEARER = re.compile(r"(?i)\b(Bearer )[\w.~+/=-]{8,}")
# A flag or a name, up to where its value starts: `--name `, `'--name', `, `name=` or `"name": `.
_NAME = re.compile(
    r"(?<![\w.-])(?:(--[\w.-]{1,80})(?:[= ]++|['\"], ?+)(?!['\"]?-)"
    r"|([\w.-]{1,80})(?:=|['\"]?: ?(?=['\"\[(])))"
)
_WORD = r"""(?:'[^']*'?|"[^"]*"?|(?:[^\s'",;)]|,(?=\w))+)"""
_WORD_OR_LIST = re.compile(rf"""[\[(](?:'[^']*'|"[^"]*"|[^\])])*+[\])]?|{_WORD}""")
_WORDS_UP_TO_A_FLAG = re.compile(rf"""{_WORD}(?:(?:(?<=['"]),)? ++(?!['"]?-){_WORD})*""")
_KNOWN_KEY = re.compile(r"(?<![\w/-])(?:sk-[\w-]{16,}|(?:hf|ghp)_[A-Za-z0-9]{20,})")
# These are the C0 and C1 controls, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def is_secret_name(name: str) -> bool:
    """Whether a JSON key, flag, header or environment variable of this name holds a secret."""
    if _is_api_key_flag(name):
        return True
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    return bool(_SECRET_NAME.search(name)) and not _VOCABULARY_TOKEN.search(name)


def redact(value: Any, secrets: Iterable[str] = ()) -> Any:
    """Returns a copy of a JSON value that is safe to store.

    Values under a secret's name and the given `secrets` are hidden, NaN and infinity become null,
    and the depth is limited.
    """
    return _redact(value, tuple(secrets), _MAX_DEPTH, False)


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Hides the given secrets, bearer tokens, and the logins and keys in URLs."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    text = _URL_PARAMETER.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub("", text))
    return _BEARER.sub(rf"\1{HIDDEN}", text).encode(errors="replace").decode()


def redact_line(text: str, secrets: Iterable[str] = ()) -> str:
    """Redacts a line of a log or a script.

    Beyond what `redact_text` hides, it hides the values that follow a secret's name, and keys in
    well-known formats such as `sk-...`.
    """
    kept, end = [], 0
    for value in _secret_values(text):
        kept += [text[end : value.start()], HIDDEN]
        end = value.end()
    return _KNOWN_KEY.sub(HIDDEN, redact_text("".join(kept) + text[end:], secrets))


def secrets_in(text: str) -> list[str]:
    """Each word that a command line gives to a secret's name, without quotes or brackets."""
    values = " ".join(value[0] for value in _secret_values(text))
    return re.findall(r"""[^\s'",()\[\]]+""", values.replace(HIDDEN, ""))


def printable(text: object) -> str:
    """Returns the text as one line, with each character that a terminal would act on escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def _is_api_key_flag(name: str) -> bool:
    """Servers accept any unambiguous prefix of a flag, such as --api."""
    return len(name) > 3 and "--api-keys".startswith(name.replace("_", "-"))


def _secret_values(text: str) -> Iterator[re.Match[str]]:
    """The value after each secret's name. After --api-key, that is every word up to a flag."""
    end = 0
    for match in _NAME.finditer(text):
        if match.start() >= end and is_secret_name(name := match[1] or match[2]):
            pattern = _WORDS_UP_TO_A_FLAG if _is_api_key_flag(name) else _WORD_OR_LIST
            if (value := pattern.match(text, match.end())) and value[0] != "None":
                end = value.end()
                yield value


def _redact(value: Any, secrets: tuple[str, ...], depth: int, secret: bool) -> Any:
    if isinstance(value, dict | list | tuple) and not depth:
        return "[nested too deeply]"
    if isinstance(value, dict):
        # Redline explains a secret setting like any other. Its "source" and "reason" say where the
        # value came from, and are not secret.
        return {
            redact_text(str(name), secrets): _redact(
                item,
                secrets,
                depth - 1,
                (secret and name not in ("source", "reason")) or is_secret_name(str(name)),
            )
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact(item, secrets, depth - 1, secret) for item in value]
    if isinstance(value, str):
        return HIDDEN if secret and value else _redact_string(value, secrets, depth)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _redact_string(text: str, secrets: tuple[str, ...], depth: int) -> str:
    """Also looks inside a string that holds JSON, as some of SGLang's settings do."""
    if text.startswith("{") and depth:
        try:
            inner = json.loads(text)
        except (ValueError, RecursionError):
            return redact_text(text, secrets)
        if (cleaned := _redact(inner, secrets, depth - 1, False)) != inner:
            return json.dumps(cleaned)
    return redact_text(text, secrets)
