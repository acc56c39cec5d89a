"""Reads what a request asks of its reply's form."""

from llguidance import LLMatcher, grammar_from

from redline.engine.fields import Fields


def read_constraint(given: Fields) -> tuple[str, str] | None:
    """The field, and its grammar."""
    if schema := given.string("json_schema"):
        return given.path("json_schema"), LLMatcher.grammar_from_json_schema(
            schema, {"whitespace_pattern": r"[ \n\t]{1,20}"}
        )
    for name, form in ("regex", "regex"), ("ebnf", "gbnf"):
        if text := given.string(name):
            return given.path(name), grammar_from(form, text)  # type: ignore[arg-type]
    return None
