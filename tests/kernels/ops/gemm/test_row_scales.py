"""INT4 and per-channel FP8, in which every row has scales of its own."""

import pytest
import torch

from redline.kernels.formats import Matrix, pack_nibbles
from redline.kernels.ops.gemm import reference
from redline.kernels.ops.gemm.packing import PIECE_BYTES
from redline.kernels.ops.gemm.table import load_tiles
from redline.kernels.ops.gemm.tiles import candidate_tiles, default_tile, untuned_tile
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, same_bits, worst_error
from redline.spec.layers.weights import Groups
from redline.spec.weight_formats import FORMATS, INT4_FORMATS
from tests.kernels import cases
from tests.kernels.cards import ARCHITECTURES, H100
from tests.kernels.gpu_kernels import EMULATED, REAL, open_kernels
from tests.kernels.test_gpu import layer_with_tiles

ROW_SCALED = ["fp8_channel", *INT4_FORMATS.values()]
each_format = pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[pytest.mark.slow] * (f != "int4_g128")) for f in ROW_SCALED]
)


@pytest.fixture(scope="module", params=[*EMULATED, *REAL])
def gpu(request):
    return open_kernels(request.param, request.config)


def every_code(form, rows, columns, seed):
    """Each code meets each zero point, and scales are of either sign, zero, large and small."""
    inputs, blocks = Inputs(torch.device("cpu"), seed), FORMATS[form].scale_shape(rows, columns)
    scales = inputs.around_one(1, *blocks) * (inputs.below(28, 1, *blocks) - 20.0).exp2()
    codes = (torch.arange(rows)[:, None] + 7 * torch.arange(columns))[None].to(torch.uint8)
    if form == "fp8_channel":
        numbers = torch.where(codes & 0x7F == 0x7F, 0, codes).view(torch.float8_e4m3fn)
        return Matrix(form, numbers, scales)
    scales = (scales * (inputs.below(3, 1, *blocks) - 1)).bfloat16().float()
    zero_points = inputs.below(16, 1, *blocks, dtype=torch.uint8)
    return Matrix(form, pack_nibbles(codes & 15), scales, zero_points=zero_points)


@each_format
def test_a_gpu_decodes_every_code_exactly_in_parts_of_any_height(gpu, form):
    """An INT4 weight is rounded to bf16, and an FP8 row's sum is scaled in fp32."""
    parts = [every_code(form, rows, 256, rows).to(gpu.device) for rows in (75, 6, 30)]
    x, count = torch.eye(256, device=gpu.device).bfloat16(), Inputs(gpu.device).ints([256])
    expected = torch.cat([part.dequantize()[0] for part in parts]).T
    expected = expected if form == "fp8_channel" else expected.bfloat16().float()
    assert torch.equal(gpu.gemm(x, gpu.pack(parts), count, fp32=True), expected)


@each_format
def test_a_cpu_decodes_every_code_exactly(kernels, form):
    if kernels.device.type != "cpu":
        pytest.skip("a GPU rounds the weights")
    part, x = every_code(form, 75, 256, 0), torch.eye(256)
    weights = kernels.pack([part])
    for tokens in 1, 4, 256:  # these take the paired, the plain and the expanding loop
        actual = kernels.gemm(x[-tokens:], weights, cases.count(kernels, x[-tokens:]))
        assert torch.equal(actual, part.dequantize()[0].T[-tokens:])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8_channel", "int4_g128"])
def test_a_batched_gemm_and_split_k_take_each_rows_scales(gpu, form):
    inputs = Inputs(gpu.device)
    stack, x = inputs.matrix(form, 96, 256).grouped(Groups(3)), inputs.normal(5, 3, 256)
    expected = torch.cat([reference.gemm(x[:, e], [stack], expert=e) for e in range(3)], 1)
    count = inputs.ints([5])
    assert stack.format == form
    assert (
        worst_error(gpu.batched_gemm(x.flatten(1), gpu.pack([stack]), count), expected) < BF16_ERROR
    )
    for k in 3328, 8192:  # a quarter of the first is no whole number of groups
        wide, x = inputs.matrix(form, 64, k), inputs.normal(5, k)
        weights, expected = gpu.pack([wide]), reference.gemm(x, [wide])
        output = gpu.sum_block_output(gpu.gemm_block_output(x, weights, count), count)
        assert worst_error(output, expected) < BF16_ERROR
        assert worst_error(gpu.router_logits(x, weights, count).sum(2), expected) < BF16_ERROR


@pytest.mark.slow
@pytest.mark.parametrize(("form", "tokens"), list(zip(ROW_SCALED, (40, 1, 40, 13), strict=True)))
def test_no_tile_changes_a_bit(gpu, form, tokens, monkeypatch):
    sizes = (2048, 768, 64) if gpu.device.type == "cuda" else (512, 128, 3)
    for gemm, run in layer_with_tiles(gpu, form, tokens, *sizes).items():
        expected, tiles = run(), sorted(candidate_tiles(gemm, gpu.runtime.card))
        for tile in {(tile.wgmma, tile.turns, tile.tiles): tile for tile in tiles}.values():
            monkeypatch.setitem(gpu.gemms.tiles, gemm, tile)
            assert same_bits(run(), expected), (gemm, tile)


@pytest.mark.parametrize("form", ROW_SCALED)
def test_a_piece_has_the_bytes_that_a_plan_counts(form):
    assert PIECE_BYTES[form] == pytest.approx(16 * 32 * FORMATS[form].bytes_per_weight)


def test_int4_takes_the_tiles_tuned_for_nvfp4_where_they_hold_whole_groups():
    tuned = {gemm: tile for gemm, tile in load_tiles(H100).items() if gemm.format == "nvfp4"}
    assert {tile.block_k for tile in tuned.values()} > {64, 128}
    for gemm, tile in tuned.items():
        assert untuned_tile(gemm._replace(format="int4_g32"), H100, tuned) == tile
        if gemm.k % 128 == 0:
            gemm = gemm._replace(format="int4_g128")
            assert (untuned_tile(gemm, H100, tuned) == tile) == (tile.block_k > 64)
            assert all(default_tile(gemm, card).fits(gemm, card) for card in ARCHITECTURES.values())
