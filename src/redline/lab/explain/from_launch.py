"""Forecasts the settings that a launch command would run with."""

from collections.abc import Callable
from itertools import filterfalse
from typing import Any, NamedTuple

from redline.lab.client.model_files import local_folder
from redline.lab.explain.explanation import Explanation, Finding, Setting
from redline.lab.explain.launch import Launch, is_unresolved, typed
from redline.lab.explain.mistakes import find_mistakes
from redline.lab.explain.sglang_flags import DEFAULTS, WORKED_OUT, full_name
from redline.lab.explain.sglang_rules import Context, apply_rules
from redline.lab.io.redaction import redact
from redline.lab.plan.fitting import fit_layout
from redline.lab.plan.machine import Machine
from redline.lab.plan.model import read_model
from redline.lab.plan.planner import obstacles
from redline.spec.errors import CheckpointError, RedlineError
from redline.spec.hardware import Gpu
from redline.spec.model_config import read_json
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.declaration import flag
from redline.spec.settings.foreign import VARIABLE_PREFIXES
from redline.spec.settings.kinds import Switch
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.resolve import settle_constants
from redline.spec.settings.spellings import NAMES, kind_of, own_flag
from redline.spec.settings.table import TABLE
from redline.spec.settings.validation import BadSettingsError


class Assumptions(NamedTuple):
    """What to assume where a source is silent, and two callbacks into `cli`.

    `parse` reads the flags and variables of `redline serve`, and `machine` returns the machine on
    which those would run. They are passed in because the lab may not import `cli` or `engine`.
    """

    gpu: Gpu | None  # the card of --gpu, if the user named one
    sglang_version: str | None
    parse: Callable[[list[str], dict[str, str]], tuple[dict[str, Any], ParallelConfig | None]]
    machine: Callable[[dict[str, Any]], Machine]


def explain_launch(label: str, kind: str, launch: Launch, assumed: Assumptions) -> Explanation:
    explanation = Explanation(label, kind, launch.engine, launch.version, only_given=True)
    explanation.environment, names = launch.environment, {one.name for one in launch.flags}
    launch, unseen = _without_open_flags(launch)
    unknown = [one.name for one in launch.flags if any(map(is_unresolved, one.words))]
    if listed := ", ".join([*(flag(name) if name else "the model" for name in unknown), *unseen]):
        explanation.unread.append(f"Nothing is run or looked up, so these are not known: {listed}.")
    if "config" in names:
        explanation.unread.append("The file of --config is not read, so its settings are missing.")
    elif not (launch.flags[0].words or "model_path" in map(full_name, names)):
        explanation.unread.append("It names no model, so its flags may be given elsewhere.")
    if launch.engine == "redline":
        _forecast_ours(explanation, launch, unknown, assumed)
    elif launch.engine == "vllm":
        _take_flags(explanation, launch, lambda name: name or "model")
        explanation.notes.append("vLLM's overrides are not known; these are the flags as given.")
        explanation.notes.append(_on_redline(launch, unknown, assumed))
        explanation.findings += find_mistakes(explanation, _config(explanation, "model"))
    else:
        _forecast_sglang(explanation, launch, assumed)
    return explanation


def _without_open_flags(launch: Launch) -> tuple[Launch, list[str]]:
    """Splits off words like $EXTRA_ARGS, which follow a whole flag and so stand for more flags."""
    flags, unseen = [], list[str]()
    for one in launch.flags:
        takes = int(one.attached or not isinstance(kind_of(NAMES.get(one.name, "")), Switch))
        rest = one.words[takes:]
        unseen += filter(is_unresolved, rest)
        flags.append(one._replace(words=[*one.words[:takes], *filterfalse(is_unresolved, rest)]))
    return launch._replace(flags=flags), unseen


def _take_flags(explanation: Explanation, launch: Launch, name_of: Callable[[str], str]) -> None:
    for written, words, *_ in launch.flags:
        if written or words:
            values = list(map(typed, words))
            name, value = name_of(written), values if values[1:] else values[0] if values else True
            before = explanation.settings.get(name)
            twice = before and before.source == "user" and before.value != value
            explanation.settings[name] = Setting(
                value, value, "user", "the last of two" if twice else ""
            )


def _forecast_sglang(explanation: Explanation, launch: Launch, assumed: Assumptions) -> None:
    explanation.version = assumed.sglang_version or launch.version
    for name, default in DEFAULTS.items():
        reason = "SGLang works it out at start-up" * (name in WORKED_OUT)
        explanation.settings[name] = Setting(default, None, "default", reason)
    _take_flags(explanation, launch, lambda name: full_name(name or "model"))
    given = [name for name, one in explanation.settings.items() if one.source == "user"]
    if others := [flag(name) for name in given if name not in DEFAULTS]:
        explanation.notes.append(
            f"There is no rule for these, so they stand as given: {' '.join(others)}"
        )
    gpu = assumed.gpu
    if gpu is None and (card := assumed.machine({}).card):
        gpu = card.gpu
        explanation.notes.append(f"This machine's {gpu.name} is assumed; --gpu names another card.")
    context = Context(gpu, at_least_1="attn_dp_size" in given)
    if config := _config(explanation, "model_path"):
        context.facts["architecture"] = str(config.get("model_type"))
    explanation.findings += find_mistakes(explanation, config)
    apply_rules(explanation, context)


