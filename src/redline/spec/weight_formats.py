"""The table of weight formats: bits, block shape, scale type and tensor names. Needs no torch.

Memory estimates, sharding, loading and `redline quantize` all read this table. A new format is one
row here, its decoding in `kernels/formats.py`, and its packing in `kernels/ops/gemm/`. For dummy
weights, `checkpoint/dummy.py` must also know which of its codes are valid.
"""

from typing import Literal, NamedTuple

WeightFormat = Literal["fp32", "bf16", "fp8", "nvfp4", "mxfp4"]
QuantMethod = Literal["fp8", "modelopt", "compressed-tensors"]  # config.json's `quant_method`
FORMATS_HINT = "use a checkpoint in bf16, in NVFP4, or in FP8 with a scale per block or per tensor"

# Types are spelled as in a safetensors header.
FLOAT_DTYPES = ("BF16", "F16", "F32")
DTYPE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1}
DTYPE_BYTES |= {"U8": 1, "I8": 1, "I32": 4, "I64": 8}


class TensorNames(NamedTuple):
    """What one exporter calls the tensors of a linear module, after the module's name and a dot."""

    values: str = "weight"
    scales: str | None = None
    global_scale: str | None = None  # one more factor, for the whole matrix
    global_divides: bool = False  # the checkpoint stores the reciprocal of that factor
    quant_method: QuantMethod | None = None  # set if `redline quantize` writes these names


class FormatSpec(NamedTuple):
    """One weight format. A checkpoint may use any listed type; memory holds the first."""

    bits: int  # per weight, without the scales
    value_dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...] = ()  # empty if the format is not quantized
    block_rows: int = 1  # a block is the weights that share one scale
    block_columns: int = 1
    whole_blocks: bool = False  # a row cannot end in a partial block
    per_tensor: bool = False  # a checkpoint may instead store one scale for all of a matrix
    names: tuple[TensorNames, ...] = (TensorNames(),)

    @property
    def is_quantized(self) -> bool:
        return bool(self.scale_dtypes)

    @property
    def pack_factor(self) -> int:
        """How many weights one element of the values tensor holds."""
        return 8 * DTYPE_BYTES[self.value_dtypes[0]] // self.bits

    @property
    def bytes_per_weight(self) -> float:
        """The size of a weight in memory, including its share of a scale."""
        scale_bytes = DTYPE_BYTES[self.scale_dtypes[0]] if self.is_quantized else 0
        return self.bits / 8 + scale_bytes / (self.block_rows * self.block_columns)

    def takes(self, columns: int) -> bool:
        """Whether a matrix of this width can be stored in the format."""
        return not (self.whole_blocks and columns % self.block_columns)

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block_rows), -(-columns // self.block_columns)


FORMATS: dict[WeightFormat, FormatSpec] = {
    "fp32": FormatSpec(32, ("F32", "F16")),
    "bf16": FormatSpec(16, ("BF16",)),
    "fp8": FormatSpec(
        bits=8,
        value_dtypes=("F8_E4M3",),
        scale_dtypes=("F32", "BF16", "F16", "F8_E8M0"),
        block_rows=128,
        block_columns=128,
        per_tensor=True,
        names=(
            TensorNames(scales="weight_scale_inv", quant_method="fp8"),
            TensorNames(scales="weight_scale"),  # compressed-tensors and ModelOpt
            TensorNames(scales="scale"),  # DeepSeek-V4
        ),
    ),
    "nvfp4": FormatSpec(
        bits=4,
        value_dtypes=("U8",),
        scale_dtypes=("F8_E4M3",),
        block_columns=16,
        whole_blocks=True,
        names=(
            TensorNames("weight", "weight_scale", "weight_scale_2", quant_method="modelopt"),
            TensorNames(
                "weight_packed",
                "weight_scale",
                "weight_global_scale",
                global_divides=True,
                quant_method="compressed-tensors",
            ),
        ),
    ),
    "mxfp4": FormatSpec(
        bits=4,
        value_dtypes=("U8", "I8"),
        scale_dtypes=("F8_E8M0",),
        block_columns=32,
        whole_blocks=True,
        names=(TensorNames(scales="scale"),),  # DeepSeek-V4
    ),
}
WEIGHT_BYTES = {name: spec.bytes_per_weight for name, spec in FORMATS.items()}
