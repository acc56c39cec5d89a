"""`redline serve`. Most modules are imported only once the core's process is under way."""

import os
from collections.abc import Mapping
from contextlib import closing

from redline.cli.flags import parse_settings
from redline.engine.process.prestart import PrestartedCore
from redline.spec.phases import Phases
from redline.spec.settings.foreign import read_variables


def main(argv: list[str]) -> int:
    phases = Phases()
    requested = read_variables(os.environ) | parse_settings(argv, "redline serve")
    if requested.get("node_rank"):
        _serve_node(requested)
        return 0
    alone = all(requested.get(name, 1) == 1 for name in ("tp_size", "pp_size", "dp_size"))
    with closing(PrestartedCore(with_worker=alone)) as prestarted:
        from redline.api.server import serve

        serve(requested, prestarted, phases)
    return 0


def _serve_node(requested: Mapping[str, object]) -> None:
    from redline.engine.executor.nodes import serve_node
    from redline.engine.launch import prepare
    from redline.engine.logs import configure_logging

    launch = prepare(requested)
    configure_logging(launch.settings.log_level)
    serve_node(launch)
