import pytest

from redline.engine.ipc.spawn import describe_end


@pytest.mark.parametrize(
    ("status", "words"),
    [(3, "exited with status 3"), (-15, "was ended by SIGTERM"), (-40, "was ended by signal 40")],
)
def test_any_end_of_a_child_can_be_described(status, words):
    assert describe_end(status) == words
