"""A GPU worker for tests, whose cache starts as NaN, so that reading an unwritten byte shows."""

import torch

from redline.worker.gpu.worker import GpuWorker


class NanCacheWorker(GpuWorker):
    def __init__(self, config, model, phases):
        super().__init__(config, model, phases)
        self._state.memory.chunks.view(torch.uint8).fill_(255)
