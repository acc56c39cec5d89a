"""Random weights in the formats that a config declares, drawn where they will be used.

Every matrix keeps its input's size, and the embedding is as large as all the branches together.
So the residual never forgets its token: routing stays even and depends on the token at any
depth, and a benchmark touches as many experts as a trained model would.
"""

import math
import zlib

import torch
from torch import Tensor

from redline.checkpoint.cuts import cut_whole
from redline.kernels.formats import E2M1_VALUES, FP8_BLOCK, MXFP4_GROUP, NVFP4_GROUP, Matrix
from redline.spec.errors import CheckpointError
from redline.spec.shape import ModelShape
from redline.spec.weight_formats import WeightFormat
from redline.spec.weights import MatrixSpec, TensorSpec

_LOGIT_SPREAD = 2.0
_OFFSET_SPREAD = 0.2
# Random e4m3 bytes, as (bits kept, bits set). Neither range reaches NaN.
_FP8_VALUES = (0x9F, 0x40)  # 2 to 30, of either sign
_NVFP4_SCALES = (0x07, 0x70)  # 128 to 240


class DummyWeights:
    def __init__(self, shape: ModelShape, device: torch.device, seed: int) -> None:
        self._shape = shape
        self._device = device
        self._seed = seed
        self._formats: dict[str, WeightFormat] = {
            "attention": shape.attention_format,
            "mlp": shape.mlp_format,
            "experts": shape.expert_format,
        }

    def tensor(self, spec: TensorSpec) -> Tensor:
        whole = self._whole_tensor(spec)
        parts = [whole.narrow(spec.axis, span.start, len(span)) for span in spec.shard]
        return torch.cat(parts, spec.axis) if parts else whole

    def format_of(self, spec: MatrixSpec) -> WeightFormat:
        if spec.role in self._formats and spec.modules[0].startswith(self._shape.draft_prefix):
            routed = spec.role == "experts"
            return self._shape.draft_format if routed else self._shape.draft_dense_format
        return self._formats.get(spec.role, "bf16")

    def matrix(self, spec: MatrixSpec) -> Matrix:
        """A rank draws all of it and keeps its share, so every layout has the same model."""
        whole = self._whole_matrix(spec)
        return cut_whole(whole, spec.shard) if spec.shard else whole

    def _whole_tensor(self, spec: TensorSpec) -> Tensor:
        if spec.role == "norm":
            return torch.ones(spec.shape, device=self._device)
        if spec.role == "offset":
            return _normal(spec.shape, _OFFSET_SPREAD, self._generator(spec.name))
        if spec.role == "bias":
            return torch.zeros(spec.shape, device=self._device)
        if spec.role == "projection":
            return _normal(spec.shape, spec.shape[1] ** -0.5, self._generator(spec.name))
        if spec.role == "ids":  # distinct within a row
            size, generator = (spec.shape[0], spec.bound), self._generator(spec.name)
            ranks = torch.rand(size, generator=generator, device=self._device)
            return ranks.topk(spec.shape[1]).indices
        shape = self._shape
        spread = math.sqrt(2 * shape.layers) * shape.residual_multiplier
        return _normal(spec.shape, spread / shape.embedding_multiplier, self._generator(spec.name))

    def _whole_matrix(self, spec: MatrixSpec) -> Matrix:
        """A tied head is drawn apart from the embedding, or it would echo its input for ever."""
        generator = self._generator(f"{spec.role} {spec.modules[0]}")
        format = self.format_of(spec)
        count, rows, columns = len(spec.modules), spec.rows, spec.columns
        spread = columns**-0.5
        if spec.role == "head":
            spread *= _LOGIT_SPREAD * self._shape.logits_divisor

        if format == "fp8":
            values = _e4m3(_random_bytes((count, rows, columns), generator), *_FP8_VALUES)
            blocks = (count, math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
            scales = torch.empty(blocks, device=self._device).uniform_(
                0.9, 1.1, generator=generator
            )
            scales *= spread / _e4m3_rms(*_FP8_VALUES)
            return Matrix(format, values, scales.bfloat16().float())
        if group := {"nvfp4": NVFP4_GROUP, "mxfp4": MXFP4_GROUP}.get(format):
            if columns % group:
                raise CheckpointError(
                    f"{spec.modules[0]} cannot be {format.upper()}: "
                    f"{columns} columns are no multiple of {group}"
                )
            values = _random_bytes((count, rows, columns // 2), generator)
            scales = _random_bytes((count, rows, columns // group), generator)
            if format == "mxfp4":
                size = spread / _rms(torch.tensor(E2M1_VALUES))
                return Matrix(format, values, _powers_about(size, scales))
            rms = _rms(torch.tensor(E2M1_VALUES)) * _e4m3_rms(*_NVFP4_SCALES)
            factors = torch.full((count,), spread / rms, device=self._device)
            return Matrix(format, values, _e4m3(scales, *_NVFP4_SCALES), factors)
        return Matrix("bf16", _normal((count, rows, columns), spread, generator))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def _generator(self, name: str) -> torch.Generator:
        """Seeded by name, so that a weight does not depend on which others are drawn."""
        return torch.Generator(self._device).manual_seed(
            zlib.crc32(f"{self._seed} {name}".encode())
        )


def _normal(shape: tuple[int, ...], spread: float, generator: torch.Generator) -> Tensor:
    values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    return values.normal_(0, spread, generator=generator)


def _random_bytes(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    count = math.prod(shape)
    words = torch.empty(math.ceil(count / 8), dtype=torch.int64, device=generator.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:count].view(shape)


def _e4m3(data: Tensor, kept: int, added: int) -> Tensor:
    return data.bitwise_and_(kept).bitwise_or_(added).view(torch.float8_e4m3fn)


def _powers_about(size: float, data: Tensor) -> Tensor:
    """E8M0 bytes: the powers of two on either side of `size`, mixed to have it as their RMS."""
    below = math.floor(math.log2(size))
    share_above = ((size / 2**below) ** 2 - 1) / 3
    return (data < int(256 * share_above)).to(torch.uint8) + (127 + below)


def _e4m3_rms(kept: int, added: int) -> float:
    return _rms(_e4m3(torch.arange(256).to(torch.uint8), kept, added).float())


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
