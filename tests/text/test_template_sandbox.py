import itertools

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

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


@pytest.mark.parametrize(
    "source",
    [
        "{{ m.role }} {{ m.absent is defined }} {{ m.items() | list }} {{ m['items'] }} {{ m._x }}",
        "{{ m.role.upper() }} {{ m.get('role') }} {{ '{0.role}'.format(m) }}",
        "{% set ns = namespace({'a': 1}, self=2, _b=3) %}{% set ns.a = ns.a + 1 %}"
        "{{ ns }} {{ ns.a }} {{ ns['a'] }} {{ ns.c is defined }} {{ ns._b is defined }}",
        "{% set ns = namespace() %}{% set ns.__dict__ = m %}{% set ns.role = 1 %}{{ m.role }}",
        "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ kwargs }}{{ caller() if caller }}{% endmacro %}"
        "{% for i in range(2) %}{{ f(loop.index, c=loop.last) }}{{ loop.previtem }}"
        "{% call f(i) %}x{% endcall %}{% endfor %}",
        "{{ [m] | sort(attribute='role') }} {{ [2, 1] | sort }} {{ [1] | unique | list }}"
        "{{ ['a', 'A'] | unique | list }} {{ m.role.absent is defined }} {{ range(1, 3) | list }}",
        "{{ m.pop('role') }}",
        "{{ m.__class__.__name__ }}",
        "{{ m.role.__class__.__name__ }}",
        "{{ namespace().__class__.__name__ }}",
        "{{ namespace().__dict__.keys() }}",
        "{{ '{0.__class__.__name__}'.format(m) }}",
        "{% for _ in [1] %}{{ loop._iterator.x }}{% endfor %}",
        "{{ m.absent.x }}",
    ],
)
def test_the_short_paths_agree_with_jinjas_own_sandbox(source):
    def outcome(render):
        try:
            return render({"messages": [], "m": {"role": "user", "items": 1, "_x": 2}})
        except jinja2.TemplateError:
            return None

    plain = ImmutableSandboxedEnvironment().from_string(source)
    assert outcome(template_sandbox.JinjaTemplate(source)) == outcome(plain.render)
