"""What the scheduler asks of the workers to move pages between the cache's tiers."""

from enum import IntEnum

import msgspec

from redline.spec.step import Ints


class CopyKind(IntEnum):
    STORE = 0  # from the device to the host
    LOAD = 1  # from the host to the device
    WRITE = 2  # from the host to the disk
    READ = 3  # from the disk to the host
    DELETE = 4  # removes files


class PageCopy(msgspec.Struct, frozen=True, tag=True):
    """Runs beside the steps. Its lists are parallel, and those that its kind needs are filled.

    The scheduler holds its pages until every worker of the DP rank has answered. No step in flight
    writes those pages, or reads a page that the copy writes. So a worker need not order a copy
    against its steps. Only WRITE and DELETE must run in the order of their numbers.
    """

    number: int
    kind: CopyKind
    host_pages: Ints
    device_pages: Ints
    keys: list[bytes]  # the names of the pages on disk


# The copies that have ended, by number. Each has the indices of the pages that could not be copied.
CopyResults = dict[int, list[int]]


class TierContents(msgspec.Struct, frozen=True, tag=True):
    """What one worker, or all of a DP rank's workers, have below the device at start-up."""

    host_pages: int = 0
    disk_pages: int = 0
    stored: list[bytes] = []  # the keys of the pages on disk, oldest first
    incomplete: list[bytes] = []  # the keys of pages that only some of the workers have
