"""Each format's own library, as an independent encoder and decoder.

The libraries take seconds to import, so collecting the tests does not import them.
"""

import torch

FP8_BLOCKS = {-1: 128, -2: 128}


def nvfp4_scheme():
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme("NVFP4A16", ["Linear"])


def encode(weight, method):
    """One module's tensors by suffix, with the activation scales that calibration would add."""
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight = weight.float()
    if method == "fp8":
        values, scales = FP8QTensor.quantize(weight, block_sizes=FP8_BLOCKS)
        return {"weight": values._quantized_data, "weight_scale_inv": scales}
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
    if "weight_scale_inv" in state:
        return FP8QTensor(values.shape, torch.float32, values).dequantize(
            scale=state["weight_scale_inv"].float(), block_sizes=FP8_BLOCKS
        )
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
