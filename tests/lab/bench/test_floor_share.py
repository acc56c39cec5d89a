import json

import pytest

from redline.lab.bench.floor_share import floor_figures
from redline.lab.bench.timeline import Timeline
from redline.lab.client.server_facts import ServerFacts
from redline.lab.client.target import Target
from redline.lab.records import GpuUse
from tests.lab.runs import simulate

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
WEIGHT_BYTES = 2 * (2 * (4 * 256 * 256 + 3 * 512 * 256) + 1024 * 256)
CACHE_BYTES = 2 * 2 * 2 * 256 * 8 * 125  # 8 streams of 100 tokens and half of 50


@pytest.fixture
def floor(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def floor(gpu=None, seen=(), path=str(tmp_path), **settings):
        facts = ServerFacts({}, settings, model_path=path)
        gpus = [GpuUse(index=0, name=name) for name in seen]
        return floor_figures(
            Timeline(simulate(32, 8, tokens=50)), Target("h", gpu=gpu), facts, gpus
        )

    return floor


def test_the_floor_is_the_time_to_read_the_weights_and_the_cache(floor):
    seconds = (WEIGHT_BYTES + CACHE_BYTES) / 1e9
    figures = floor("1,1000,1000")
    assert figures["floor_tpot_ms"] == pytest.approx(1000 * seconds)
    assert figures["floor_share"] == pytest.approx(seconds / 0.02)


def test_ranks_and_an_fp8_cache_lower_the_floor(floor):
    figures = floor("1,1000,1000", tp_size=2, kv_cache_dtype="fp8_e4m3")
    assert figures["floor_tpot_ms"] == pytest.approx((WEIGHT_BYTES + CACHE_BYTES / 2) / 2e6)


def test_the_card_may_come_from_nvml(floor):
    assert floor(seen=["NVIDIA H200"])["floor_share"] == floor("h200")["floor_share"]


def test_there_is_no_floor_for_an_unknown_card_or_model(floor):
    assert floor() == floor(seen=["Tesla T4"]) == floor("h100", path="nowhere") == {}
