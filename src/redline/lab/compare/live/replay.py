"""Rebuilds the workloads of a file's runs, so that a live server can be given the same work."""

from dataclasses import fields, replace
from typing import Any

import msgspec

from redline.lab.bench.sweep import SweepRequest
from redline.lab.client.workload import Workload
from redline.lab.compare.runs.cases import Case, split_cases
from redline.lab.compare.runs.series import Series
from redline.lab.errors import FileError
from redline.spec.errors import SettingError

_FIELDS = {field.name for field in fields(Workload)}
_MAX_CASES = 256


def replay(recorded: Series, request: SweepRequest) -> list[Workload]:
    """Returns one workload for each recorded case. Flags that the user gave override the record."""
    cases = split_cases(recorded.runs)
    if len(cases) > _MAX_CASES:
        raise FileError(f"{recorded.label} holds more than {_MAX_CASES} loads to run again")
    try:
        if not (request.concurrencies or request.rates or len(request.prompt_counts) > 1):
            count = {"num_prompts": request.prompt_counts[0]} if request.prompt_counts else {}
            return [_workload(case, request.given | count) for case in cases]
        workloads = []
        for asked in request.workloads():
            load = {name: getattr(asked, name) for name in ("max_concurrency", "request_rate")}
            known = [case for case in cases if case.load == tuple(load.values())]
            if asked.num_prompts or not known:
                load["num_prompts"] = asked.num_prompts
            workloads += [_workload(case, request.given | load) for case in known or cases[:1]]
        return workloads
    except (msgspec.ValidationError, SettingError) as error:
        raise SettingError(f"cannot repeat the runs of {recorded.label}: {error}") from None


def _workload(case: Case, given: dict[str, Any]) -> Workload:
    run = case.runs[-1]
    known: dict[str, Any] = {
        "max_concurrency": case.load.concurrency,
        "request_rate": case.load.request_rate,
        "num_prompts": (run.completed or 0) + (run.failed or 0) or None,
    }
    if run.seed is not None:
        known["seed"] = run.seed
    if case.lengths and "random_input_len" not in case.traffic:  # a printout gives only these
        known["random_input_len"], known["random_output_len"] = map(round, case.lengths)
    recorded = {name: value for name, value in case.traffic.items() if name in _FIELDS}
    # The user's values are already validated, and are applied last. Only the dataset is needed
    # earlier: a record may lack its path, and would then be refused.
    path = {name: given[name] for name in ("dataset_name", "dataset_path") if name in given}
    return replace(msgspec.convert(known | recorded | path, Workload), **given)
