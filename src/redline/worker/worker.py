"""One model on one device."""

import gc
from typing import Protocol

import torch

from redline.kernels.interface import Kernels
from redline.models.load import Model, load_model
from redline.parallel.ranks import Ranks
from redline.parallel.transfer import KvTransfer
from redline.spec.errors import SettingError
from redline.spec.phases import Phases
from redline.spec.step import Ints, Step, StepResult
from redline.worker.config import WorkerConfig
from redline.worker.state import DeviceState


class _Steps(Protocol):
    graph_bytes: int
    graph_buckets: tuple[int, ...]

    def submit(self, step: Step) -> None: ...

    def drafts(self) -> Ints: ...

    def draw(self, masks: Ints) -> None: ...

    def is_collectable(self) -> bool: ...

    def collect(self) -> StepResult: ...


class Worker:
    """Use it from the thread that made it. Steps run strictly in the order of their submission."""

    def __init__(self, config: WorkerConfig, ranks: Ranks | None = None) -> None:
        self._ranks, self._phases = ranks, Phases()
        self.kv_transfer: KvTransfer | None = None
        self._device = torch.device(config.device)
        try:
            self._steps: _Steps = (
                self._open_cpu(config) if config.device == "cpu" else self._open_gpu(config)
            )
        except torch.OutOfMemoryError as error:
            raise SettingError(
                f"{config.device} ran out of memory at start-up; free it, or lower "
                "--mem-fraction-static, --chunked-prefill-size or --max-total-tokens"
            ) from error
        self.graph_bytes = self._steps.graph_bytes
        self.graph_buckets = self._steps.graph_buckets
        self.phases = self._phases.seconds

    def submit(self, step: Step) -> None:
        """Queue a step without waiting for it.

        One with masked reads stops short of sampling. Collect every step before it, and then call
        `drafts` and `draw`, before submitting another.
        """
        self._steps.submit(step)

    def drafts(self) -> Ints:
        """[DECODE spans, any width]: the drafts of the step that awaits masks, then UNDRAFTED."""
        return self._steps.drafts()

    def draw(self, masks: Ints) -> None:
        """Let that step go on, with a mask for each of its masked reads."""
        self._steps.draw(masks)

    def is_collectable(self) -> bool:
        """False while `collect` would only wait for the device."""
        return self._steps.is_collectable()

    def collect(self) -> StepResult:
        """Wait for the oldest step. Only a pipeline's last stage has results for the reads."""
        return self._steps.collect()

    def close(self) -> None:
        """Give the memory back."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        if self.kv_transfer:
            self.kv_transfer.close()
        del self._steps
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    # Each device's kernels are imported only when used: they need Numba or CUDA, not both.

    def _open_cpu(self, config: WorkerConfig) -> _Steps:
        from redline.kernels.cpu import CpuKernels
        from redline.worker.cpu.runner import CpuRunner

        kernels = CpuKernels()
        model, state = self._load(config, kernels)
        return CpuRunner(config.share, model, kernels, state, draws=config.place.is_last_stage)

    def _open_gpu(self, config: WorkerConfig) -> _Steps:
        from redline.kernels.cuda.runtime import Runtime
        from redline.kernels.gpu import GpuKernels
        from redline.kernels.selftest.first_start import check_new_card
        from redline.worker.gpu.runner import GpuRunner

        kernels = GpuKernels(Runtime.open(self._device))
        check_new_card(kernels)
        model, state = self._load(config, kernels)
        return GpuRunner(config, model, kernels, state, self._phases)

    def _load(self, config: WorkerConfig, kernels: Kernels) -> tuple[Model, DeviceState]:
        self._phases.end("device")
        model = load_model(
            config.folder,
            config.shape,
            kernels,
            context=config.context,
            dummy=config.dummy_weights,
            seed=config.seed,
            oea_baseline=config.oea_baseline,
            ranks=self._ranks,
        )
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()  # what repacking used, before the cache takes the rest
        self._phases.end("weights")
        state = DeviceState(config, kernels.device, model.cache_scales)
        self.weight_bytes, self.cache_bytes = model.weight_bytes, state.arena.nbytes
        if config.transfers:
            self.kv_transfer = KvTransfer(state.page_pools, loopback=config.transfers == "loopback")
        self._phases.end("cache")
        return model, state
