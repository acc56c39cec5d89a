"""What the engine asks of a worker, on either device."""

import gc
from abc import ABC, abstractmethod

import torch

from redline.models.decoder import Decoder
from redline.parallel.transfer import KvTransfer
from redline.spec.phases import Phases
from redline.spec.step import Ints, Masks, Step, StepResult
from redline.worker.config import WorkerConfig
from redline.worker.copier import PageCopier
from redline.worker.state import DeviceState


class Worker(ABC):
    """Owns one rank's model and cache, and runs steps strictly in the order of their submission.

    `start_worker` makes one, and an executor calls it, always from the thread that made it.
    """

    graph_bytes = 0
    graph_buckets: tuple[int, ...] = ()  # the batch sizes that decode as CUDA graphs
    copier: PageCopier | None = None  # `start_worker` sets it if there is a host cache

    def __init__(self, config: WorkerConfig, model: Decoder, phases: Phases) -> None:
        self._model, self._state = model, DeviceState(config, model)
        self.weight_bytes, self.cache_bytes = model.weight_bytes, self._state.memory.chunks.nbytes
        self.kv_transfer: KvTransfer | None = None
        if config.transfers:
            loopback = config.transfers == "loopback"
            self.kv_transfer = KvTransfer(self._state.page_pools, loopback=loopback)
        phases.end("cache")
        self.phases = phases.seconds

    @property
    def page_pools(self) -> list[torch.Tensor]:
        return self._state.page_pools

    @abstractmethod
    def submit(self, step: Step) -> None:
        """Queues a step without waiting for it.

        A step with masked reads stops before sampling. Collect every step before it, and then call
        `drafts` and `sample`, before submitting another.
        """

    @abstractmethod
    def drafts(self) -> Ints:
        """[DECODE spans, any width]: the drafts of the step that awaits masks, then UNDRAFTED."""

    @abstractmethod
    def sample(self, masks: Masks) -> None:
        """Lets that step sample, with a mask for each of its masked reads."""

    @abstractmethod
    def is_collectable(self) -> bool:
        """False while `collect` would only wait for the device."""

    @abstractmethod
    def collect(self) -> StepResult:
        """Waits for the oldest step. Only a pipeline's last stage has results for the reads."""

    def close(self) -> None:
        """Frees the memory. Nothing of the worker can be used afterwards."""
        device = self._model.kernels.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        if self.kv_transfer:
            self.kv_transfer.close()
        if self.copier:
            self.copier.close()
        vars(self).clear()
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
