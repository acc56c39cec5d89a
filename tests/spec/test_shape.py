"""One description of each layer gives the weights to load, their shares and their size."""

from collections import defaultdict

import msgspec
import numpy as np
import pytest

from redline.checkpoint.shards import list_tensors
from redline.spec.cost.memory import declared_weight_bytes
from redline.spec.layers.weights import ModelWeights
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig, RankInfo
from redline.spec.shape import ModelShape
from redline.spec.sharding import share_of

each_family = pytest.mark.parametrize(
    "family",
    [
        *("llama", "granitemoe", "qwen3_moe", "qwen3_5", "qwen3_5_moe"),
        *("glm_moe_dsa", "glm5_next", "deepseek_v4"),
    ],
)


def with_draft(folder):
    shape = read_shape(folder)
    return msgspec.structs.replace(shape, uses_draft_head=shape.draft is not None)


@each_family
def test_a_shape_is_the_same_after_its_trip_to_a_worker(tiny_model, family):
    shape = with_draft(tiny_model(family))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(shape), type=ModelShape) == shape


@each_family
def test_the_declared_size_is_that_of_the_tensors_in_the_file(tiny_model, family):
    """Small tensors count as bf16, though a checkpoint keeps a few of them in fp32."""
    shape, stored = with_draft(tiny_model(family)), 0
    for name, tensor in list_tensors(tiny_model(family)).items():
        if not name.startswith(shape.unread_prefixes):
            stored += tensor.nbytes // (1 + (tensor.dtype == "F32" and not name.endswith("_fn")))
    assert declared_weight_bytes(shape) == stored


@each_family
@pytest.mark.parametrize("ep", [1, 2])
def test_two_ranks_together_hold_every_weight_once_or_both_hold_all(tiny_model, family, ep):
    shape, held = with_draft(tiny_model(family)), defaultdict(int)
    for rank in range(2):
        share = share_of(shape, RankInfo(ParallelConfig(tp=2, ep=ep), rank))
        for spec in ModelWeights(share.weights()).matrices:
            counts = np.zeros((len(spec.modules), spec.rows, spec.columns), np.int8)
            if spec.shard:
                experts, rows, columns = spec.shard
                counts[np.ix_(experts, np.concatenate(rows), columns)] = 1
            held[spec.modules[0]] += counts + (spec.shard is None) / 2
    assert held.keys() == {spec.modules[0] for spec in ModelWeights(shape.weights()).matrices}
    assert all((counts == 1).all() for counts in held.values())
