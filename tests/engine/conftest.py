import pytest

from redline.scheduler.depth import DraftDepth


@pytest.fixture
def full_depth(monkeypatch):
    """The real depth follows the clock."""
    monkeypatch.setattr(DraftDepth, "choose", lambda self, batch: self._most)
