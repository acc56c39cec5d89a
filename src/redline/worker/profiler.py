"""Records steps with torch's profiler, as a trace that Perfetto opens."""

import logging
from pathlib import Path
from typing import Any

from redline.spec.messages import StartProfile, StopProfile

_log = logging.getLogger(__name__)


class Profiler:
    """Use it from the thread that runs the steps. `start` and `stop` return any refusal."""

    def __init__(self, on_gpu: bool) -> None:
        self.order: StartProfile | None = None
        self._on_gpu = on_gpu
        self._steps = 0
        self._recording: Any = None

    def obey(self, order: StartProfile | StopProfile) -> str:
        return self.start(order) if isinstance(order, StartProfile) else self.stop()

    def start(self, order: StartProfile) -> str:
        if self.order:
            return "a profile is being recorded already; call /stop_profile first"
        try:
            Path(order.path).parent.mkdir(parents=True, exist_ok=True)
            Path(order.path).touch()
        except (OSError, ValueError) as error:
            return f"the trace cannot be written: {error}"
        self.order, self._steps = order, -order.skipped_steps
        return "" if order.skipped_steps else self._record(order)

    def stepped(self) -> None:
        assert self.order is not None
        self._steps += 1
        refusal = ""
        if self._steps == 0:
            refusal = self._record(self.order)
        elif self._steps == self.order.steps:
            refusal = self.stop()
        if refusal:
            _log.warning("No profile: %s", refusal)

    def stop(self) -> str:
        order, recording = self.order, self._recording
        self.order = self._recording = None
        if order is None:
            return "no profile is being recorded; call /start_profile first"
        try:
            if recording is None:
                Path(order.path).unlink(missing_ok=True)
                return "the profile was stopped before its first step"
            recording.stop()
            recording.export_chrome_trace(order.path)
        except (OSError, RuntimeError) as error:
            return f"the trace cannot be written: {error}"
        _log.info("The profile is in %r.", order.path)
        return ""

    def _record(self, order: StartProfile) -> str:
        from torch.profiler import ProfilerActivity, profile  # the front end imports this module

        activities = [ProfilerActivity.CUDA] if order.gpu and self._on_gpu else []
        if order.cpu or not activities:
            activities.append(ProfilerActivity.CPU)
        recording = profile(
            activities=activities, with_stack=order.with_stack, record_shapes=order.record_shapes
        )
        try:
            recording.start()
        except RuntimeError as error:
            self.stop()
            return f"torch's profiler cannot start: {error}"
        self._recording = recording
        return ""
