"""Makes full garbage collections rare in a process that streams, since each stops every stream."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# With Python's defaults, the events of a few hundred streams set off a full collection every few
# seconds.
THRESHOLDS = 2000, 10, 50


@contextmanager
def rare_collections() -> Iterator[None]:
    """Raises the collector's thresholds for a while. The program's own later choice stays."""
    before = gc.get_threshold()
    raised = tuple(map(max, before, THRESHOLDS)) if before[0] else before  # 0 turns it off
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        if gc.get_threshold() == raised:
            gc.set_threshold(*before)
