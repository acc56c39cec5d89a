"""The three standards by which an answer is judged, and the choice among them.

Under `exact`, any changed bit is a fault. Under `margins`, a token may change only at a near tie.
Under `content`, only the text is checked.
"""

import statistics
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from redline.lab.verify.judging.diff import AnswerDiff

StandardName = Literal["exact", "margins", "content"]
STANDARDS: tuple[StandardName, ...] = get_args(StandardName)

# These are in nats. A bf16 logit near 32 moves in steps of 0.25, so a tie can be two steps wide.
_LEAST_TOLERANCE, MAX_TOLERANCE = 0.5, 10.0
_LEAST_OUTSIDE_TOP = 0.05
_TIMES_NOISE = 6  # rounding errors have long tails, above all when they change a token's experts
_FEWEST_REPLIES = 5
# If one of these settings differs, even two exact servers give different bits.
_ARITHMETIC = (
    *("model_path", "load_format", "json_model_override_args", "chat_template", "device"),
    *("dtype", "quantization", "kv_cache_dtype", "attention_backend", "moe_runner_backend"),
    *("tp_size", "ep_size", "pp_size", "enable_dp_attention"),
    *("tool_call_parser", "reasoning_parser"),
)

# These change what a request asks for.
_REQUEST_DEFAULTS = "default_chat_template_kwargs", "preferred_sampling_params"


class Standard(NamedTuple):
    """The standard of one run, with the noise that sets its tolerance."""

    name: StandardName
    reason: str
    noise: float | None = None  # None until it is measured
    fixed_tolerance: float | None = None  # the value of --tolerance

    @property
    def tolerance(self) -> float:
        measured = min(max(_TIMES_NOISE * (self.noise or 0), _LEAST_TOLERANCE), MAX_TOLERANCE)
        return self.fixed_tolerance or measured

    @property
    def too_noisy(self) -> bool:
        """Whether rounding of this size could hide a fault."""
        return not self.fixed_tolerance and _TIMES_NOISE * (self.noise or 0) > MAX_TOLERANCE

    def is_doubtful(self, found: AnswerDiff) -> bool:
        """Whether a changed token is within the tolerance, but further apart than the noise."""
        plain = self.fixed_tolerance or max(self.noise or 0, _LEAST_TOLERANCE)
        return self.name == "margins" and found.margin > plain and not self.violation(found)

    def violation(self, found: AnswerDiff) -> tuple[str, int | None] | None:
        """Returns the kind of fault that the tokens and logprobs prove, and its first token."""
        if found.same or self.name == "content":
            return None
        if self.name == "exact":
            if found.first is None:
                return "changed-text", None
            return "changed-token" if found.first == found.split else "changed-logprob", found.first
        if not found.scored:
            return None
        if found.shift > self.tolerance:
            return "changed-logprob", found.shifted
        if found.split is None:
            return ("changed-text", None) if found.reworded else None
        allowed = self.tolerance
        # A token from outside the top five was no near tie, so it gets a lower tolerance.
        if found.outside_top and not self.fixed_tolerance:
            allowed = min(max(_TIMES_NOISE * (self.noise or 0), _LEAST_OUTSIDE_TOP), allowed)
        return ("changed-token", found.split) if found.margin > allowed else None


def choose_standard(
    asked: StandardName | None, exact: bool, scored: bool, why_not_exact: str
) -> Standard:
    """Returns the standard that the user asked for, or the strictest that the server allows."""
    if asked == "margins" and not scored:
        return Standard("content", "margins were asked for, but there are no top logprobs")
    if asked:
        return Standard(asked, "it was asked for")
    if exact:
        return Standard("exact", "the server declares that its answers do not depend on the batch")
    if scored:
        return Standard("margins", f"{why_not_exact}, and there are logprobs")
    return Standard("content", f"{why_not_exact}, and there are no top logprobs")


def measure_noise(batches: Iterable[list[AnswerDiff]]) -> float | None:
    """Returns the median `lead_change` of the answers, at the batch size where it is largest.

    Only tokens on which both answers agree count, and a median ignores a few corrupt answers.
    """
    groups = [
        [each.lead_change for each in batch if each.lead_change is not None] for batch in batches
    ]
    pooled = [lead_change for group in groups for lead_change in group]
    large = [group for group in groups if len(group) >= _FEWEST_REPLIES]
    return max(map(statistics.median, [pooled, *large])) if pooled else None


def arithmetic(settings: dict[str, Any], version: str | None) -> dict[str, str]:
    """Returns the settings that must be equal before two exact servers must give equal bits."""
    described = {name: str(settings.get(name)) for name in _ARITHMETIC}
    if settings.get("load_format") == "dummy":
        described["random_seed"] = str(settings.get("random_seed"))
    # A default value is left out from here on, since saved references may lack these keys.
    if settings.get("dense_format") not in (None, "stored"):
        described["dense_format"] = str(settings["dense_format"])
    if settings.get("prompt_activations") == "fp8":
        described["prompt_activations"] = "fp8"
    described |= {name: str(settings[name]) for name in _REQUEST_DEFAULTS if settings.get(name)}
    groups = settings.get("dp_size") if settings.get("enable_dp_attention") else 1
    # DP attention changes how the heads are sharded.
    if (groups := settings.get("attn_dp_size") or groups) != 1:
        described["attn_dp_size"] = str(groups)
    return {"version": str(version), **described}
