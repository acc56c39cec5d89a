"""Starts and stops SGLang's profiler around a run."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from redline.lab.client.progress import Progress, Report
from redline.lab.client.target import Target

_WRITE_SECONDS = 600  # /stop_profile answers when the trace is on disk


class Profile(NamedTuple):
    options: dict[str, Any]  # the body of /start_profile
    urls: tuple[str, ...] = ()  # workers behind a router, to profile instead of the target


@contextlib.contextmanager
def profiled(target: Target, profile: Profile | None, report: Report) -> Iterator[None]:
    from redline.lab.client.control import Control  # imported late, to keep --help quick

    if profile is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        for url in profile.urls or [target.url]:
            control = stack.enter_context(Control(replace(target, url=url)))
            response = control.attempt("POST", "/start_profile", profile.options)
            if response.status != 200:
                cause = f"{control.base_url}/start_profile gives {response.status or 'no answer'}"
                note = f"--profile has no effect: {cause}. {control.reason(response)}"
                report(Progress("running", note=note.rstrip()))
            elif "num_steps" not in profile.options:  # with num_steps it stops by itself
                stack.callback(control.attempt, "POST", "/stop_profile", seconds=_WRITE_SECONDS)
        yield
