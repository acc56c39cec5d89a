"""Random weights in the formats that a config declares, generated on the device that uses them.

Each matrix preserves the RMS of its input, and the embedding is as large as all the blocks' outputs
together. So the residual depends on the token at any depth, routing stays even, and a benchmark
touches as many experts as a trained model would.
"""

import math
import zlib

import torch
from torch import Tensor

from redline.checkpoint.slicing import take_shard
from redline.kernels.formats import E2M1_VALUES, Matrix
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec, TensorSpec
from redline.spec.shape import ModelShape
from redline.spec.weight_formats import FORMATS, WeightFormat, for_columns

_LOGIT_STD = 2.0
_OFFSET_STD = 0.2
# A random byte becomes an e4m3 number by an AND with the first mask and an OR with the second.
# Neither range includes NaN.
_FP8_VALUES = (0x9F, 0x40)  # 2 to 30, of either sign
_NVFP4_SCALES = (0x07, 0x70)  # 128 to 240


class DummyWeights:
    """Takes the place of `StoredWeights` under `--load-format dummy`.

    On one type of device, a weight depends only on the seed and on its name.
    """

    def __init__(self, shape: ModelShape, device: torch.device, seed: int) -> None:
        self._shape = shape
        self._device = device
        self._seed = seed

    def tensor(self, spec: TensorSpec) -> Tensor:
        whole = self._whole_tensor(spec)
        parts = [whole.narrow(spec.axis, span.start, len(span)) for span in spec.shard]
        return torch.cat(parts, spec.axis) if parts else whole

    def format_of(self, spec: MatrixSpec) -> WeightFormat:
        draft = self._shape.draft
        in_draft = draft is not None and spec.modules[0].startswith(draft.prefix)
        return self._shape.declared_format(spec, in_draft)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        """A rank generates the whole matrix and keeps its shard, so all layouts have one model."""
        whole = self._whole_matrix(spec)
        return take_shard(whole, spec.shard) if spec.shard else whole

    def _whole_tensor(self, spec: TensorSpec) -> Tensor:
        if spec.role == "norm":
            return torch.ones(spec.shape, device=self._device)
        if spec.role == "offset":
            return _normal(spec.shape, _OFFSET_STD, self._generator(spec.name))
        if spec.role == "bias":
            return torch.zeros(spec.shape, device=self._device)
        if spec.role == "projection":
            return _normal(spec.shape, spec.shape[1] ** -0.5, self._generator(spec.name))
        if spec.role == "ids":  # a token gets distinct experts, as in the published hash tables
            size, generator = (spec.shape[0], spec.bound), self._generator(spec.name)
            ranks = torch.rand(size, generator=generator, device=self._device)
            return ranks.topk(spec.shape[1]).indices
        shape = self._shape
        std = math.sqrt(2 * len(shape.layers)) * shape.residual_multiplier
        return _normal(spec.shape, std / shape.embedding_multiplier, self._generator(spec.name))

    def _whole_matrix(self, spec: MatrixSpec) -> Matrix:
        """A tied head differs from the embedding, or the model would only repeat its input."""
        role = "head" if spec.role == "draft_head" else spec.role
        generator = self._generator(f"{role} {spec.modules[0]}")
        format = for_columns(self.format_of(spec), range(spec.columns))
        count, rows, columns = len(spec.modules), spec.rows, spec.columns
        std = columns**-0.5
        if role == "head":
            std *= _LOGIT_STD * self._shape.logits_divisor

        format_spec = FORMATS[format]
        if not format_spec.is_quantized:
            return Matrix("bf16", _normal((count, rows, columns), std, generator))
        if not format_spec.takes(columns):
            raise CheckpointError(
                f"{spec.modules[0]} cannot be {format.upper()}: "
                f"{columns} columns are no multiple of {format_spec.block_columns}"
            )
        values = _random_bytes((count, rows, columns // format_spec.pack_factor), generator)
        blocks = (count, *format_spec.scale_shape(rows, columns))

        def scales_around(size: float) -> Tensor:
            scales = torch.empty(blocks, device=self._device)
            return scales.uniform_(0.9, 1.1, generator=generator).mul_(size).bfloat16().float()

        if format_spec.bits == 8:
            scales = scales_around(std / _e4m3_rms(*_FP8_VALUES))
            return Matrix(format, _e4m3(values, *_FP8_VALUES), scales)
        if format_spec.is_integer:  # zero points of 7 and 8 give the weights a mean of zero
            zero_points = _random_bytes(blocks, generator) % 2 + 7
            scales = scales_around(std / _rms(torch.arange(16.0) - 8))
            return Matrix(format, values, scales, zero_points=zero_points)
        scales, rms = _random_bytes(blocks, generator), _rms(torch.tensor(E2M1_VALUES))
        if format == "mxfp4":
            return Matrix(format, values, _e8m0_with_rms(std / rms, scales))
        factor = std / (rms * _e4m3_rms(*_NVFP4_SCALES))
        factors = torch.full((count,), factor, device=self._device)
        return Matrix(format, values, _e4m3(scales, *_NVFP4_SCALES), factors)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def _generator(self, name: str) -> torch.Generator:
        """The seed includes the name, so a weight does not depend on which others are generated."""
        return torch.Generator(self._device).manual_seed(
            zlib.crc32(f"{self._seed} {name}".encode())
        )


def _normal(shape: tuple[int, ...], std: float, generator: torch.Generator) -> Tensor:
    values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    return values.normal_(0, std, generator=generator)


def _random_bytes(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    count = math.prod(shape)
    words = torch.empty(math.ceil(count / 8), dtype=torch.int64, device=generator.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:count].view(shape)


def _e4m3(data: Tensor, and_mask: int, or_mask: int) -> Tensor:
    return data.bitwise_and_(and_mask).bitwise_or_(or_mask).view(torch.float8_e4m3fn)


def _e8m0_with_rms(size: float, data: Tensor) -> Tensor:
    """Turns random bytes into the powers of two on either side of `size`, which is their RMS."""
    below = math.floor(math.log2(size))
    share_above = ((size / 2**below) ** 2 - 1) / 3
    return (data < int(256 * share_above)).to(torch.uint8) + (127 + below)


def _e4m3_rms(and_mask: int, or_mask: int) -> float:
    return _rms(_e4m3(torch.arange(256).to(torch.uint8), and_mask, or_mask).float())


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
