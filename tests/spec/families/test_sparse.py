"""GLM-5's and DeepSeek-V4's configs, caches and floors."""

import json

import msgspec
import numpy as np
import pytest

from redline.spec.cost import memory
from redline.spec.cost.floor import step_costs
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.hardware import Hardware
from redline.spec.model_config import read_shape
from redline.spec.settings.resolve import resolve
from tests.spec.settings.test_resolve import machine

# The sizes of GLM-5 and of DeepSeek-V4-Flash.
BOTH = {
    "num_attention_heads": 64, "qk_rope_head_dim": 64, "index_head_dim": 128,
    "n_routed_experts": 256, "moe_intermediate_size": 2048, "num_nextn_predict_layers": 1,
}  # fmt: skip
GLM = BOTH | {
    "model_type": "glm_moe_dsa", "vocab_size": 154880, "hidden_size": 6144,
    "num_hidden_layers": 78, "max_position_embeddings": 202752, "intermediate_size": 12288,
    "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256,
    "index_n_heads": 32, "index_topk": 2048, "num_experts_per_tok": 8,
}  # fmt: skip
DEEPSEEK = BOTH | {
    "model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096,
    "num_hidden_layers": 43, "max_position_embeddings": 2**20, "head_dim": 512,
    "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
    "index_n_heads": 64, "index_topk": 512, "num_experts_per_tok": 6,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
}  # fmt: skip


