"""GLM-5's and DeepSeek-V4's variants and published formats, against transformers."""

import json
import re

import pytest
import torch

import redline
from redline.spec.errors import CheckpointError
from tests.checkpoint.folders import quantize, read_config, read_tensors, rewrite
from tests.checkpoint.libraries import decode, encode
from tests.engine.test_exactness import generate
from tests.engine.test_sparse import DEEPSEEK, GLM, GLM_FLASH, each_family
from tests.models.scoring import PROMPT, assert_close, reference_logprobs

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def scores(folder, **settings):
    """Of each token of the prompt after the first. The MTP head is loaded too, and drafts."""
    settings |= {"dtype": "float32", "context_length": 128, "speculative_algorithm": "NEXTN"}
    with redline.Engine(folder, max_running_requests=1, **settings) as engine:
        [reply] = generate(engine, [(PROMPT, {"max_new_tokens": 3})], score_prompts=True)
    return torch.tensor([entry[0] for entry in reply["input_token_logprobs"][1:]])


def assert_computes(folder, reference, **settings):
    expected = reference_logprobs(reference)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert_close(scores(folder, **settings), expected)


def stored_as(format, weight):
    """By suffix, from the formats' own libraries; and what those decode."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    if format == "mxfp4":
        values, scales = MXFP4QTensor.quantize(weight.float(), 32)
        decoded = values.dequantize(torch.float32, scale=scales, block_sizes={-1: 32})
        codes, scales = values._quantized_data.view(torch.int8), scales.view(len(weight), -1)
        return {"weight": codes, "scale": scales.view(torch.float8_e8m0fnu)}, decoded
    state = encode(weight, "fp8" if format == "e8m0" else format)
    if format != "e8m0":
        return state, decode(state)
    state["weight_scale_inv"] = state["weight_scale_inv"].to(torch.float8_e8m0fnu)
    return {"weight": state["weight"], "scale": state["weight_scale_inv"]}, decode(state)


@pytest.mark.parametrize(
    ("family", "formats"),
    [
        (GLM, {r"(?<!eh)(?<!weights)_proj|wq_b|wk": "fp8"}),
        (GLM, {r"layers\.[012]\.mlp.*_proj": "modelopt"}),
        pytest.param(
            GLM_FLASH,
            {r"layers.*(mlp.*_proj|q_[ab]_proj|kv_a_proj)|layers\.[134].*o_proj": "fp8"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            GLM_FLASH,
            {r"layers\.[0-3]\.mlp\.(?!shared).*_proj": "modelopt"},
            marks=pytest.mark.slow,
        ),
        (DEEPSEEK, {r"\.experts": "mxfp4", r"attn\.w|wq_b|shared|[eh]_proj": "e8m0"}),
        (
            DEEPSEEK,
            {
                r"^layers.*\.experts": "modelopt",
                r"\.experts": "mxfp4",
                r"attn\.w|wq_b|shared|[eh]_proj": "e8m0",
            },
        ),
    ],
    ids=["GLM-FP8", "GLM-NVFP4", "Flash-FP8", "Flash-NVFP4", "DeepSeek-MXFP4", "DeepSeek-NVFP4"],
)
def test_a_published_layout_computes_what_the_libraries_decode(
    tiny_model, tmp_path, family, formats
):
    source, stored, used = tiny_model(family), {}, set()
    decoded = read_tensors(source)
    for name, tensor in decoded.items():
        if format := next((f for pattern, f in formats.items() if re.search(pattern, name)), None):
            state, decoded[name] = stored_as(format, tensor)
            stored |= {name.removesuffix("weight") + suffix: t for suffix, t in state.items()}
            used.add(format)
        else:
            stored[name] = tensor
    assert used == set(formats.values())
    if family == GLM:  # skipped on purpose
        stored["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
    assert_computes(
        rewrite(source, tmp_path / "m", stored), rewrite(source, tmp_path / "d", decoded)
    )


@each_family
def test_what_quantize_writes_computes_what_the_library_decodes(tiny_model, tmp_path, family):
    source = tiny_model(family)
    folder = quantize(source, tmp_path / "m", "compressed-tensors")
    written, decoded = read_tensors(folder), read_tensors(source)
    for name in decoded.keys() - written.keys():
        state = {n.rpartition(".")[2]: t for n, t in written.items() if n.startswith(f"{name}_")}
        decoded[name] = decode(state)
    assert_computes(folder, rewrite(source, tmp_path / "d", decoded))


@pytest.mark.parametrize(
    ("shared", "config"),
    [
        (1, {"indexer_types": ["full", "shared", "full"], "norm_topk_prob": False}),
        (2, {"index_topk_freq": 2, "rms_norm_eps": 0.01}),
    ],
)
def test_a_glm_layer_without_an_indexer_takes_the_picks_before_it(
    tiny_model, tmp_path, shared, config
):
    indexer = f"layers.{shared}.self_attn.indexer"
    tensors = {n: t for n, t in read_tensors(tiny_model(GLM)).items() if indexer not in n}
    folder = rewrite(tiny_model(GLM), tmp_path / "m", tensors, **config)
    assert_computes(folder, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"index_kpool": 2, "hc_eps": 0.05},
        {"index_kpool": 16, "linear_attn_config": {"num_heads": 4, "gate_lower_bound": -0.5}},
    ],
)
def test_glm_flashs_pools_and_decay_follow_its_config(tiny_model, tmp_path, changes):
    source, offsets = tiny_model(GLM_FLASH), torch.Generator().manual_seed(0)
    tensors = read_tensors(source)
    for name in filter(lambda name: name.endswith("compress_ape"), tensors):
        tensors[name] = torch.randn(changes["index_kpool"], 128, generator=offsets)
    text = read_config(source)["text_config"] | changes
    folder = rewrite(source, tmp_path / "m", tensors, text_config=text)
    assert_computes(folder, folder)


def test_glms_latent_norms_take_the_configs_epsilon_and_its_index_key_does_not(
    tiny_model, tmp_path
):
    """The three norms get inputs so small that an epsilon of 1e-5 is far from one of 1e-6."""
    tensors = read_tensors(tiny_model(GLM))
    for name in tensors:
        if re.search(r"q_a_proj|kv_a_proj_with_mqa|indexer\.wk", name):
            tensors[name] *= 0.001 if "indexer" in name else 0.01
        if name.endswith("k_norm.bias"):  # a scale alone would change no pick
            tensors[name] *= 10
    folder = rewrite(tiny_model(GLM), tmp_path / "m", tensors, rms_norm_eps=1e-5)
    assert_computes(folder, folder)


@each_family
def test_random_weights_take_the_declared_formats(tiny_model, family):
    overrides = json.dumps({"quantization_config": FP8, "expert_dtype": "fp4"})
    logprobs = scores(tiny_model(family), load_format="dummy", json_model_override_args=overrides)
    assert logprobs.isfinite().all() and 1 < logprobs.std() < 3


def test_a_hash_table_that_names_no_expert_is_refused(tiny_model, tmp_path):
    tensors = read_tensors(tiny_model(DEEPSEEK))
    tensors["layers.1.ffn.gate.tid2eid"][5, 0] = 8
    with pytest.raises(CheckpointError, match="tid2eid holds an id outside 0 to 7"):
        scores(rewrite(tiny_model(DEEPSEEK), tmp_path / "m", tensors))


def test_a_hash_table_that_repeats_an_expert_counts_it_each_time(tiny_model, tmp_path):
    tensors = read_tensors(tiny_model(DEEPSEEK))
    for name in filter(lambda name: name.endswith("tid2eid"), tensors):
        tensors[name] %= 3  # as if the other experts were pruned
        assert (tensors[name][PROMPT, 0] == tensors[name][PROMPT, 1]).any()
    folder = rewrite(tiny_model(DEEPSEEK), tmp_path / "m", tensors)
    assert_computes(folder, folder)
