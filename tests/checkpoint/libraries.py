"""Each format's own library, as an independent encoder and decoder.

The libraries take seconds to import, so collecting the tests does not import them.
"""

import torch

FP8_BLOCKS = {-1: 128, -2: 128}
# FP8 with one scale a matrix or a row, and ModelOpt's FP8_PB_WO. Redline never writes these.
READ_ONLY = ["modelopt-fp8", "modelopt-fp8-blocks", "compressed-tensors-fp8", "fp8-channels"]


def fp8_scheme(preset="FP8"):
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(preset, ["Linear"])


def nvfp4_scheme():
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme("NVFP4A16", ["Linear"])


def encode(weight, method):
    """One module's tensors by suffix, with the activation scales that calibration would add."""
    from compressed_tensors.compressors import FloatQuantizationCompressor
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight = weight.float()
    if method == "fp8":
        values, scales = FP8QTensor.quantize(weight, block_sizes=FP8_BLOCKS)
        return {"weight": values._quantized_data, "weight_scale_inv": scales}
    if method == "modelopt-fp8":
        values, scale = FP8QTensor.quantize(weight)
        state = {"weight": values._quantized_data, "weight_scale": scale}
        return state | {"input_scale": torch.tensor(0.01)}
    if method == "modelopt-fp8-blocks":  # the scales have the shape that its exporter gives them
        values, scales = FP8QTensor.quantize(weight, block_sizes=FP8_BLOCKS)
        return {"weight": values._quantized_data, "weight_scale": scales[:, None, :, None]}
    if method == "compressed-tensors-fp8":
        scheme = fp8_scheme()
        scale, _ = calculate_qparams(weight.min(), weight.max(), scheme.weights)
        state = {"weight": weight, "weight_scale": scale.bfloat16(), "input_scale": torch.ones(1)}
        return FloatQuantizationCompressor.compress(state, scheme)
    if method == "fp8-channels":
        scheme, rows = fp8_scheme("FP8_DYNAMIC"), weight[:, None]
        scales, _ = calculate_qparams(rows.amin(2), rows.amax(2), scheme.weights)
        state = {"weight": weight, "weight_scale": scales.bfloat16()}
        return FloatQuantizationCompressor.compress(state, scheme)
    if method == "modelopt":
        values, scales, factor = NVFP4QTensor.quantize(weight, 16)
        return {
            "weight": values._quantized_data,
            "weight_scale": scales,
            "weight_scale_2": factor,
            "input_scale": torch.tensor(0.01),
        }
    scheme = nvfp4_scheme()
    divisor = generate_gparam(weight.min(), weight.max())
    groups = weight.unflatten(1, (-1, 16))
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, divisor)
    state = {"weight": weight, "weight_scale": scales, "weight_global_scale": divisor}
    return NVFP4PackedCompressor.compress(state, scheme) | {"input_global_scale": torch.ones(1)}


def decode(state):
    """Decodes one module's tensors, given by suffix, to fp32."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    if "weight_packed" in state:
        # The two steps of NVFP4PackedCompressor.decompress, which would round to bf16.
        rows, pairs = state["weight_packed"].shape
        codes = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs, torch.float32)
        scales, divisor = state["weight_scale"].float(), state["weight_global_scale"]
        return dequantize(codes, scales, args=nvfp4_scheme().weights, global_scale=divisor)
    values = state["weight"]
    if "weight_scale_2" in state:
        shape = torch.Size([len(values), 2 * values.shape[1]])
        return NVFP4QTensor(shape, torch.float32, values).dequantize(
            scale=state["weight_scale"], double_scale=state["weight_scale_2"], block_sizes={-1: 16}
        )
    if (scales := state.get("weight_scale_inv", state.get("weight_scale"))) is not None:
        scales, stored = scales.float(), FP8QTensor(values.shape, torch.float32, values)
        if scales.ndim == 1:  # only compressed-tensors gives a single scale this shape
            return dequantize(values, scales, args=fp8_scheme().weights)
        if scales.shape == (len(values), 1):
            return dequantize(values, scales, args=fp8_scheme("FP8_DYNAMIC").weights)
        if scales.ndim == 0:
            return stored.dequantize(scale=scales)
        return stored.dequantize(scale=scales.flatten(1), block_sizes=FP8_BLOCKS)
    return values.float()


def encode_modules(tensors, method, chosen):
    """`chosen` says from a module's name whether to quantize it."""
    result = {}
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if module.endswith("_proj") and chosen(module):
            result |= {f"{module}.{key}": t for key, t in encode(tensor, method).items()}
        else:
            result[name] = tensor
    return result


def decode_modules(tensors):
    modules = {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        modules.setdefault(module, {})[suffix] = tensor
    return {f"{module}.weight": decode(state) for module, state in modules.items()}
