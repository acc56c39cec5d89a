import itertools

import pytest

from redline.spec.errors import RequestError
from redline.text import template_sandbox
from redline.text.chat_template import ChatTemplate

HELLO = [{"role": "user", "content": "Hello"}]


def nested(depth):
    return [nested(depth - 1)] if depth else [0] * 1000


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(n) %}{{ text }}{% endfor %}",
        "{% macro m() %}{% for _ in range(n) %}{{ text }}{% endfor %}{% endmacro %}{{ m()[0] }}",
        "{{ (text * n ** 3)[0] }}",
        "{% set ns = namespace(s=text) %}{% for _ in range(n) %}{% set ns.s = ns.s ~ ns.s %}"
        "{% endfor %}",
        "{{ (tree | tojson(indent=4))[0] }}",
    ],
)
def test_a_request_cannot_make_a_template_build_a_vast_text(monkeypatch, source):
    monkeypatch.setattr(template_sandbox, "MAX_CHARACTERS", 100_000)
    template = ChatTemplate(source, {})
    template.render(HELLO, variables={"n": 2, "text": "x" * 100, "tree": nested(1)})
    with pytest.raises(RequestError, match=r"messages: .* more than 100000 characters"):
        template.render(HELLO, variables={"n": 10_000, "text": "x" * 100, "tree": nested(100)})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}"
        "{{ m([messages | length, 60] | min) }}",
    ],
)
def test_a_template_that_writes_nothing_still_runs_out_of_time(monkeypatch, source):
    template = ChatTemplate(source, {})
    monkeypatch.setattr(template_sandbox.time, "thread_time", itertools.count().__next__)
    with pytest.raises(RequestError, match=r"messages: .* did not finish within 9.0 s"):
        template.render(HELLO * 16384)
