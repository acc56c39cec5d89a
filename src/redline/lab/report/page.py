"""Renders a report as one HTML file, which has no script and fetches nothing."""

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
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    tools = {"wording": wording, "charts": charts, "coverage": coverage_chart, "sections": sections}
    page = environment.from_string(template, tools).render(report=report, version=__version__)
    return page.lstrip()
