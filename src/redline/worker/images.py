"""What a worker keeps for images: rope's tables, the vision tower and the encoder cache."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Features, ImageTables
from redline.models.decoder import Decoder
from redline.spec.images import rope_entries
from redline.spec.step import Step
from redline.spec.vision import BLOCK_TOKENS, TAIL_BLOCKS, VisionSpec
from redline.worker.config import WorkerConfig


class ImageState:
    """`DeviceState` owns one if the model sees. A step without images changes nothing here.

    Every rank has rope's tables. Each rank of the first pipeline stage also runs the whole tower,
    and keeps those columns of its output that it has of the embedding. The scheduler's
    `EncoderCache` says where they go.
    """

    def __init__(
        self,
        spec: VisionSpec,
        config: WorkerConfig,
        model: Decoder,
        upload: Callable[[np.ndarray], Tensor],
    ) -> None:
        self._spec, self._tower, self._upload = spec, model.tower, upload
        self._columns = model.shape.rank.attention.of(model.shape.hidden)
        self._has_images = np.zeros(config.rows, np.bool_)  # by row: its entries are not all zero
        self._has_features = False  # some token's row of the features is not -1
        device, features = model.kernels.device, None
        entries = torch.zeros(config.rows, spec.max_images + 1, 4, dtype=torch.int32, device=device)
        if self._tower:
            blocks = TAIL_BLOCKS + spec.body_blocks(config.context, config.step_tokens)
            size = blocks * BLOCK_TOKENS, len(self._columns)
            dtype = torch.bfloat16 if model.kernels.pads else torch.float32  # as the kernels take
            values = torch.empty(size, dtype=dtype, device=device)
            features = Features(values, entries.new_full([config.step_tokens], -1))
        self.tables = ImageTables(entries, spec.axis_pairs, features)
        if self._tower and device.type == "cuda":  # torch loads its kernels at their first use
            self._encode(bytes(3 * (8 * spec.token_side) ** 2), 8)

    def admit(self, step: Step) -> None:
        for admission in step.admissions:
            row, images = admission.row, admission.sampling.images
            if images or self._has_images[row]:
                self._has_images[row] = bool(images)
                entries = rope_entries(images, self._spec.max_images + 1)
                self.tables.entries[row] = self._upload(entries)

    def embed(self, step: Step, prompts_end: int) -> None:
        """Encodes the step's new images, and points their tokens at the results.

        The PREFILL spans end before the token `prompts_end` of the batch.
        """
        if not (features := self.tables.features):
            return
        if self._has_features:
            features.rows.fill_(-1)
        self._has_features = step.feature_rows is not None
        for image in step.images:
            encoded = self._encode(image.pixels, image.rows)[-len(image.targets) :]
            own = encoded[:, self._columns.start : self._columns.stop]
            features.values[self._upload(image.targets)] = own.to(features.values.dtype)
        if (rows := step.feature_rows) is not None:
            features.rows[prompts_end - len(rows) : prompts_end] = self._upload(rows)

    def _encode(self, pixels: bytes, rows: int) -> Tensor:
        assert self._tower
        array = np.frombuffer(bytearray(pixels), np.uint8)
        return self._tower(self._upload(array).view(rows * self._spec.token_side, -1, 3))
