"""The standard ways to store a quantized matrix: its tensors' names, and the config's entry."""

from typing import Any

from torch import Tensor

import redline
from redline.kernels.formats import FP8_BLOCK, NVFP4_GROUP, Matrix
from redline.spec.weight_formats import QuantMethod

# Weights only: activation scales need calibration data, and an invented one would be wrong.
_MODELOPT_ALGORITHM = "W4A16_NVFP4"
_NVFP4_WEIGHTS = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": NVFP4_GROUP}
_PRODUCER = {"name": "redline", "version": redline.__version__}


def encode(module: str, matrix: Matrix, encoding: QuantMethod) -> dict[str, Tensor]:
    assert matrix.scales is not None
    values, scales = matrix.values[0], matrix.scales[0]
    if matrix.global_scales is None:
        tensors = {"weight": values, "weight_scale_inv": scales}
    elif encoding == "modelopt":
        tensors = {"weight": values, "weight_scale": scales}
        tensors["weight_scale_2"] = matrix.global_scales[0]
    else:
        tensors = {"weight_packed": values, "weight_scale": scales}
        tensors["weight_global_scale"] = 1 / matrix.global_scales
    return {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}


def quantization_config(encoding: QuantMethod, excluded: list[str]) -> dict[str, Any]:
    """For config.json. `excluded` names the linear modules that are not quantized."""
    if encoding == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            "modules_to_not_convert": excluded,
        }
    if encoding == "modelopt":
        return {
            "quant_method": "modelopt",
            "quant_algo": _MODELOPT_ALGORITHM,
            "group_size": NVFP4_GROUP,
            "producer": _PRODUCER,
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _NVFP4_WEIGHTS}},
            "ignore": excluded,
        }
    weights = _NVFP4_WEIGHTS | {
        "strategy": "tensor_group",
        "symmetric": True,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": excluded,
    }


def hf_quant_config(excluded: list[str]) -> dict[str, Any]:
    """ModelOpt's own file, which some readers take in place of config.json's entry."""
    quantization = {
        "quant_algo": _MODELOPT_ALGORITHM,
        "kv_cache_quant_algo": None,
        "group_size": NVFP4_GROUP,
        "exclude_modules": excluded,
    }
    return {"producer": _PRODUCER, "quantization": quantization}
