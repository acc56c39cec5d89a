import pytest

from redline.scheduler.depth import Depths, DraftDepth


@pytest.fixture(autouse=True)
def steady_depth(monkeypatch):
    """Gives drafts a fixed cost, so that a test's steps do not depend on the machine's load."""
    observe = DraftDepth.observe

    def with_fixed_cost(self, repeating, slots, accepted, seconds):
        observe(self, repeating, slots, accepted, seconds and 1 + 0.3 * slots.mean())

    monkeypatch.setattr(DraftDepth, "observe", with_fixed_cost)


@pytest.fixture
def full_depth(monkeypatch):
    """Every step drafts. An MTP head fills three slots, and a copy may fill all."""
    monkeypatch.setattr(DraftDepth, "choose", lambda self, _: Depths(self._most, self._most, 3))
