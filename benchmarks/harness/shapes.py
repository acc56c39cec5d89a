"""The benchmarked models' shapes, as configs that each server fills with random weights."""

import argparse
import json
import tempfile
from pathlib import Path

from redline.spec.model_config import read_shape
from redline.spec.shape import ModelShape

FORMATS = "fp8", "nvfp4", "bf16"
PREFILL = 8192  # tokens in the timed prompt
SMALL, HYBRID = "Qwen3-30B-A3B", "Qwen3.5-122B-A10B"
QWEN_FLASH = "Qwen3.8-Flash-Next"
GLM, GLM_FLASH, DEEPSEEK = "GLM-5", "GLM-5.3-Flash", "DeepSeek-V4-Flash"
_COMMON = {
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "mlp_only_layers": [],
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SPARSE = {
    "num_attention_heads": 64,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "num_nextn_predict_layers": 1,
}
_MODELS: dict[str, dict] = {
    SMALL: {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "decoder_sparse_step": 1,
        "rope_theta": 1e6,
        "max_position_embeddings": 40960,
    },
    HYBRID: {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "vocab_size": 248320,
        "hidden_size": 3072,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "mamba_ssm_dtype": "float32",
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "num_experts": 256,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
        "max_position_embeddings": 262144,
    },
    GLM: {
        **_SPARSE,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 154880,
        "hidden_size": 6144,
        "num_hidden_layers": 78,
        "first_k_dense_replace": 3,
        "intermediate_size": 12288,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_topk": 2048,
        "max_position_embeddings": 202752,
    },
    DEEPSEEK: {
        **_SPARSE,
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "num_experts_per_tok": 6,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "index_n_heads": 64,
        "index_topk": 512,
        "max_position_embeddings": 2**20,
    },
}
_MODELS[QWEN_FLASH] = _MODELS[HYBRID] | {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "model_type": "qwen4_exp",
    "hidden_size": 2560,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
}
_MODELS[GLM_FLASH] = _MODELS[GLM] | {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "n_routed_experts": 288,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "linear_num_heads": 64,
    "index_kpool": 4,
    "index_share_for_mtp_iteration": True,
    "max_position_embeddings": 2**20,
}
# The peers need these keys spelled out. Redline has the same values as defaults, or ignores the
# key. Qwen's models get their text-only names, so that a peer builds no vision tower.
_ROUTER = {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"}
_PEER_KEYS: dict[str, dict] = {
    HYBRID: {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"},
    QWEN_FLASH: {
        "architectures": ["Qwen4ExpForCausalLM"],
        "model_type": "qwen4_exp_text",
        # The 16 heads' n-gram tables then have as many rows as Redline's random table repeats.
        "ngram_vocab_size_base": 2**16,
    },
    GLM: {
        **_ROUTER,
        "num_key_value_heads": 64,
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    DEEPSEEK: {
        **_ROUTER,
        "num_key_value_heads": 1,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "num_hash_layers": 3,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        # SGLang expects YaRN, which changes only the rope table.
        "rope_scaling": {
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 65536,
            "beta_fast": 32,
            "beta_slow": 1,
        },
    },
}
# Tensor parallelism divides these sizes among its ranks, and gives each at least one KV head.
_DIVIDED = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "shared_expert_intermediate_size",
    "moe_intermediate_size",
    "intermediate_size",
    "linear_num_heads",
    "o_groups",
    "vocab_size",
)


def add_model_options(arguments: argparse.ArgumentParser) -> None:
    arguments.add_argument("--model", choices=_MODELS, default=SMALL)
    arguments.add_argument("--weights", choices=FORMATS, default="fp8")


def write_config(
    folder: Path,
    weights: str,
    model: str = SMALL,
    layers: int | None = None,
    *,
    peer: bool = False,
    ranks: int = 1,
) -> None:
    """Writes a config.json that quantizes the same layers as the published checkpoints do.

    `peer` writes it in the form that the peers need. `ranks` shrinks it to one TP rank's share.
    """
    config = _COMMON | _MODELS[model] | (_PEER_KEYS.get(model, {}) if peer else {})
    layers = config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    config |= {key: max(1, config[key] // ranks) for key in _DIVIDED if key in config}
    small = ["mlp.gate"]
    if model in (HYBRID, QWEN_FLASH):
        kinds = 3 * ["linear_attention"] + ["full_attention"]
        config["layer_types"] = [kinds[layer % 4] for layer in range(layers)]
        small += ["mlp.shared_expert_gate"]
        small += [f"linear_attn.{name}" for name in ("conv1d", "in_proj_a", "in_proj_b")]
    if model == GLM_FLASH:
        small += [f"self_attn.{name}" for name in ("kv_b_proj", "indexer")]
    if weights == "fp8" or (weights, model) == ("nvfp4", DEEPSEEK):
        kept = [f"model.layers.{layer}.{name}" for layer in range(layers) for name in small]
        if model == GLM_FLASH:  # its KDA layers stay in bf16
            kept += [f"model.layers.{n}.self_attn" for n in range(layers) if n % 4 != 3]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", *kept],
        }
        if weights == "nvfp4":
            experts = (f"layers.{layer}.ffn.experts" for layer in range(layers))
            algorithm = {key: {"quant_algo": "NVFP4", "group_size": 16} for key in experts}
            config["quantization_config"]["quantized_layers"] = algorithm
            if peer:
                mixed = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}
                config["quantization_config"] |= mixed | {"group_size": 16}
    elif weights == "nvfp4":  # this quantizes the experts, but not a gated shared expert
        fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
        group = {"weights": fp4, "input_activations": fp4, "targets": ["Linear"]}
        kept = ["self_attn", "linear_attn", "mtp", *["shared_expert"] * (model != GLM)]
        kept += [".ple."] * (model == QWEN_FLASH)
        config["quantization_config"] = {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "config_groups": {"group_0": group},
            # SGLang reads these as globs for Marlin, and as substrings for Humming.
            "ignore": ["lm_head", "*.mlp.gate", "mlp.gate", *kept, *(f"*{k}*" for k in kept)],
        }
    (folder / "config.json").write_text(json.dumps(config))


def random_shape(weights: str, model: str = SMALL, ranks: int = 1) -> ModelShape:
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), weights, model, ranks=ranks)
        return read_shape(Path(folder))
