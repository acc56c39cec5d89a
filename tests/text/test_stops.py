from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from redline.text.stops import StopFinder

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=500)
texts = st.text("ab\n", max_size=24)
stop_lists = st.lists(st.text("ab\n", min_size=1, max_size=5), min_size=1, max_size=3)


def read_one_character_at_a_time(text, stops, keep):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            return text[: end if keep else end - len(stop)], stop
    return text, None


@seeded
@given(texts, stop_lists, st.booleans(), st.lists(st.integers(0, 24)))
def test_any_cutting_gives_the_same_text_and_stop(text, stops, keep, cuts):
    finder, shown = StopFinder(stops, keep_stop=keep), ""
    for start, end in pairwise([0, *sorted(cuts), 24]):
        shown += finder.add(text[start:end])
        if finder.matched:
            break
    shown += finder.finish()
    assert (shown, finder.matched) == read_one_character_at_a_time(text, stops, keep)


@seeded
@given(texts, stop_lists, st.integers(1, 24))
def test_only_what_may_still_become_a_stop_is_held(text, stops, size):
    finder = StopFinder(stops, keep_stop=False)
    pieces = (text[at : at + size] for at in range(0, len(text), size) if not finder.matched)
    shown = "".join(map(finder.add, pieces))
    if finder.matched is None:
        ends = [text[at:] for at in range(len(text) + 1)]
        longest = next(end for end in ends if any(stop.startswith(end) for stop in stops))
        assert shown + longest == text


def test_the_start_of_a_stop_is_not_released_early():
    for last, released in ((":", ""), ("!", "\nUser!")):
        finder = StopFinder(["\nUser:"], keep_stop=False)
        assert [finder.add(piece) for piece in ("A", "\nUser", last)] == ["A", "", released]


def test_a_long_held_text_is_not_searched_again_for_each_piece():
    class Counted(str):
        def startswith(self, text):
            tries.append(text)
            return super().startswith(text)

    tries = []
    finder = StopFinder(["a" * 1000 + "b", Counted("a" + "c" * 1000)], keep_stop=False)
    assert "".join(finder.add("a") for _ in range(1500)) == "a" * 500
    assert len(tries) <= 2 * 1500
