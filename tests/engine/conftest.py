import pytest

from redline.scheduler.depth import Depths, DraftDepth


@pytest.fixture
def full_depth(monkeypatch):
    """The real depth follows the clock. An MTP head fills three slots, and a copy may fill all."""
    monkeypatch.setattr(DraftDepth, "choose", lambda self, _: Depths(self._most, self._most, 3))