def _config(explanation: Explanation, setting: str) -> dict[str, Any]:
    """Returns the model's config.json, which is empty if it is not on this machine."""
    try:
        if folder := local_folder("config.json", explanation.value(setting)):
            return read_json(folder / "config.json")
    except CheckpointError as error:
        explanation.notes.append(f"{error}.")
    return {}


def _forecast_ours(
    explanation: Explanation, launch: Launch, unknown: list[str], assumed: Assumptions
) -> None:
    """Runs a Redline command through the real parser and resolver."""
    open_names = {full_name(name or "model") for name in unknown}
    explanation.settings = {
        n: Setting(entry.default, None, "default") for n, entry in TABLE.items()
    }
    _take_flags(explanation, launch, lambda name: full_name(name or "model"))
    as_written = {name: explanation.settings[name] for name in open_names}
    try:
        requested, layout = _parsed(launch, unknown, assumed)
        for name in set(explanation.settings) - set(TABLE):
            # This is an alias, and the parser has put its value under the main name.
            del explanation.settings[name]
        asked = _as_asked(requested | (layout.settings if layout else {}))
        explanation.take_explained(redact(asked), inferred=True)
        if "model_path" not in open_names:
            _resolve(explanation, requested, layout or ParallelConfig(), assumed)
    except RedlineError as error:
        for problem in error.problems if isinstance(error, BadSettingsError) else [error]:
            message = f"Redline would refuse to start: {str(problem).rstrip('?')}."
            explanation.findings.append(Finding("refused", message, "Correct the command."))
    for name in [name for name in explanation.settings if name.startswith(VARIABLE_PREFIXES)]:
        if (variable := explanation.settings.pop(name)).source == "ignored":
            message = f"{name} has no effect: {variable.reason}."
            explanation.findings.append(Finding("no-effect", message, "Leave the variable out."))
    explanation.settings |= as_written


def _on_redline(launch: Launch, unknown: list[str], assumed: Assumptions) -> str:
    """Says whether `redline serve` would take the flags of another engine's launch line."""
    try:
        asked = _as_asked(_parsed(launch, unknown, assumed)[0])
    except RedlineError as error:
        return f"`redline serve` would refuse these flags: {str(error).rstrip('?')}."
    ignored = [flag(n, one["requested"]) for n, one in asked.items() if one["source"] == "ignored"]
    others = f"; these would have no effect: {' '.join(ignored)}" * bool(ignored)
    return f"`redline serve` takes these flags too{others}."


def _parsed(
    launch: Launch, unknown: list[str], assumed: Assumptions
) -> tuple[dict[str, Any], ParallelConfig | None]:
    """Parses the flags and variables whose values are known, as `redline serve` does."""
    words: list[str] = []
    for name, values, text, attached in launch.flags:
        # With --help or --config, also abbreviated, the parser would print or open a file.
        is_own = own_flag(name.partition(".")[0]) is not None
        if name not in unknown and not is_own:
            start = [f"{text}={values[0]}"] if attached else [text] * bool(text)
            words += start + values[attached:]
    known = {name: text for name, text in launch.environment.items() if not is_unresolved(text)}
    return assumed.parse(words, known)


def _as_asked(requested: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Explains the settings as far as that is possible without the model's config."""
    pending = PendingSettings(requested)
    settle_constants(pending)
    explained = pending.freeze().explain()
    return {name: entry for name, entry in explained.items() if entry["source"] != "default"}


def _resolve(
    explanation: Explanation,
    requested: dict[str, Any],
    layout: ParallelConfig,
    assumed: Assumptions,
) -> None:
    name = requested.get("model_path", TABLE["model_path"].default)
    if not (folder := local_folder("config.json", name)):
        explanation.notes.append(
            "The model's config.json is not on this machine, so nothing is derived; "
            "`redline plan` can download it."
        )
        return
    machine, model = assumed.machine(requested), read_model(folder, requested)
    if machine.local:
        explanation.notes.append("This machine, as it is now, is assumed; --gpu names a card.")
    fit = fit_layout(model, requested, machine, layout)
    explanation.take_explained(redact(fit.settings(requested)), inferred=True)
    for problem in filter(None, (fit.refusal, *obstacles(model, fit))):
        message = f"Redline cannot run this as asked: {problem}."
        explanation.findings.append(
            Finding("refused", message, "`redline plan` shows the choices.")
        )
