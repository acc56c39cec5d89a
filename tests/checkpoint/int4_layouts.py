"""Writes INT4 modules in every layout. compressed-tensors chooses the codes, and decodes them.

`test_int4_libraries.py` checks the GPTQ and AWQ layouts here against those formats' own libraries.
"""

import numpy as np
import torch

LAYOUTS = ["compressed-tensors", "awq", "gptq", "gptq_v2"]


def scheme_of(group, symmetric):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(num_bits=4, strategy="group", group_size=group, symmetric=symmetric)
    return QuantizationScheme(targets=["Linear"], weights=weights)


def quantization_config(layout, group, symmetric=False, **others):
    if layout == "compressed-tensors":
        groups = {"group_0": scheme_of(group, symmetric).model_dump(mode="json")}
        return {"quant_method": layout, "config_groups": groups, "ignore": ["lm_head"]} | others
    own = (
        {"version": "gemm"} if layout == "awq" else {"checkpoint_format": layout, "sym": symmetric}
    )
    method = layout.removesuffix("_v2")
    return {"quant_method": method, "bits": 4, "group_size": group} | own | others


def encode(weight, layout, group, symmetric=False):
    """One module's tensors by suffix, and the weights that they stand for."""
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, (rows, columns) = scheme_of(group, symmetric), weight.shape
    # The library takes only whole groups, so a last one that is shorter is padded for it.
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % group))
    groups = padded.unflatten(1, (-1, group))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    narrow = scales.to(torch.bfloat16 if layout == "compressed-tensors" else torch.float16)
    state = {"weight": padded, "weight_scale": narrow.float(), "weight_zero_point": zeros}
    state = Compressor.compress(state, scheme)
    decoded = Compressor.decompress(state, scheme)["weight"][:, :columns]
    if layout == "compressed-tensors":
        packed = state["weight_packed"][:, : columns // 8]
        return state | {"weight_packed": packed, "weight_scale": narrow}, decoded

    codes = unpack_from_int32(state["weight_packed"], 4, (rows, columns)) + 8
    order = [0, 2, 4, 6, 1, 3, 5, 7] if layout == "awq" else range(8)
    tensors = {"scales": narrow.T, "qzeros": _words((zeros + 8).T, order, layout == "gptq")}
    if layout == "awq":
        return tensors | {"qweight": _words(codes.T, order)}, decoded
    index = torch.arange(columns, dtype=torch.int32) // group
    return tensors | {"qweight": _words(codes, order).T, "g_idx": index}, decoded


def _words(codes, order, less_one=False):
    """Packs eight codes of each row into a word."""
    eights = codes.numpy().astype(np.int64).reshape(len(codes), -1, 8)[..., list(order)] - less_one
    return torch.from_numpy((eights @ 16 ** np.arange(8)).astype(np.int32))


def encode_modules(tensors, layout, group, symmetric=False, chosen=lambda module: True):
    """A model's tensors as they are stored, and as they are decoded."""
    stored, decoded = {}, dict(tensors)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 2 and len(tensor) % 8 == 0 and "_proj" in module and chosen(module):
            state, decoded[name] = encode(tensor, layout, group, symmetric)
            stored |= {f"{module}.{suffix}": each for suffix, each in state.items()}
        else:
            stored[name] = tensor
    return stored, decoded


def singly(tensors):
    """Granite's stacked experts as a module for each projection of each expert."""
    result = {name: t for name, t in tensors.items() if "put_linear" not in name}
    for name in tensors.keys() - result.keys():
        block, kind, _ = name.rsplit(".", 2)
        projections = ("gate", "up") if kind == "input_linear" else ("down",)
        for expert, weight in enumerate(tensors[name]):
            for projection, part in zip(projections, weight.chunk(len(projections)), strict=True):
                result[f"{block}.experts.{expert}.{projection}_proj.weight"] = part
    return result
