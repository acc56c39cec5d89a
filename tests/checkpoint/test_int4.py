"""Reading INT4 modules: any share of them, in every layout, and those that must be refused."""

import random

import pytest
import torch
from safetensors.torch import save_file

from redline.checkpoint.shards import list_tensors
from redline.checkpoint.slicing import take_shard
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec
from tests.checkpoint.int4_layouts import LAYOUTS, encode

ROWS, COLUMNS = 40, 448
SPEC = MatrixSpec(("a", "b"), ROWS, COLUMNS, "experts")


def weights_of(seed, rows=ROWS, columns=COLUMNS):
    """Groups differ in size and in mean, so a wrong scale or zero point shows."""
    generator = torch.Generator().manual_seed(seed)
    means, sizes = torch.randn(2, rows, columns // 32, generator=generator).repeat_interleave(32, 2)
    return (torch.randn(rows, columns, generator=generator) + 2 * means) * sizes.exp() / 50


def stored(folder, states, gptq_v2=False):
    modules = zip("ab", states, strict=False)
    tensors = {f"{m}.{n}": t.contiguous().clone() for m, state in modules for n, t in state.items()}
    save_file(tensors, folder / "model.safetensors")
    return StoredWeights(WeightIndex(list_tensors(folder)), torch.device("cpu"), gptq_v2)


@pytest.mark.parametrize(("group", "symmetric"), [(32, True), (64, False), (128, False)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_share_is_that_part_of_the_librarys_values(tmp_path, layout, group, symmetric):
    states, decoded = zip(
        *(encode(weights_of(seed), layout, group, symmetric) for seed in (0, 1)), strict=True
    )
    weights, draw = stored(tmp_path, states, layout == "gptq_v2"), random.Random(0)
    whole, decoded = weights.matrix(SPEC), torch.stack(decoded)
    assert torch.equal(whole.dequantize(), decoded)

    def span(size, step):
        return range(*sorted(draw.sample(range(0, size + 1, step), 2)))

    for step in [128, 64, 32, 1] * 3:
        rows, columns = [span(ROWS, 1) for _ in range(draw.randint(1, 3))], span(COLUMNS, step)
        cut = SPEC.sharded(*rows, columns=columns, experts=(experts := span(2, 1)))
        expected = torch.cat([decoded[list(experts)][:, list(each)] for each in rows], 1)
        for part in weights.matrix(cut), take_shard(whole, cut.shard):
            assert torch.equal(part.dequantize(), expected[..., list(columns)])
            assert step == 1 or part.format.startswith("int4")
        assert step < group or weights.matrix(cut).format == f"int4_g{group}"


def test_a_negative_scale_and_a_bias_of_zeros_are_read(tmp_path):
    """AutoRound's symmetric scales have either sign, and AutoGPTQ gives every layer a bias."""
    state, decoded = encode(weights_of(0), "gptq", 64, symmetric=True)
    state |= {"scales": -state["scales"], "bias": torch.zeros(ROWS).half()}
    assert torch.equal(stored(tmp_path, [state] * 2).matrix(SPEC).dequantize()[1], -decoded)


@pytest.mark.parametrize(
    ("layout", "name", "change", "cause"),
    [
        ("gptq", "g_idx", lambda t: t.flip(0), "b.g_idx holds groups out of order; act-order"),
        ("compressed-tensors", "weight_g_idx", lambda _: torch.zeros(COLUMNS).int(), "act-order"),
        ("gptq", "bias", lambda _: torch.ones(ROWS), "b.bias holds a bias"),
        ("awq", "scales", lambda t: t / 0, "b.scales holds an infinite or NaN scale"),
        ("awq", "qzeros", lambda _: None, "b.qzeros is missing"),
        ("awq", "qzeros", lambda t: t[1:], "b.qzeros in .* has shape"),
        ("gptq", "qweight", lambda t: t.repeat(2, 1), "b.qweight .* no 40 by 448 matrix in INT4"),
        ("gptq", "qweight", lambda t: t.short(), "b.qweight .* has type I16"),
        ("gptq", "scales", lambda t: t[:1], "groups of 32, 64 or 128"),
        ("compressed-tensors", "weight_zero_point", lambda _: None, "must share one format"),
    ],
)
def test_what_would_be_decoded_wrongly_is_named(tmp_path, layout, name, change, cause):
    good, _ = encode(weights_of(0), layout, 64)
    bad = {n: t for n, t in (good | {name: change(good.get(name))}).items() if t is not None}
    with pytest.raises(CheckpointError, match=cause):
        stored(tmp_path, [good, bad]).matrix(SPEC)
