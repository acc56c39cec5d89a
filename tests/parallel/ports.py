import itertools
import os
import socket

# Below those that the system hands out, so that nothing else takes one before it is used.
_ports = itertools.count(10000 + os.getpid() % 200 * 100)


def free_port():
    for port in _ports:
        with socket.socket() as trial:
            try:
                trial.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
