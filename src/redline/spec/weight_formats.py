"""The table of weight formats: bits, block shape, scale type and tensor names. Needs no torch.

Memory estimates, sharding, loading and `redline quantize` all read this table. A new format is one
row here, its decoding in `kernels/formats.py`, and its packing in `kernels/ops/gemm/`. For dummy
weights, `checkpoint/dummy.py` must also know which of its codes are valid.
"""

import math
from typing import Literal, NamedTuple, TypeVar

_T = TypeVar("_T")

WeightFormat = Literal[
    "fp32", "bf16", "fp8", "nvfp4", "mxfp4", "fp8_channel", "int4_g32", "int4_g64", "int4_g128"
]
QuantMethod = Literal["fp8", "modelopt", "compressed-tensors"]  # config.json's `quant_method`
FORMATS_HINT = "use a checkpoint in bf16, FP8, NVFP4 or INT4"
ACT_ORDER_REFUSAL = (
    "act-order that reorders a group's columns is not supported; use a checkpoint that was "
    "quantized without it, or with static groups"
)
# INT4 by the columns in a group, largest first. A group has one scale and one zero point.
INT4_FORMATS: dict[int, WeightFormat] = {128: "int4_g128", 64: "int4_g64", 32: "int4_g32"}
WHOLE_ROW = 2**30  # as a block's columns, it covers any row

# Types are spelled as in a safetensors header.
FLOAT_DTYPES = ("BF16", "F16", "F32")
DTYPE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1}
DTYPE_BYTES |= {"U8": 1, "I8": 1, "I32": 4, "I64": 8}
DTYPE_BYTES |= {"F64": 8, "C64": 8, "F8_E5M2": 1, "BOOL": 1, "I16": 2, "U16": 2, "U32": 4, "U64": 8}


class TensorNames(NamedTuple):
    """What one exporter calls the tensors of a linear module, after the module's name and a dot."""

    values: str = "weight"
    scales: str | None = None
    global_scale: str | None = None  # one more factor, for the whole matrix
    global_divides: bool = False  # the checkpoint stores the reciprocal of that factor
    quant_method: QuantMethod | None = None  # set if `redline quantize` writes these names


class Int4Layout(NamedTuple):
    """How one family of exporters stores an INT4 module of N rows, K columns and G groups.

    Codes and zero points are unsigned, and eight share an int32, from its lowest nibble up. Zero
    points are packed along N. Scales are [N, G] and zero points [N / 8, G], unless `transposed`.
    """

    name: str
    values: str
    scales: str
    zero_points: str  # where these are absent, every zero point is 8
    group_index: str  # each column's group
    transposed: bool  # every tensor has N as its last axis
    interleaved: bool  # codes are packed along N too, and a word holds rows 0, 2, 4, 6, 1, 3, 5, 7

    def stored(self, down: _T, across: _T) -> tuple[_T, _T]:
        """Puts what is said of N and of K in the order of a tensor's axes."""
        return (across, down) if self.transposed else (down, across)

    @property
    def word(self) -> tuple[int, int]:
        """The rows and the columns of weights that one word of `values` holds."""
        return (8, 1) if self.interleaved else (1, 8)


_PACKED_NAMES = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"
_GPTQ_NAMES = "qweight", "scales", "qzeros", "g_idx"
COMPRESSED_TENSORS = Int4Layout("compressed-tensors", *_PACKED_NAMES, False, False)
GPTQ = Int4Layout("GPTQ", *_GPTQ_NAMES, transposed=True, interleaved=False)
AWQ = Int4Layout("AWQ", *_GPTQ_NAMES, transposed=True, interleaved=True)
INT4_LAYOUTS = COMPRESSED_TENSORS, GPTQ, AWQ


class FormatSpec(NamedTuple):
    """One weight format. A checkpoint may use any listed type; memory holds the first."""

    bits: int  # per weight, without the scales
    value_dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...] = ()  # empty if the format is not quantized
    block_rows: int = 1  # a block is the weights that share one scale
    block_columns: int = 1
    whole_blocks: bool = False  # a row cannot end in a partial block
    per_tensor: bool = False  # a checkpoint may instead store one scale for all of a matrix
    names: tuple[TensorNames, ...] = (TensorNames(),)  # INT4 has `INT4_LAYOUTS` instead
    is_integer: bool = False  # a weight is (code - zero point) * scale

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

    @property
    def column_step(self) -> int:
        """A matrix stays quantized if it is cut at a multiple of this many columns."""
        if self.is_integer:
            return min(INT4_FORMATS)  # see `for_columns`
        return 1 if self.block_columns == WHOLE_ROW else self.block_columns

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
    "fp8_channel": FormatSpec(
        bits=8,
        value_dtypes=("F8_E4M3",),
        scale_dtypes=("F32", "BF16", "F16"),
        block_columns=WHOLE_ROW,
        names=(),  # it has those of "fp8", and the shape of its scales tells the two apart
    ),
    # A GPU holds a group's scale and zero point in two bytes together.
    **{
        name: FormatSpec(
            bits=4,
            value_dtypes=("U8",),
            scale_dtypes=("BF16", "F16", "F32"),
            block_columns=group,
            whole_blocks=True,
            names=(),
            is_integer=True,
        )
        for group, name in INT4_FORMATS.items()
    },
}
WEIGHT_BYTES = {name: spec.bytes_per_weight for name, spec in FORMATS.items()}
FP8_FORMATS: tuple[WeightFormat, ...] = "fp8", "fp8_channel"


def takes_fp8_inputs(format: WeightFormat, columns: int) -> bool:
    """Whether a matrix can multiply quantized activations, which come in groups of 128."""
    return format in FP8_FORMATS and columns % FORMATS["fp8"].block_columns == 0


def for_columns(format: WeightFormat, columns: range) -> WeightFormat:
    """The format in which these columns of a matrix are held.

    Where they cut an INT4 group, every group is divided into smaller ones that repeat its scale.
    """
    if not (spec := FORMATS[format]).is_integer:
        return format
    common = math.gcd(spec.block_columns, columns.start, columns.stop)
    return INT4_FORMATS[max(common, spec.column_step)]
