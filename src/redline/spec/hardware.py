"""What settings need to know about a machine. Sizes are in bytes."""

from dataclasses import dataclass

MIN_CAPABILITY = (9, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    free_memory: int  # before this server takes any, its CUDA context included


@dataclass(frozen=True)
class Hardware:
    free_memory: int  # of the host, within any container's limit
    gpus: tuple[Gpu, ...] = ()  # the visible ones, in CUDA's order
    torch_has_cuda: bool = True
