"""Opens a device, loads a rank's share of the model on it, and returns the worker."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from redline.kernels.interface import Kernels
from redline.models.decoder import Decoder
from redline.models.load import load_model
from redline.parallel.ranks import Ranks
from redline.spec.cost.memory import GIB, declared_weight_bytes
from redline.spec.errors import SettingError
from redline.spec.phases import Phases
from redline.worker.base import Worker
from redline.worker.config import WorkerConfig
from redline.worker.copier import PageCopier
from redline.worker.disk_cache import DiskCache

_LEAST_TUNED_BYTES = GIB  # a few layers of a smaller model would be timed in L2


def start_worker(
    config: WorkerConfig, ranks: Ranks | None = None, loaded: Callable[[], object] = lambda: None
) -> Worker:
    """`loaded` is called once the weights are on the device."""
    tiers = config.tiers
    disk = DiskCache(tiers.disk) if tiers and tiers.disk else None
    with ThreadPoolExecutor(1, "redline-scan") as scanner:
        stored = scanner.submit(disk.scan) if disk else None  # while the model loads
        worker = _load_worker(config, ranks, loaded)
    if tiers:
        worker.copier = PageCopier(
            worker.page_pools, tiers, disk, stored.result() if stored else []
        )
    return worker


def _load_worker(config: WorkerConfig, ranks: Ranks | None, loaded: Callable[[], object]) -> Worker:
    phases = Phases()
    try:
        kernels, make_worker = _open_device(config)
        phases.end("device")
        model = load_model(
            config.folder,
            config.shape,
            kernels,
            context=config.context,
            dummy=config.dummy_weights,
            seed=config.seed,
            oea_baseline=config.oea_baseline,
            ranks=ranks,
        )
        if kernels.device.type == "cuda":
            torch.cuda.synchronize(kernels.device)
            torch.cuda.empty_cache()  # frees what repacking used, before the cache takes the rest
        phases.end("weights")
        loaded()
        return make_worker(config, model, phases)
    except torch.OutOfMemoryError as error:
        raise SettingError(
            f"{config.device} ran out of memory at start-up; free it, or lower "
            "--mem-fraction-static, --chunked-prefill-size or --max-total-tokens"
        ) from error


def _open_device(
    config: WorkerConfig,
) -> tuple[Kernels, Callable[[WorkerConfig, Decoder, Phases], Worker]]:
    """Imports only this device's kernels, so that a machine needs Numba or CUDA, but not both."""
    device = torch.device(config.device)
    if device.type == "cpu":
        from redline.kernels.cpu import CpuKernels
        from redline.worker.cpu.worker import CpuWorker

        return CpuKernels(), CpuWorker
    from redline.kernels.cuda.runtime import Runtime
    from redline.kernels.first_tuning import tune_new_card
    from redline.kernels.gpu import GpuKernels
    from redline.kernels.selftest.first_start import check_new_card
    from redline.worker.gpu.worker import GpuWorker
    from redline.worker.trial import usual_workloads

    runtime = Runtime.open(device)
    check_new_card(GpuKernels(runtime), config.shape)
    if config.tile_tuning and declared_weight_bytes(config.shape) >= _LEAST_TUNED_BYTES:
        model = repr((config.shape, config.rank.layout))
        tune_new_card(runtime, model, partial(usual_workloads, config=config))
    return GpuKernels(runtime), GpuWorker  # it reads the table, so it is made last
