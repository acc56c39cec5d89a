"""YaRN beyond the original context, from a config and from both engines' launch lines."""

import json
import shlex

import pytest
import torch

import redline
from redline.cli.flags import parse_settings
from tests.checkpoint.folders import read_config, rewrite
from tests.engine.test_exactness import generate
from tests.models.scoring import PROMPT, assert_close, reference_logprobs

ORIGINAL = 32  # the prompt is more than twice as long
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL}
SGLANG = "--context-length 128 --json-model-override-args"
VLLM = "--max-model-len 128 --hf-overrides"


def scores(folder, **settings):
    with redline.Engine(folder, dtype="float32", max_running_requests=1, **settings) as engine:
        assert engine.get_server_info()["context_length"] == 128
        [reply] = generate(engine, [(PROMPT, {"max_new_tokens": 4})], score_prompts=True)
    entries = reply["input_token_logprobs"][1:] + reply["output_token_logprobs"]
    return torch.tensor([entry[0] for entry in entries]), [entry[1] for entry in entries]


def with_text_keys(source, out, **keys):
    text = read_config(source).get("text_config")
    return rewrite(source, out, **({"text_config": text | keys} if text else keys))


@pytest.mark.parametrize(
    ("family", "flags", "extra"),
    [
        ("llama", None, {"factor": None, "truncate": False, "beta_fast": 4, "beta_slow": 0.1}),
        ("granitemoe", VLLM, {"attention_factor": 1.3}),
        ("qwen3_moe", SGLANG, {}),
        ("qwen3_5", VLLM, {}),
        ("qwen3_5_moe", SGLANG, {}),
        ("glm_moe_dsa", VLLM, {"mscale": 1.5, "mscale_all_dim": 0.7}),
        ("deepseek_v4", SGLANG, {}),
        pytest.param("glm_moe_dsa", None, {}, marks=pytest.mark.slow),
        pytest.param("deepseek_v4", None, {"attention_factor": 1.2}, marks=pytest.mark.slow),
    ],
)
def test_logprobs_are_within_a_thousandth_of_transformers(
    tiny_model, tmp_path, family, flags, extra
):
    source, yarn = tiny_model(family), YARN | extra
    config = read_config(source)
    stored = config.get("text_config", config).get("rope_parameters", {})
    keys = {"rope_scaling": None, "rope_parameters": stored | yarn, "max_position_embeddings": 128}
    declared = with_text_keys(source, tmp_path / "declared", **keys)
    if flags:
        # As in Qwen's recipe, only YaRN's factor extends the context. DeepSeek states it in full.
        context = 128 if family == "deepseek_v4" else ORIGINAL
        folder = with_text_keys(source, tmp_path / "plain", max_position_embeddings=context)
        overrides = {"rope_scaling": yarn}
        if "text_config" in config:
            overrides = {"text_config": {"rope_parameters": yarn}}
        line = [*shlex.split(flags), json.dumps(overrides)]
        ours, tokens = scores(folder, **parse_settings(line, "redline serve", {}))
    else:
        ours, tokens = scores(declared)
    expected = reference_logprobs(declared, PROMPT[:1] + tokens[:-1])
    assert_close(ours, expected[range(len(tokens)), tokens])
