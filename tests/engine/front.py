from collections import deque

import numpy as np

from redline.engine.ipc.framing import Decoder, encode
from redline.spec.messages import FromCore, Submit
from redline.spec.sampling import Sampling
from tests.scheduler.simulation import Transcript


class Front(Transcript):
    """The front end's side of the socket, blocking."""

    def __init__(self, handle):
        super().__init__()
        self.handle, self.load = handle, None
        self._decoder, self._messages = Decoder(FromCore), deque()
        handle.socket.settimeout(120)

    def send(self, *messages):
        self.handle.socket.sendall(b"".join(map(encode, messages)))

    def receive(self):
        """The next message, or None once the core has closed the socket."""
        while not self._messages:
            if not (data := self.handle.socket.recv(1 << 16)):
                return None
            self._messages += self._decoder.feed(data)
        return self._messages.popleft()

    def follow(self, until):
        while not until():
            progress = self.receive()
            self.apply(progress)
            self.load = progress.load

    def finish(self, count):
        self.follow(lambda: len(self.preemptions) == count)


def submit(request, prompt, **sampling):
    return Submit(request, np.array(prompt, np.int32).tobytes(), Sampling(**sampling))
