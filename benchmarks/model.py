"""Qwen3-30B-A3B's shape, as a config that both Redline and SGLang fill with random weights."""

import json
import tempfile
from pathlib import Path

from redline.spec.model_config import read_shape
from redline.spec.shape import ModelShape

FORMATS = "fp8", "nvfp4", "bf16"
PREFILL = 8192  # tokens in the timed prompt
_LAYERS = 48


def write_config(folder: Path, weights: str) -> None:
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "torch_dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if weights == "fp8":
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(_LAYERS)]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", *routers],
        }
    elif weights == "nvfp4":  # the experts only
        fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
        group = {"weights": fp4, "input_activations": fp4, "targets": ["Linear"]}
        config["quantization_config"] = {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", "*self_attn*", "*.mlp.gate"],
        }
    (folder / "config.json").write_text(json.dumps(config))


def random_shape(weights: str) -> ModelShape:
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), weights)
        return read_shape(Path(folder))
