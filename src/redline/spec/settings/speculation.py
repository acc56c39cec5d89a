"""Settles speculative decoding, which is on by default unless it would lower a request's limits."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from redline.spec.cost.memory import loaded_weight_bytes, size_text, stored_page_bytes
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.parallel import layout_of
from redline.spec.settings.declaration import flag
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.sections.generation import DRAFT_MODELS
from redline.spec.settings.table import Settings
from redline.spec.shape import ModelShape
from redline.spec.step import MAX_DRAFTS, PAGE_TOKENS
from redline.spec.weight_formats import FORMATS

_NAME, _STEPS = "speculative_algorithm", "speculative_num_steps"
_TOKENS = "speculative_num_draft_tokens"
_DRAFTS = 8
_FP8_ROWS = FORMATS["fp8"].block_rows
_NO_HEAD = "the model has no MTP head"
_SIZES = "context_length", "max_running_requests", "max_total_tokens"

Settled = tuple[Settings, ModelShape]
SizeOf = Callable[[ModelShape], int]  # the stored bytes of what a shape loads


class Default(NamedTuple):
    """The algorithm to use unless the user has named one that the model can run."""

    algorithm: Literal["NEXTN", "NGRAM"] | None
    reason: str
    is_fallback: bool = False  # a faster algorithm was ruled out, and the log says so


def with_best_default(
    asked: PendingSettings, shape: ModelShape, settle: Callable[[Default], Settled]
) -> Settled:
    """Calls `settle` with the MTP head, then with n-grams, and then with neither, until one fits.

    So a launch line that works without speculation also works with the default.
    """
    if asked[_NAME] and not _why_ignored(asked, shape):
        return settle(Default(None, ""))
    why_not, is_fallback = _NO_HEAD, False
    if shape.draft and (asked["nnodes"] > 1 or asked["disaggregation_mode"] != "null"):
        why_not = "the MTP head may not fit on every side, so give NEXTN to all of them to use it"
    elif shape.draft and shape.draft.dspark:
        why_not = "DSpark's drafter has not been measured on a GPU, so ask for DSPARK to use it"
    elif shape.draft:
        found = _unless_costly(asked, settle, Default("NEXTN", ""), _SIZES)
        if not isinstance(found, str):
            return found
        why_not, is_fallback = f"with the MTP head, {found}", True
    # A prefill and a decode server may have different sizes, but must agree on speculation.
    kept = _SIZES if asked["disaggregation_mode"] == "null" else ()
    found = _unless_costly(asked, settle, Default("NGRAM", why_not, is_fallback), kept)
    return settle(Default(None, f"with drafts, {found}", True)) if isinstance(found, str) else found


def _unless_costly(
    asked: PendingSettings,
    settle: Callable[[Default], Settled],
    default: Default,
    kept: Sequence[str],
) -> Settled | str:
    """The result with this default, or why it fails or lowers one of the sizes in `kept`."""
    try:
        settled = settle(default)
    except (SettingError, CheckpointError) as error:
        return str(error).partition(";")[0]  # the rest is a remedy
    settings, _ = settled
    limited = [name for name in kept if settings.origins[name].source == "limited"]
    plain = settle(Default(None, ""))[0] if limited else settings
    for name in limited:
        less, more = getattr(settings, name), getattr(plain, name)
        was_met = name in asked.requested and plain.origins[name].source != "limited"
        # N-grams take so little memory that they are worth the last tokens of a limited context.
        if less < more and (was_met or (name, default.algorithm) == ("context_length", "NEXTN")):
            return f"{flag(name)} would fall from {more} to {less}"
    return settled


def _why_ignored(pending: PendingSettings, shape: ModelShape) -> str | None:
    if pending[_NAME] in DRAFT_MODELS:
        return "no second model can be loaded"
    return _NO_HEAD if pending[_NAME] == "NEXTN" and not shape.draft else None


def settle_speculation(
    pending: PendingSettings, shape: ModelShape, default: Default, size_of: SizeOf
) -> ModelShape:
    why_ignored = _why_ignored(pending, shape)
    is_default = why_ignored or not pending[_NAME]
    if pending["oea_baseline"]:
        default = Default(None, "with --oea-baseline, drafts would change a step's experts")
    algorithm = default.algorithm if is_default else pending[_NAME]
    reasons = [why_ignored, default.reason]
    if algorithm == "NEXTN":
        # Ranks can share a rounded head only in whole blocks of scales.
        divides = layout_of(pending).attention_ranks == 1 or not shape.vocab % _FP8_ROWS
        shape = replace(shape, rounds_draft_head=divides and pending["dtype"] != "float32")
        shape = shape.with_rounded_draft_cache() if pending["device"] == "cuda" else shape
        reasons.append(_head_cost(shape, pending["kv_cache_dtype"], size_of))
    if algorithm not in (None, "NONE") and pending["load_format"] == "dummy":
        reasons.append("random weights say nothing about its gain, so benchmark them with NONE")
    reason = "; ".join(dict.fromkeys(filter(None, reasons)))
    if why_ignored:
        pending.fix(_NAME, algorithm, reason)
    elif algorithm == "NONE":
        pending.restate(_NAME, None, "NONE turns it off")
    elif not is_default:
        pending.remark(_NAME, reason)
    else:
        pending.restate(_NAME, algorithm, reason, "limited" if default.is_fallback else "derived")

    if pending[_NAME] is None:
        pending.fix(_STEPS, 0, "speculation is off")
        pending.fix(_TOKENS, 0, "speculation is off")
        return shape
    if tokens := pending[_TOKENS]:
        pending.derive(_STEPS, min(tokens - 1, MAX_DRAFTS), f"follows {flag(_TOKENS)}")
    pending.derive(_STEPS, _DRAFTS, "the most; a step drafts only as many as pay")
    drafts = pending[_STEPS]
    pending.fix(_TOKENS, drafts + 1, f"a step verifies one token and up to {drafts} drafts")
    loaded = replace(shape, drafts=drafts, uses_draft_head=algorithm == "NEXTN")
    if pending["device"] == "cuda" and (obstacle := loaded.gpu_obstacle):
        raise SettingError(f"{algorithm} cannot run on a GPU: {obstacle}")
    return loaded


def _head_cost(shape: ModelShape, cache_dtype: str, size_of: SizeOf) -> str:
    both = shape, replace(shape, uses_draft_head=True)
    weights = [loaded_weight_bytes(each, size_of(each)) for each in both]
    pages = [stored_page_bytes(each, cache_dtype) for each in both]
    return (
        f"the checkpoint's MTP head takes {size_text(weights[1] - weights[0])}, and "
        f"{(pages[1] - pages[0]) // PAGE_TOKENS} bytes for each cached token"
    )
