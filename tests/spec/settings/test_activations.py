import json

import pytest

from redline.spec.model_config import read_shape
from redline.spec.settings.resolve import resolve
from tests.spec.settings.test_resolve import CONFIG, LAPTOP, LARGE, machine

E4M3 = {"num_bits": 8, "type": "float"}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(*inputs):
    weights = E4M3 | {"strategy": "channel"}
    groups = {str(i): {"weights": weights, "input_activations": x} for i, x in enumerate(inputs)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def modelopt(*algorithms):
    layers = {f"layers.{i}": {"quant_algo": name} for i, name in enumerate(algorithms)}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def with_quantization(folder, declared):
    config = CONFIG | {"num_hidden_layers": 2, "quantization_config": declared}
    (folder / "config.json").write_text(json.dumps(config))
    return read_shape(folder)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (BLOCK_FP8, True),
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        (compressed(E4M3 | {"strategy": "token"}), True),
        (compressed(None), False),
        (compressed(E4M3, None), False),
        (compressed({"num_bits": 8, "type": "int"}), False),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, False),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, False),
        (modelopt("NVFP4", "FP8"), True),
        (modelopt("FP8_PB_WO", "FP8"), False),
    ],
)
def test_a_config_says_whether_its_fp8_weights_expect_fp8_activations(tmp_path, declared, expected):
    assert with_quantization(tmp_path, declared).declares_fp8_activations is expected


def test_without_fp8_weights_the_flag_says_that_it_has_no_effect():
    settings, shape = resolve({"prompt_activations": "fp8"}, LARGE, machine())
    origin = settings.origins["prompt_activations"]
    assert (origin.source, origin.reason) == ("ignored", "no weights are in FP8")
    assert settings.prompt_activations == "bf16" and not shape.fp8_prompts


@pytest.mark.parametrize(
    ("declared", "hardware", "asked", "expected", "reason"),
    [
        (BLOCK_FP8, machine(), "auto", "fp8", "the checkpoint declares"),
        (BLOCK_FP8, machine(), "bf16", "bf16", ""),
        (BLOCK_FP8, machine(capability=(12, 0)), "auto", "bf16", "has not been timed"),
        (BLOCK_FP8, machine(capability=(12, 0)), "fp8", "fp8", ""),
        (BLOCK_FP8, LAPTOP, "auto", "bf16", "a CPU is no faster"),
        (compressed(None), machine(), "auto", "bf16", "does not declare"),
        (compressed(None), machine(), "fp8", "fp8", ""),
    ],
)
def test_the_default_is_fp8_on_hopper_where_the_checkpoint_declares_it(
    tmp_path, declared, hardware, asked, expected, reason
):
    stored = with_quantization(tmp_path, declared)
    settings, shape = resolve({"prompt_activations": asked}, stored, hardware)
    assert settings.prompt_activations == expected and shape.fp8_prompts == (expected == "fp8")
    assert reason in (settings.origins["prompt_activations"].reason or "")
