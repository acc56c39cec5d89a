"""Where start-up's time goes."""

import time
from collections.abc import Mapping


class Phases:
    """Seconds by name, in order. Each phase begins where the one before ended."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._begun_at = time.monotonic()

    def end(self, name: str, parts: Mapping[str, float] | None = None) -> None:
        """The `parts` were timed elsewhere, and `name` gets what they leave."""
        now, parts = time.monotonic(), parts or {}
        self.seconds[name] = max(now - self._begun_at - sum(parts.values()), 0.0)
        self.seconds |= parts
        self._begun_at = now
