import itertools
import json
import random
import re

import pytest

from redline.text.schemas.patterns import none_of, rewrite
from tests.text.schemas.languages import language

TEXTS = ["".join(each) for n in range(4) for each in itertools.product("ab1-", repeat=n)]
ATOMS = ["a", "b", ".", r"\d", r"\W", "[a-b]", r"[\d-a]", "[^a]", r"\-", r"\x61", r"\u0062"]
ASSERTIONS = ["^", "$", "^", "$", r"\b", "(?=a)", "(?!-)", "(?<!b)"]


def matching(pattern):
    schema = {"type": "string", "pattern": pattern}
    accepts = language(json.dumps({"grammars": [{"json_schema": schema}]}))
    return lambda text: accepts(json.dumps(text, ensure_ascii=False))


def random_pattern(rng, depth=2):
    def item():
        if rng.random() < 0.25:
            return rng.choice(ASSERTIONS)
        is_group = depth and rng.random() < 0.3
        atom = f"({random_pattern(rng, depth - 1)})" if is_group else rng.choice(ATOMS)
        return atom + rng.choice(["", "", "", "*", "?", "+?", "{1,2}"])

    series = ("".join(item() for _ in range(rng.randrange(4))) for _ in range(rng.randint(1, 2)))
    return "|".join(series)


def test_a_rewritten_pattern_matches_what_the_original_finds():
    rng, exact_ones = random.Random(0), 0
    for _ in range(150):
        source = random_pattern(rng)
        python = re.compile(source.replace(r"[\d-a]", r"[\d\-a]"), re.ASCII)
        pattern, exact = rewrite(source)
        found, wanted = {*filter(matching(pattern), TEXTS)}, {*filter(python.search, TEXTS)}
        assert found == wanted if exact else found >= wanted, (source, pattern)
        exact_ones += exact
    assert exact_ones > 50


@pytest.mark.parametrize(
    ("source", "exact", "good", "bad"),
    [
        ("^(?!-)[a-z-]+$", False, "a-b", "A"),
        (r"^(['x])a\1$", False, "xax", "a"),
        ("^a|b$", True, "ax", "xa"),
        ("^(^a$|^b$)$", True, "b", "ab"),
        (r"^.+\<.+\>$", True, "a<b>", "ab"),
        (r"^{\w+}$", True, "{a}", "a"),
        (r"^[[a]\/[^]$", True, "[/\n", "b/\n"),
        ("^[]a]+$", True, "]a", "b"),
        ("^[a&&b~~]$", True, "&", "c"),
        ("(?i)^ab$", True, "aB", "abc"),
        (r"^(?<year>\d{4})\Z", True, "2024", "٢٠٢٤"),
        (r"^\p{Lu}[[:digit:]]$", True, "É1", "é1"),
    ],
)
def test_each_dialects_spellings_are_read(source, exact, good, bad):
    rewritten = rewrite(source)
    matches = matching(rewritten.pattern)
    assert rewritten.exact == exact and matches(good) and not matches(bad)


@pytest.mark.parametrize("source", ["(a", "a)", "[a", "*a", "[z-a]", r"\Qa", r"\ud83d", "(" * 9999])
def test_a_pattern_that_cannot_be_read_matches_everything(source):
    pattern, exact = rewrite(source)
    assert not exact and all(map(matching(pattern), TEXTS))


@pytest.mark.parametrize("texts", [["a"], ["", "ab", "a-1", "b"], ["aa", "aab"]])
def test_none_of_matches_every_other_string(texts):
    matches = matching(rewrite(none_of(texts)).pattern)
    assert {*TEXTS} - {*filter(matches, TEXTS)} == {*texts}
