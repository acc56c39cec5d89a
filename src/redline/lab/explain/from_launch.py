"""Forecasts the settings that a launch command would run with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from redline.lab.client.model_files import local_folder
from redline.lab.explain.explanation import Explanation, Finding, Setting
from redline.lab.explain.launch import Launch, is_unresolved, typed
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
from redline.spec.settings.foreign import foreign, read_variables
from redline.spec.settings.table import TABLE
from redline.spec.settings.validation import validate


class Assumptions(NamedTuple):
    """What to assume where a source is silent, and two callbacks into `cli`.

    `parse` reads the flags of `redline serve`, and `machine` returns the machine on which those
    settings would run. They are passed in because the lab may not import `cli` or `engine`.
    """

    gpu: Gpu | None  # the card of --gpu, if the user named one
    sglang_version: str | None
    parse: Callable[[list[str]], tuple[dict[str, Any], ParallelConfig | None]]
    machine: Callable[[dict[str, Any]], Machine]


def explain_launch(label: str, kind: str, launch: Launch, assumed: Assumptions) -> Explanation:
    explanation = Explanation(label, kind, launch.engine, environment=launch.environment)
    unknown = [name for name, values in launch.flags if any(map(is_unresolved, values))]
    if unknown:
        names = ", ".join(flag(name) if name else "the model" for name in unknown)
        explanation.notes.append(f"Nothing is run or looked up, so these are not known: {names}.")
    if "config" in dict(launch.flags):
        explanation.notes.append(
            "The file of --config is not read, so its settings are missing here."
        )
    if launch.engine == "redline":
        _forecast_ours(explanation, launch, unknown, assumed)
    elif launch.engine == "vllm":
        _take_flags(explanation, launch, lambda name: name or "model")
        explanation.notes.append("vLLM's overrides are not known; these are the flags as given.")
    else:
        _forecast_sglang(explanation, launch, assumed)
    return explanation


def _take_flags(explanation: Explanation, launch: Launch, name_of: Callable[[str], str]) -> None:
    for written, words in launch.flags:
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
    if folder := _folder(explanation.value("model_path")):
        try:
            context.facts["architecture"] = str(read_json(folder / "config.json").get("model_type"))
        except CheckpointError as error:
            explanation.notes.append(f"{error}.")
    apply_rules(explanation, context)


def _forecast_ours(
    explanation: Explanation, launch: Launch, unknown: list[str], assumed: Assumptions
) -> None:
    """Runs a Redline command through the real parser and resolver."""
    # Leave out --help and --config, also abbreviated: the parser would print or open a file.
    unread = {*unknown, "he", "hel", "help", "conf", "confi", "config"}
    known = [(name, values) for name, values in launch.flags if name not in unread]
    words = [word for name, values in known for word in [flag(name)] * bool(name) + values]
    open_names = {full_name(name or "model") for name in unknown}
    explanation.settings = {
        n: Setting(entry.default, None, "default") for n, entry in TABLE.items()
    }
    _take_flags(explanation, launch, lambda name: full_name(name or "model"))
    as_written = {name: explanation.settings[name] for name in open_names}
    try:
        requested, layout = assumed.parse(words)
        requested = _take_variables(explanation) | requested
        for name in set(explanation.settings) - set(TABLE):
            # this is an abbreviation, which the parser has now expanded
            del explanation.settings[name]
        explanation.settings |= {n: _as_given(n, v) for n, v in redact(requested).items()}
        if "model_path" not in open_names:
            _resolve(explanation, requested, layout or ParallelConfig(), assumed)
    except RedlineError as error:
        message = f"Redline would refuse to start: {error}."
        explanation.findings.append(Finding("refused", message, "Correct the command."))
    explanation.settings |= as_written


def _as_given(name: str, value: object) -> Setting:
    if (entry := foreign(name)) and not entry.holds(value):
        return Setting(None, value, "ignored", entry.reason, inferred=True)
    return Setting(value, value, "user")


def _take_variables(explanation: Explanation) -> dict[str, Any]:
    """Returns the environment variables that are settings, and notes those that do nothing."""
    known = {
        name: text for name, text in explanation.environment.items() if not is_unresolved(text)
    }
    variables = validate(read_variables(known))
    for name, value in variables.items():
        if (given := _as_given(name, value)).source == "ignored":
            message = f"{name} has no effect: {given.reason}."
            explanation.findings.append(Finding("no-effect", message, "Leave the variable out."))
    return {name: value for name, value in variables.items() if name in TABLE}


def _resolve(
    explanation: Explanation,
    requested: dict[str, Any],
    layout: ParallelConfig,
    assumed: Assumptions,
) -> None:
    name = requested.get("model_path", TABLE["model_path"].default)
    if not (folder := _folder(name)):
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


def _folder(name: object) -> Path | None:
    if not isinstance(name, str) or "\0" in name:
        return None
    return local_folder("config.json", name, name.startswith("~/") and str(Path(name).expanduser()))
