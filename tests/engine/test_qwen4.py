"""What only Qwen3.8-Flash-Next and Qwen4 MoE have. `test_sparse.py` has the common checks."""

import dataclasses
import json

import pytest
import torch

import redline
from redline.checkpoint.contents import find_tensors, loaded_bytes
from redline.engine.launch import prepare
from redline.spec.cost.memory import declared_weight_bytes
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.model_config import read_shape
from tests.checkpoint.folders import quantize, read_config, read_tensors, rewrite
from tests.engine.test_exactness import generate
from tests.engine.test_hybrid import COMMON
from tests.engine.test_sparse import QWEN4
from tests.models.scoring import PROMPT, assert_close, reference_logprobs
from tests.spec.settings.test_resolve import machine

TABLE = "model.language_model.layers.0.ple.ple_embedding"
SHARDS = [f"{TABLE}.ngram_embedding.shard_{i}.weight" for i in range(3)]
SCALE = f"{TABLE}.ngram_embedding.weight_scale"


def scores(folder, prompt=PROMPT, **settings):
    with redline.Engine(folder, dtype="float32", **settings, **COMMON) as engine:
        [reply] = generate(engine, [(prompt, {"max_new_tokens": 2})], score_prompts=True)
    return torch.tensor([entry[0] for entry in reply["input_token_logprobs"][1:]])


@pytest.mark.slow
def test_no_ngram_reaches_back_across_eos_as_in_transformers(tiny_model):
    folder = tiny_model(QWEN4)
    eos = read_config(folder)["text_config"]["eos_token_id"][0]
    prompt = [eos, 5, eos, eos, 6, 7, eos, *PROMPT[:56], eos, *PROMPT[56:]]
    expected = reference_logprobs(folder, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert_close(scores(folder, prompt, chunked_prefill_size=64), expected)


@pytest.mark.slow
def test_other_sizes_and_options_are_transformers(tmp_path, monkeypatch):
    """Its pages of keys are so small that the index keys take several chunks."""
    from tests import make_tiny

    config = make_tiny.FAMILIES[QWEN4]
    text = config["text_config"] | {
        "num_hidden_layers": 6, "layer_types": ["linear_attention", "full_attention"] * 3,
        "head_dim": 64, "num_key_value_heads": 1, "indexer_compress_ratio": 2, "indexer_budget": 24,
        "ngram_size": 5, "ple_conv_kernel_size": 2, "ple_layer_ids": [5], "hc_lowrank": 20,
        "norm_topk_prob": False, "output_gate_type": None,
    }  # fmt: skip
    monkeypatch.setitem(make_tiny.FAMILIES, QWEN4, config | {"text_config": text})
    torch.manual_seed(0)
    with torch.no_grad():
        make_tiny.write_weights(QWEN4, tmp_path)
    make_tiny.write_tokenizer(tmp_path)
    assert read_shape(tmp_path).cache_layout("float32").layers[-1].pool_chunk == -3
    expected = reference_logprobs(tmp_path)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert_close(scores(tmp_path, chunked_prefill_size=64), expected)


def test_an_fp8_table_gives_the_bits_of_its_values_stored_whole_in_fp32(tiny_model, tmp_path):
    source = tiny_model(QWEN4)
    tensors = read_tensors(source)
    codes = {name: (tensors.pop(name) * 512).to(torch.float8_e4m3fn) for name in SHARDS}
    scale = torch.tensor([0.002], dtype=torch.bfloat16)
    values = torch.cat([each.float() for each in codes.values()]) * scale.float()
    fp8 = rewrite(source, tmp_path / "fp8", tensors | codes | {SCALE: scale})
    whole = {f"{TABLE}.ngram_embedding.weight": values}
    assert torch.equal(scores(fp8), scores(rewrite(source, tmp_path / "fp32", tensors | whole)))
    shape = prepare({"model_path": fp8, **COMMON}).shape
    assert shape.layers[0].ngram.table_bytes == values.numel()


def test_the_table_is_mapped_and_not_copied(tiny_model, tmp_path):
    folder = rewrite(tiny_model(QWEN4), tmp_path / "model")
    with redline.Engine(folder, **COMMON), open("/proc/self/maps") as maps:
        modes = [line.split()[1] for line in maps if str(folder) in line]
    assert modes == ["r--s"] * 2


def test_the_table_needs_room_on_the_host_and_none_on_the_gpu(tiny_model, monkeypatch):
    folder = tiny_model(QWEN4)
    shape = read_shape(folder)
    weights = loaded_bytes(shape, find_tensors(folder, shape))
    assert abs(weights - declared_weight_bytes(shape)) < shape.table_bytes / 10
    small = dataclasses.replace(machine(), free_memory=shape.table_bytes - 1)
    monkeypatch.setattr("redline.engine.launch.probe_hardware", lambda gpus: small)
    with pytest.raises(SettingError, match=r"the n-gram table takes 1\.4 MiB of host memory"):
        prepare({"model_path": folder})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (SHARDS[2], None, "shard_2.weight is missing"),
        (SHARDS[1], torch.zeros(5, 160).bfloat16(), "shard_1.weight in .* has shape"),
        (SHARDS[0], torch.zeros(1, 160).bfloat16(), "shard_1.weight in .* has shape"),
        (SHARDS[0], torch.zeros(0, 160).bfloat16(), "shard_0.weight in .* has shape"),
        (SHARDS[0], torch.zeros(726, 160).half(), "has type F16"),
        (f"{TABLE}.layer_multipliers", torch.tensor([1, 2**62, 3]), "negative or too large"),
        (f"{TABLE}.ngram_heads_vocab_sizes", torch.tensor([503, 0, 5, 5]), "outside the table"),
        (f"{TABLE}.ngram_heads_offsets", torch.tensor([0, 0, 0, 2000]), "outside the table"),
    ],
)
def test_a_damaged_table_is_refused_by_name(tiny_model, tmp_path, name, value, message):
    tensors = read_tensors(tiny_model(QWEN4)) | {name: value}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(CheckpointError, match=message):
        redline.Engine(rewrite(tiny_model(QWEN4), tmp_path / "model", tensors), **COMMON)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["fp8", "modelopt"])
