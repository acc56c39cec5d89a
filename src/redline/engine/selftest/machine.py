"""Reads how the GPUs are wired from sysfs, and says what to change."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from redline.spec.cost.memory import GIB, size_text

_SHM_BYTES_PER_GPU = GIB // 8  # NCCL takes about 10 MB for each connection without peer access


class Slot(NamedTuple):
    """Where one GPU sits. A virtual machine may hide any of the last five."""

    gpu: int
    address: str
    peers: list[int]  # the GPUs whose memory the driver says it can reach
    lanes: int | None
    most_lanes: int | None
    numa_node: int | None
    root_port: str | None  # GPUs that share one are behind one switch
    iommu: str | None  # "identity" if addresses pass through, and "DMA…" if they are translated


def read_slot(gpu: int, address: str, peers: list[int], root: Path = Path("/")) -> Slot:
    folder = root / "sys/bus/pci/devices" / address.lower()

    def text(name: str) -> str | None:
        with suppress(OSError):
            return (folder / name).read_text().strip()
        return None

    def number(name: str) -> int | None:
        return int(found) if (found := text(name) or "").isdecimal() else None

    bridges = [part for part in Path(os.path.realpath(folder)).parts[:-1] if part.count(":") == 2]
    lanes, most, node = map(number, ("current_link_width", "max_link_width", "numa_node"))
    port = next(iter(bridges), None)
    return Slot(gpu, address, peers, lanes, most, node, port, text("iommu_group/type"))


def free_shm(root: Path = Path("/")) -> int:
    with suppress(OSError):
        return shutil.disk_usage(root / "dev/shm").free
    return 0


def advise(slots: Sequence[Slot], shm_bytes: int) -> Iterator[str]:
    if shm_bytes < _SHM_BYTES_PER_GPU * len(slots):
        yield (
            f"/dev/shm has only {size_text(shm_bytes)} free, and NCCL may need more. Give Docker "
            "--shm-size 1g or --ipc host."
        )
    for slot in slots:
        if slot.lanes and slot.most_lanes and slot.lanes < slot.most_lanes:
            yield (
                f"GPU {slot.gpu} has {slot.lanes} of its {slot.most_lanes} lanes, and every "
                "exchange waits for it. Check its slot and its riser."
            )
    if translated := [s.gpu for s in slots if s.peers and (s.iommu or "").startswith("DMA")]:
        yield (
            f"The IOMMU translates the addresses of GPU {', '.join(map(str, translated))}, which "
            "can drop peer-to-peer writes. Boot with iommu=pt, and turn ACS off."
        )
    if len({slot.numa_node for slot in slots} - {None}) > 1:
        yield (
            "The GPUs are on several NUMA nodes. Try NCCL_MIN_NCHANNELS=8, or keep each --tp-size "
            "group on one node with --pp-size."
        )
