"""`redline serve`."""

import os

from redline.api.server import serve
from redline.cli.flags import parse_settings
from redline.engine.launch import prepare
from redline.engine.ranks.nodes import serve_node
from redline.engine.step_log import configure_logging
from redline.spec.foreign import read_variables


def main(argv: list[str]) -> int:
    requested = read_variables(os.environ) | parse_settings(argv, "redline serve")
    if requested.get("node_rank"):
        launch = prepare(requested)
        configure_logging(launch.settings.log_level)
        serve_node(launch)
    else:
        serve(requested)
    return 0