def test_a_quantized_copy_keeps_its_table_and_stays_close(tiny_model, tmp_path, encoding):
    source = tiny_model(QWEN4)
    folder = quantize(source, tmp_path / "out", encoding, roles=("experts", "mlp"))
    before, after = read_tensors(source), read_tensors(folder)
    assert all(torch.equal(before[name], after[name]) for name in SHARDS)
    assert 0 < (scores(folder, speculative_algorithm="NEXTN") - scores(source)).abs().mean() < 0.6


@pytest.mark.slow
def test_a_text_only_qwen4_moe_computes_the_same(tiny_model, tmp_path):
    source = tiny_model(QWEN4)
    tensors = {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in read_tensors(source).items()
        if "visual" not in name
    }
    folder = rewrite(source, tmp_path / "text", tensors)
    config = read_config(source)["text_config"] | {
        "model_type": "qwen4_moe_text",
        "architectures": ["Qwen4MoeForCausalLM"],
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
    }
    config["num_mtp_layers"] = config.pop("mtp_num_hidden_layers")
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"speculative_algorithm": "NEXTN"}
    assert prepare({"model_path": folder, **settings, **COMMON}).shape.uses_draft_head
    assert torch.equal(scores(folder, **settings), scores(source))


@pytest.mark.slow
def test_it_reasons_and_calls_a_tool_under_its_generations_template(tiny_model, shared_configs):
    """The weights are random, so a budget ends the reasoning, and a grammar forces the call."""
    template = shared_configs / "Qwen3.8-27B" / "chat_template.jinja"
    city = {"type": "string", "enum": ["Paris", "Tokyo"]}
    schema = {"properties": {"city": city}, "required": ["city"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    settings = COMMON | {"context_length": 4096, "speculative_algorithm": "NEXTN"}
    with redline.Engine(tiny_model(QWEN4), chat_template=template, **settings) as engine:
        reply = engine.chat(
            [{"role": "user", "content": "Is it raining?"}],
            tools=tools,
            tool_choice="required",
            parallel_tool_calls=False,
            thinking_token_budget=8,
            temperature=0,
            max_tokens=200,
        )
    message = reply["choices"][0]["message"]
    [call] = message["tool_calls"]
    assert message["reasoning_content"] and call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"])["city"] in city["enum"]
