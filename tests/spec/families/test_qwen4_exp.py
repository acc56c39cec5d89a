"""Qwen3.8-Flash-Next's config, its cache, and its n-gram table in the host's budget."""

import dataclasses
import json

import msgspec
import pytest

from benchmarks.harness.shapes import QWEN_FLASH, random_shape, write_config
from redline.spec.cost import memory
from redline.spec.cost.floor import step_costs
from redline.spec.errors import CheckpointError
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.resolve import resolve
from redline.spec.shape import ModelShape
from redline.spec.sharding import tensor_share
from tests.spec.settings.test_resolve import machine


@pytest.fixture
def read(tmp_path):
    write_config(tmp_path, "nvfp4", QWEN_FLASH)
    return lambda **overrides: read_shape(tmp_path, overrides)


def test_the_benchmarked_shape_is_the_published_one(shared_configs, read):
    published = read_shape(shared_configs / QWEN_FLASH)
    ours = read(quantization_config=None, eos_token_id=248044)
    assert (ours.layers, ours.draft) == (published.layers, published.draft)
    assert ours.hyper_connections == published.hyper_connections and not ours.gpu_obstacle


def test_the_sizes_follow_from_the_config(read):
    shape = read()
    table = shape.layers[1].ngram.table("")
    assert (table.rows, table.width) == (320_001_536, 160)  # 128 shards of 2,500,012 rows
    assert shape.table_bytes == 2 * read(ple_embedding_dtype="float8_e4m3fn").table_bytes
    assert memory.declared_weight_bytes(shape) < 80e9
    assert memory.cache_bytes_per_token(shape, "bf16") == 25 * 1024
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(shape), type=ModelShape) == shape


def test_attention_reads_no_more_keys_beyond_the_budget(read):
    short, long = (step_costs(read(), 1, 1, context) for context in (4096, 100_000))
    assert short["attention"] == long["attention"]
    assert long["attention"].bytes == 12 * 2048 * 2 * 2 * 256 * 2
    assert long["indexer"].bytes == 12 * 25_000 * 128 * 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("dtype", ["bf16", "fp8_e4m3", "float32"])
@pytest.mark.parametrize("index_dim", [128, 256])
def test_index_keys_never_widen_a_chunk_or_overlap(read, ranks, dtype, index_dim):
    share = tensor_share(read(indexer_head_dim=index_dim), ParallelConfig(ranks))
    layout, taken = share.cache_layout(dtype), set()
    for layer in filter(lambda layer: layer.planes, layout.layers):
        assert layer.planes == (layout.chunk_bytes,) * 2
        assert layout.chunks + layer.pool_chunk >= 24
        assert layer.keys.offset + 16 * layer.keys.format.nbytes <= layout.chunk_bytes
        taken.add((layer.pool_chunk, layer.keys.offset))
    assert len(taken) == 12


def test_the_host_cache_leaves_room_for_the_table():
    shape = random_shape("nvfp4", QWEN_FLASH)
    hardware = machine(95 << 30)
    hardware = dataclasses.replace(hardware, free_memory=shape.table_bytes + 20 * 10**9)
    real, dummy = (
        resolve({"model_path": "m", "load_format": each}, shape, hardware)[0].hicache_size
        for each in ("auto", "dummy")
    )
    assert real == pytest.approx(10, abs=0.01) and dummy > 60


def test_qwen4_moe_has_defaults_for_its_indexer(tmp_path, read):
    config = json.loads((tmp_path / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.startswith("indexer")}
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": []}))
    with pytest.raises(CheckpointError, match="`indexer_n_heads` is missing"):
        read()
    shape = read(model_type="qwen4_moe")
    assert (shape.layers[3].attention.indexer.dim, shape.gpu_obstacle) == (256, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio 3 must divide"),
        ({"indexer_budget": 2047}, "must divide indexer_budget"),
        ({"indexer_head_dim": 32}, "indexer_head_dim 32"),
        ({"hc_count": 1}, "hc_count"),
        ({"output_gate_type": "tanh"}, "output_gate_type"),
        ({"ple_layer_ids": [49]}, "ple_layer_ids must be from 1 to 48"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids"),
        ({"ple_embed_dim": 100}, "do not divide ple_embed_dim"),
        ({"heads_per_ngram": 160}, "more than 256 n-gram heads"),
        ({"hidden_size": 4096}, "hidden_size must be under"),
        ({"eos_token_id": []}, "`eos_token_id` is missing"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(read, change, message):
    with pytest.raises(CheckpointError, match=message):
        read(**change)
