"""What `redline quantize` writes for each `quant_method`: tensors, and entries in the configs."""

from typing import Any

from torch import Tensor

import redline
from redline.kernels.formats import FP8_BLOCK, NVFP4_GROUP, Matrix
from redline.spec.weight_formats import FORMATS, QuantMethod

# Only weights are declared quantized, because activation scales would need calibration data.
_MODELOPT_ALGORITHM = "W4A16_NVFP4"
_NVFP4_WEIGHTS = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": NVFP4_GROUP}
_PRODUCER = {"name": "redline", "version": redline.__version__}


def module_tensors(module: str, matrix: Matrix, method: QuantMethod) -> dict[str, Tensor]:
    """One quantized linear module's tensors, under their names in the checkpoint."""
    [names] = (each for each in FORMATS[matrix.format].names if each.quant_method == method)
    assert matrix.scales is not None
    tensors = {names.values: matrix.values[0], names.scales: matrix.scales[0]}
    if (factor := matrix.global_scales) is not None:  # a reciprocal has shape [1], a factor []
        tensors[names.global_scale] = 1 / factor if names.global_divides else factor[0]
    return {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}


def quantization_config(method: QuantMethod, excluded: list[str]) -> dict[str, Any]:
    """The entry for config.json. `excluded` names the linear modules that are not quantized."""
    if method == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            "modules_to_not_convert": excluded,
        }
    if method == "modelopt":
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
