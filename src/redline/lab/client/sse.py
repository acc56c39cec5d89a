"""Splits a stream of server-sent events (SSE), however its bytes were cut into reads.

Only a line feed ends a line. An HTTP library's own splitter may also cut at U+2028 in a reply.
"""


def split_lines(pending: bytearray, data: bytes) -> list[bytes]:
    """Returns the lines that `data` completes. `pending` keeps the unfinished one between calls."""
    *lines, rest = data.split(b"\n")
    if pending and lines:
        lines[0] = bytes(pending) + lines[0]
        pending.clear()
    pending += rest
    return lines


def data_fields(pending: bytearray, data: bytes) -> list[bytes]:
    """Returns what follows `data:` in each line that `data` completes."""
    return [line[5:].strip() for line in split_lines(pending, data) if line.startswith(b"data:")]
