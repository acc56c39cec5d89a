"""Finds the mistakes in a launch line of SGLang or vLLM: wrong names, values and rank counts."""

import difflib
from collections.abc import Iterator
from typing import Any

from redline.lab.client.model_files import config_size
from redline.lab.explain.explanation import Explanation, Finding
from redline.lab.explain.launch import is_unresolved
from redline.lab.explain.sglang_flags import DEFAULTS
from redline.lab.io.tables import value_text
from redline.spec.settings.declaration import flag
from redline.spec.settings.kinds import Share
from redline.spec.settings.spellings import NAMES, completions, kind_of

_CLOSE = 0.93  # these engines have flags that we do not know, so only a close match counts
_MOST_FLAGS = 200


def find_mistakes(explanation: Explanation, config: dict[str, Any]) -> Iterator[Finding]:
    """`config` is the model's config.json, or empty."""
    given = [(n, one.value) for n, one in explanation.settings.items() if one.source == "user"]
    for name, value in given[:_MOST_FLAGS]:
        if name not in DEFAULTS and not completions(name.partition(".")[0]):
            for near in difflib.get_close_matches(name[:80], NAMES, 1, _CLOSE):
                message = f"{flag(name)} is not a known flag, and is probably misspelt."
                yield Finding("misspelt", message, f"Write {flag(near)}.", name)
        is_share = isinstance(kind_of(NAMES.get(name, "")), Share) and not is_unresolved(value)
        if is_share and not (type(value) in (int, float) and 0 <= value <= 1):
            message = f"{flag(name)} is a fraction, and cannot be {value_text(value)}."
            yield Finding("refused", message, "Give a number from 0 to 1, such as 0.9.", name)
    name = "tensor_parallel_size" if explanation.engine == "vllm" else "tp_size"
    ranks = explanation.count(name, 1) // explanation.attention_groups
    ranks //= explanation.count("attn_cp_size", 1)
    remedy = f"Choose a {flag(name)} that divides them."
    if heads := config_size(config, "num_attention_heads"):
        if ranks and heads % ranks:
            message = f"The model's {heads} attention heads cannot be divided among {ranks} ranks."
            yield Finding("refused", message, remedy, name)
    elif ranks.bit_count() > 1:
        message = f"Few models' attention heads divide among {ranks} ranks, and this one's "
        yield Finding("unchecked", f"{message}config.json is not on this machine.", remedy, name)
