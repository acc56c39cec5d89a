"""`redline serve`."""

import os

from redline.api.server import serve
from redline.cli.flags import parse_settings
from redline.spec.foreign import read_variables


def main(argv: list[str]) -> int:
    serve(read_variables(os.environ) | parse_settings(argv, "redline serve"))
    return 0
