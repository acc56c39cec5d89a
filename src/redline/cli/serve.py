"""`redline serve`."""

from redline.api.server import serve
from redline.cli.flags import parse_settings


def main(argv: list[str]) -> int:
    serve(parse_settings(argv, "redline serve"))
    return 0
