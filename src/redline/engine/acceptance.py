"""The acceptance of speculative drafts, as SGLang defines its length and rate."""

from dataclasses import dataclass


@dataclass(slots=True)
class Acceptance:
    steps: int = 0  # a step counts once for each request in it
    drafted: int = 0
    accepted: int = 0

    def add(self, drafted: int, accepted: int, steps: int = 1) -> None:
        self.steps += steps
        self.drafted += drafted
        self.accepted += accepted

    @property
    def length(self) -> float:
        """Tokens a step, counting the one that needs no draft."""
        return (self.steps + self.accepted) / max(self.steps, 1)

    @property
    def rate(self) -> float:
        return self.accepted / max(self.drafted, 1)
