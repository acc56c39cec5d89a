"""`redline serve`. It starts the core's process first, so that both processes import at once."""

import os
import signal
from collections.abc import Mapping
from contextlib import closing
from typing import NoReturn

from redline.cli.flags import parse_settings
from redline.engine.process.lifetime import STOP_SIGNALS
from redline.engine.process.prestart import PrestartedCore
from redline.spec.phases import Phases


def main(argv: list[str]) -> int:
    phases = Phases()
    requested = parse_settings(argv, "redline serve", os.environ)
    if requested.get("node_rank"):
        _serve_node(requested)
    alone = all(requested.get(name, 1) == 1 for name in ("tp_size", "pp_size", "dp_size"))
    with closing(PrestartedCore(with_worker=alone)) as prestarted:
        from redline.api.server import serve

        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        try:
            serve(requested, prestarted, phases)
        finally:  # the event loop has put the default handlers in the place of its own
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return 0


def _serve_node(requested: Mapping[str, object]) -> NoReturn:
    from redline.engine.executor.nodes import serve_node
    from redline.engine.launch import prepare
    from redline.engine.logs import configure_logging

    launch = prepare(requested)
    configure_logging(launch.settings.log_level)
    serve_node(launch)
