import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redline.engine.frontend import json_text
from redline.engine.frontend.json_text import MAX_DEPTH, parse_json
from redline.spec.errors import RequestError

TEXTS = st.text('\\"[]{},é嬢', max_size=5)  # in UTF-16, the last is a quote and a bracket
DOCUMENTS = st.recursive(
    st.integers(0, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


def depth_and_items(value):
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str))
    members = [*value, *value.values()] if isinstance(value, dict) else value
    depths, counts = zip((0, 0), *map(depth_and_items, members), strict=True)
    return 1 + max(depths), 1 + sum(counts)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(DOCUMENTS), st.integers(1, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_the_limits_are_exact_whatever_the_strings_hold(document, size, encoding):
    data = json.dumps(document, ensure_ascii=False).encode(encoding)
    limits = dict(zip(("MAX_DEPTH", "MAX_ITEMS"), depth_and_items(document), strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_SLICE", size)
        for name, limit in limits.items():
            patch.setattr(json_text, name, limit)
        assert parse_json(data) == document
        for name, problem in ("MAX_ITEMS", "may hold"), ("MAX_DEPTH", "is nested"):
            patch.setattr(json_text, name, limits[name] - 1)
            with pytest.raises(RequestError, match=problem):
                parse_json(data)
            patch.setattr(json_text, name, limits[name])


def test_a_lone_surrogate_becomes_the_replacement_character_as_in_utf_16():
    pieces = ["\ud83d", "\ude00", "\\", "\\ud83d", "a"]
    for text in map("".join, itertools.product(pieces, repeat=4)):
        repaired = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_json(json.dumps({text: text}).encode()) == {repaired: repaired}
    assert parse_json(rb'"\uD83D\uDE00\uD83D"') == "😀\ufffd"


def test_the_real_limits_hold():
    assert parse_json(b"[" * MAX_DEPTH + b"]" * MAX_DEPTH)
    for data, problem in (
        (b"[" * (MAX_DEPTH + 1) + b"]" * (MAX_DEPTH + 1), "is nested more than 256 deep"),
        (b"[" + b"[]," * 2**20 + b"0]", "may hold 1048576 objects, lists and strings"),
        (b"[" + b"0," * 2**23 + b"0]", "may hold 8388608 values"),
    ):
        with pytest.raises(RequestError, match=f"^arguments: {problem}$"):
            parse_json(data, "arguments")
