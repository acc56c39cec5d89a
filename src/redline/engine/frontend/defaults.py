"""The values, from the checkpoint or the operator, of the fields that a request leaves out."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from redline.engine.frontend.fields import Fields, without_nulls
from redline.engine.frontend.reasoning import Reasoning, read_reasoning
from redline.engine.launch import Launch
from redline.spec.errors import CheckpointError, RequestError, SettingError
from redline.spec.model_config import read_json
from redline.text.template_traits import Traits

# The keys that SGLang takes from generation_config.json, with their values where it has none.
_MODEL_KEYS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
LIMIT_SPELLINGS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
SEED_SPELLINGS = ("sampling_seed", "seed")
KEEP_STOP_SPELLINGS = ("no_stop_trim", "include_stop_str_in_output")
_SPELLINGS = (LIMIT_SPELLINGS, SEED_SPELLINGS, KEEP_STOP_SPELLINGS)
_PREFERABLE = (
    *_MODEL_KEYS,
    *(name for names in _SPELLINGS for name in names),
    *("frequency_penalty", "presence_penalty", "logit_bias", "stop", "stop_token_ids"),
    *("ignore_eos", "skip_special_tokens"),
)

_NO_DEFAULT_KWARGS = ("messages", "tools", "chat_template")


@dataclass(frozen=True)
class Defaults:
    """The input processor reads these once, and lays each request over them."""

    preferred: Mapping[str, Any]  # --preferred-sampling-params, for every route
    chat: Mapping[str, Any]  # the same over generation_config.json, for chat and /v1/messages
    template_kwargs: Mapping[str, Any]
    reasoning: Reasoning  # what `template_kwargs` say about it

    def fill(self, given: Fields, *, chat: bool) -> Fields:
        """Adds the sampling defaults for which the request has no value, in any spelling."""
        defaults = self.chat if chat else self.preferred
        if not defaults:
            return given
        missing = {name: value for name, value in defaults.items() if given.get(name) is None}
        for names in _SPELLINGS:
            if any(given.get(name) is not None for name in names):
                missing = {name: value for name, value in missing.items() if name not in names}
        return given.with_values(missing)

    def shown(self) -> dict[str, Any]:
        """For /server_info and /model_info. The first two are SGLang's keys."""
        return {
            "preferred_sampling_params": dict(self.preferred) or None,
            "default_chat_template_kwargs": dict(self.template_kwargs) or None,
            "default_sampling_params": {**_MODEL_KEYS, **self.preferred},
            "default_chat_sampling_params": {**_MODEL_KEYS, **self.chat},
        }

    def line(self) -> str:
        plain, chat = (
            " ".join(f"{name}={json.dumps(value)}" for name, value in (_MODEL_KEYS | own).items())
            for own in (dict(self.preferred), dict(self.chat))
        )
        routes = plain if plain == chat else f"chat and /v1/messages: {chat}; other routes: {plain}"
        kwargs = f"; chat_template_kwargs={json.dumps(self.template_kwargs)}"
        return f"Request defaults: {routes}{kwargs if self.template_kwargs else ''}"


def read_defaults(launch: Launch, traits: Traits, check: Callable[[Fields], object]) -> Defaults:
    """`check` reads sampling parameters, and raises RequestError for a bad one."""
    settings = launch.settings
    preferred = without_nulls(json.loads(settings.preferred_sampling_params or "{}"))
    kwargs = without_nulls(json.loads(settings.default_chat_template_kwargs or "{}"))
    try:
        for name in preferred.keys() - _PREFERABLE:
            raise RequestError(name, f"cannot be a default; these can: {', '.join(_PREFERABLE)}")
        check(Fields(preferred))
    except RequestError as error:
        raise SettingError(f"--preferred-sampling-params: {error}") from None
    try:
        for name in kwargs.keys() & _NO_DEFAULT_KWARGS:
            raise RequestError(name, "cannot be a default")
        reasoning = read_reasoning(Fields({"chat_template_kwargs": kwargs}), traits)
    except RequestError as error:
        problem = str(error).removeprefix("chat_template_kwargs.")
        raise SettingError(f"--default-chat-template-kwargs: {problem}") from None

    recommended, path = {}, launch.folder / "generation_config.json"
    if settings.sampling_defaults == "model" and path.exists():
        recommended = {k: v for k, v in without_nulls(read_json(path)).items() if k in _MODEL_KEYS}
    try:
        check(Fields(recommended))
    except RequestError as error:
        remedy = "correct it, or give --sampling-defaults openai"
        raise CheckpointError(f"{path}: {error}; {remedy}") from None
    return Defaults(preferred, recommended | preferred, kwargs, reasoning)
