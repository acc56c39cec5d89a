"""Renders a report as one HTML file, which has no script and fetches nothing."""

from functools import cache
from importlib.resources import files

import jinja2

from redline import __version__
from redline.lab.compare import wording
from redline.lab.io.redaction import printable
from redline.lab.report import charts
from redline.lab.report.contents import Report
from redline.lab.report.coverage import coverage_chart
from redline.lab.verify.wording import sections


def render_page(report: Report) -> str:
    tools = {"wording": wording, "charts": charts, "coverage": coverage_chart, "sections": sections}
    return _template().render(report=report, version=__version__, **tools).lstrip()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template)
