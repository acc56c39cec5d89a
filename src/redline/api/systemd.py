"""Tells systemd how the service is doing, as sd_notify(3) describes. Elsewhere it does nothing."""

import asyncio
import logging
import os
import socket

logger = logging.getLogger(__name__)


def notify(*assignments: str) -> None:
    path = os.environ.get("NOTIFY_SOCKET")
    if not path:
        return
    address = "\0" + path[1:] if path.startswith("@") else path
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, address)
    except OSError as error:
        logger.warning("systemd's NOTIFY_SOCKET cannot be written to: %s", error)


async def feed_watchdog() -> None:
    """Sends `WatchdogSec=` its heartbeat from the event loop, so it stops if the loop hangs."""
    period, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if not (period.isdecimal() and int(period)) or os.environ.get("WATCHDOG_PID", pid) != pid:
        return
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(int(period) / 1e6 / 3)