@pytest.fixture
def read(tmp_path):
    def read(config, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return read_shape(tmp_path)

    return read


@pytest.mark.parametrize(
    ("config", "bf16", "fp8", "state"),
    [(GLM, 109824, 61464, 0), (DEEPSEEK, 6880, 3850, 43 * 128 * 1024 + 12_206_080)],
)
def test_the_caches_have_the_published_sizes(read, config, bf16, fp8, state):
    shape = read(config)
    assert [memory.cache_bytes_per_token(shape, t) for t in ("bf16", "fp8_e4m3")] == [bf16, fp8]
    assert memory.state_bytes(shape, "bf16") == state
    assert state <= memory.state_pages(shape, "bf16") * 64 * bf16 <= 1.04 * state


def test_a_shared_indexer_caches_no_keys(read):
    shape = read(GLM, index_topk_pattern="FSS" * 26)
    assert memory.cache_bytes_per_token(shape, "bf16") == 78 * 1152 + 26 * 256


@pytest.mark.parametrize(
    "overrides",
    [{"index_topk_pattern": "FSS" * 26}, {"index_topk_freq": 3, "index_skip_topk_offset": 1}],
)
def test_an_override_replaces_the_stored_indexer_types(tmp_path, overrides):
    (tmp_path / "config.json").write_text(json.dumps(GLM | {"indexer_types": ["full"] * 78}))
    shape = read_shape(tmp_path, overrides)
    assert memory.cache_bytes_per_token(shape, "bf16") == 78 * 1152 + 26 * 256


def test_glms_layers_may_have_either_name_that_transformers_gives_them(read):
    for kind in "deepseek_sparse_attention", "indexed_attention":
        assert read(GLM, layer_types=[kind] * 78) == read(GLM)


DSPARK = {
    "dspark_block_size": 5, "dspark_noise_token_id": 128799, "dspark_markov_rank": 256,
    "dspark_target_layer_ids": [40, 41, 42],
}  # fmt: skip


def test_dspark_is_loaded_only_when_it_is_asked_for(read):
    whole, host = read(DEEPSEEK, **DSPARK), Hardware(2**41)
    settings, plain = resolve({}, whole, host)
    assert settings.speculative_algorithm == "NGRAM" and "mtp." in plain.unread_prefixes
    settings, shape = resolve({"speculative_algorithm": "DSPARK"}, whole, host)
    assert (settings.speculative_algorithm, len(shape.loaded_layers)) == ("NEXTN", 46)
    assert shape.unread_prefixes == ("mtp.2.confidence_head.",)
    added = memory.declared_weight_bytes(shape) - memory.declared_weight_bytes(plain)
    assert added == pytest.approx(3 / 43 * memory.declared_weight_bytes(plain), rel=0.02)


def test_dspark_needs_its_target_layers_on_the_last_stage(read):
    shape = read(DEEPSEEK, **DSPARK | {"dspark_target_layer_ids": [10, 30, 42]})
    with pytest.raises(SettingError, match="DSpark reads layer 10"):
        resolve({"speculative_algorithm": "DSPARK", "pp_size": 2}, shape, Hardware(2**41))
    assert read(DEEPSEEK, **DSPARK, num_hidden_layers=4).draft is None


def test_dsparks_drafter_is_not_taken_for_an_mtp_head(read):
    asked = {"speculative_algorithm": "NEXTN", "device": "cpu"}
    settings, shape = resolve(asked, read(DEEPSEEK, dspark_block_size=5), Hardware(2**41))
    assert (settings.speculative_algorithm, shape.unread_prefixes) == ("NGRAM", ("mtp.",))
    assert any("no MTP head" in line for line in settings.differences())


@pytest.mark.parametrize("dtype", ["float32", "fp8_e4m3"])
@pytest.mark.parametrize("ratios", [[0], [128], [4, 128, 0, 128, 128, 4]])
def test_no_two_rows_overlap_or_leave_their_page(read, dtype, ratios):
    shape = read(DEEPSEEK, compress_ratios=ratios, num_hidden_layers=len(ratios))
    layout = msgspec.structs.replace(shape, drafts=3, uses_draft_head=True).cache_layout(dtype)
    pair, state = (np.zeros((n, layout.page_bytes), np.int8) for n in (2, layout.state_pages))
    expected = 0
    for layer in layout.layers:
        for pool in filter(None, (layer.entries, layer.keys)):
            size = max(64 // pool.ratio, 1) * pool.format.nbytes
            pair[pool.shift :: max(pool.ratio // 64, 1), pool.offset : pool.offset + size] += 1
            expected += 128 // pool.ratio * pool.format.nbytes
        for row, first, slots in filter(None, (layer.window, layer.tail, layer.key_tail)):
            for slot in range(first, first + slots):
                page, place = divmod(slot, layout.page_bytes // row.nbytes)
                state[page, place * row.nbytes :][: row.nbytes] += 1
    assert (np.count_nonzero(pair), np.count_nonzero(state)) == (expected, layout.state_bytes)


@pytest.mark.parametrize(("config", "active"), [(GLM, 41.8e9), (DEEPSEEK, 13.8e9)])
def test_a_token_multiplies_the_published_active_weights(read, config, active):
    shape = read(config)
    flops = sum(cost.flops for cost in step_costs(shape, 1, 1, 1).values())
    assert flops / 2 + shape.vocab * shape.hidden == pytest.approx(active, rel=0.005)


def test_past_the_top_k_only_the_indexer_and_the_coarse_entries_grow(read):
    glm, deepseek = read(GLM), read(DEEPSEEK)
    assert "indexer" not in step_costs(glm, 2, 1, 2048)
    for context in 4096, 128000:
        costs = step_costs(glm, 2, 1, context, fp8_cache=True)
        assert costs["attention"].bytes == 2 * 78 * 2048 * 656
        assert costs["indexer"][:2] == (2 * 78 * context * 132, 2 * 78 * context * 2 * 32 * 128)
        costs = step_costs(deepseek, 1, 1, context)
        assert costs["attention"].bytes == 1024 * (43 * 128 + 21 * 512 + 20 * context // 128)
        assert costs["indexer"].bytes == 21 * context // 4 * 256
    pairs = sum(min(length, 2048) for length in range(1, 8193))
    flops = 78 * pairs * 64 * 2 * (576 + 512)
    assert step_costs(glm, 1, 8192, 8192)["attention"].flops == pytest.approx(flops, rel=0.01)


@pytest.mark.parametrize("config", [GLM, DEEPSEEK])
def test_a_gpu_takes_the_published_widths_and_refuses_others_with_the_reason(read, config):
    small = {"num_hidden_layers": 1, "n_routed_experts": 8}
    assert resolve({}, read(config, **small), machine())[0].device == "cuda"
    shape = read(config, index_head_dim=96, **small)
    settings, _ = resolve({}, shape, machine())
    assert settings.device == "cpu" and "sparse attention" in settings.origins["device"].reason
    with pytest.raises(SettingError, match="index keys of 128"):
        resolve({"device": "cuda"}, shape, machine())


def test_windows_count_towards_the_running_requests(read):
    asked = {
        "max_total_tokens": 10 * 43 * 64,
        "context_length": 64,
        "speculative_algorithm": "NONE",
    }
    settings, _ = resolve(asked, read(DEEPSEEK), Hardware(2**40))
    assert settings.max_running_requests == 10
    assert "42 pages for its 17.0 MiB" in settings.origins["max_running_requests"].reason


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (GLM, {"n_group": 8}, "n_group"),
        (GLM, {"q_lora_rank": None}, "q_lora_rank"),
        (GLM, {"kv_lora_rank": 500}, "kv_lora_rank"),
        (GLM, {"scoring_func": "softmax"}, "scoring_func"),
        (GLM, {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        (GLM, {"indexer_types": ["shared"] * 78}, "gives layer 0 no indexer"),
        (GLM, {"index_topk_pattern": "FS"}, "fewer than the 78"),
        (GLM, {"index_topk_pattern": "FxF" * 26}, "only F and S"),
        (GLM, {"rope_parameters": {"rope_type": "linear", "factor": 4}}, "linear"),
        (GLM, {"num_experts_per_tok": 300}, "256 experts"),
        (DEEPSEEK, {"compress_ratios": [8] * 43}, "compress_ratios"),
        (DEEPSEEK, {"compress_ratios": [4]}, "fewer than the 43"),
        (DEEPSEEK, {"layer_types": ["full_attention"] * 43}, "layer_types"),
        (DEEPSEEK, {"compress_ratios": None}, "`compress_ratios` is missing"),
        (DEEPSEEK, {"compress_rates": {"compressed_sparse_attention": 2}}, "compress_rates"),
        (DEEPSEEK, {"o_groups": 7}, "o_groups"),
        (DEEPSEEK, {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        (DEEPSEEK, {"rope_parameters": {"main": {}}}, "rope_parameters"),
        (DEEPSEEK, {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(read, config, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(config, **changes)
