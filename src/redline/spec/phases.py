"""Times the phases of start-up, for the log and for `startup_seconds` in /server_info."""

import time
from collections.abc import Mapping


class Phases:
    """Records each phase's seconds, in order. A phase begins when the one before it ends."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._begun_at = time.monotonic()

    def end(self, name: str, parts: Mapping[str, float] | None = None) -> None:
        """Ends the phase `name`.

        `parts` are phases within it that another process timed. They are recorded too, and their
        time is subtracted from `name`'s.
        """
        now, parts = time.monotonic(), parts or {}
        self.seconds[name] = max(now - self._begun_at - sum(parts.values()), 0.0)
        self.seconds |= parts
        self._begun_at = now
