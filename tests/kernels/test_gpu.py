import pytest
import torch

from redline.kernels.formats import Matrix
from redline.kernels.ops.gemm.gpu import dense_shape, expert_shape
from redline.kernels.ops.gemm.tiles import Tile, candidate_tiles
from redline.kernels.selftest.checks import CHECKS
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import FULL, Sizes, SparseCase, same_bits, worst_error
from tests.kernels.gpu_kernels import EMULATED, REAL, open_kernels

SPARSE = (
    SparseCase(1, 5, "bf16", 300, 140, tokens=12),
    SparseCase(1, 17, "fp8_e4m3", 12, 5, tokens=12),
    SparseCase(4, 9, "fp8_e4m3", 700, 130, tokens=16, window=6),
    SparseCase(1, 2, "bf16", 300, 11, tokens=12),
    SparseCase(1, 9, "fp8_e4m3", 300, 40, tokens=13, pool=4),
    SparseCase(128, 2, "bf16", 130, 0, tokens=130, window=3),
)
TINY = Sizes((1, 9, 70), 192, 64, 5, 2, ((10, 1, 64), (4, 2, 128)), 330, 4101, ((2, 4),), SPARSE)


@pytest.fixture(scope="module", params=[*EMULATED, *REAL])
def gpu(request):
    return open_kernels(request.param, request.config)


def quick_or_slow(check):
    """The slow checks mostly build more variants of kernels that other tests cover."""
    slow = check.__name__.removeprefix("check_") in (
        *("split_k_router", "split_k_output", "other_formats", "experts", "oea", "shared_expert"),
        *("kda", "sparse_attention", "attention", "moe_variants", "gated_residual", "block_index"),
        *("picked_attention", "fp8_prompts"),
    )
    return pytest.param(check, id=check.__name__, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("check", list(map(quick_or_slow, CHECKS)))
def test_kernels_match_their_references_with_the_same_bits_in_any_batch(gpu, check):
    sizes = FULL if gpu.device.type == "cuda" else TINY
    if gpu.device.type == "cuda":
        with gpu.runtime.dry_run():  # compiles in parallel
            list(check(gpu, Inputs(gpu.device), sizes))
    results = list(check(gpu, Inputs(gpu.device), sizes))
    assert results
    assert [result for result in results if not result.passed] == []


def layer_with_tiles(gpu, form, tokens, hidden, width, experts):
    """A dense layer and an MoE layer, by the `GemmShape`s that they launch."""
    inputs = Inputs(gpu.device)
    dense = gpu.pack([inputs.matrix(form, 5 * 32, hidden)])
    up = gpu.pack([inputs.matrix(form, width, hidden, experts) for _ in range(2)], gated=True)
    down = gpu.pack([inputs.matrix(form, hidden, width, experts)])
    x, count = inputs.normal(tokens, hidden), inputs.ints([tokens])
    routing = gpu.route(inputs.normal(tokens, experts).float(), 2, True, count)
    runs = {dense_shape(dense, tokens): lambda: gpu.gemm(x, dense, count)}
    for weights in up, down:
        runs[expert_shape(weights, routing)] = lambda: gpu.experts(x, up, down, routing).values
    return runs


@pytest.mark.parametrize(
    ("form", "tokens"),
    [
        ("fp8", 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("nvfp4", 13), ("bf16", 40)]),
    ],
)
def test_no_tile_changes_a_bit(gpu, form, tokens, monkeypatch):
    real = gpu.device.type == "cuda"
    if not real and not gpu.runtime.card.has_wgmma:
        pytest.skip("the other emulated card has all these tiles")
    runs = layer_with_tiles(gpu, form, tokens, *((2048, 768, 64) if real else (256, 128, 3)))
    for product, run in runs.items():
        expected = run()
        kinds = {
            (tile.wgmma, tile.turns, tile.tiles, real and tile.warps): tile
            for tile in sorted(candidate_tiles(product, gpu.runtime.card))
        }
        odd = min(kinds.values())._replace(warps=3, turns=1, block_k=64, stages=3, pace=2300)
        tiles = [*kinds.values(), *[odd] * (odd.tokens <= 32)]
        with gpu.runtime.dry_run():
            for tile in tiles:
                gpu.runtime.launch(tile.build(product), 0)
        for tile in tiles:
            monkeypatch.setitem(gpu.gemms.tiles, product, tile)
            assert same_bits(run(), expected), (product, tile)


def test_free_order_is_close_but_not_exact(gpu, monkeypatch):
    inputs = Inputs(gpu.device)
    weights, x = gpu.pack([inputs.matrix("fp8", 64, 512)]), inputs.normal(2, 512)
    tile = Tile(False, 1, 1, 2, 64, stages=4, blocks=1, turns=2)
    monkeypatch.setitem(gpu.gemms.tiles, dense_shape(weights, 2, fp32=True), tile)
    exact = gpu.gemm(x, weights, inputs.ints([2]), fp32=True)
    monkeypatch.setattr(gpu.gemms, "free_order", True)
    assert 0 < worst_error(gpu.gemm(x, weights, inputs.ints([2]), fp32=True), exact) < 1e-5


@pytest.mark.parametrize("form", ["fp8", "nvfp4", "mxfp4"])
def test_every_code_and_scale_is_decoded_exactly(gpu, form):
    codes = torch.arange(256, dtype=torch.uint8)
    numbers = torch.where(codes & 0x7F == 0x7F, 0, codes).view(torch.float8_e4m3fn)
    nibbles = (codes[:32] * 9 + codes[:128, None])[None]
    matrix = {
        "fp8": Matrix(form, numbers.view(1, 4, 64), torch.tensor([[[2.0**-9]]])),
        "nvfp4": Matrix(form, nibbles, numbers[:128, None].expand(1, -1, 4), torch.tensor([0.25])),
        "mxfp4": Matrix(form, nibbles, (codes[:128, None] // 2 + 90).expand(1, -1, 2)),
    }[form].to(gpu.device)
    x, count = torch.eye(64, device=gpu.device).bfloat16(), Inputs(gpu.device).ints([64])
    actual = gpu.gemm(x, gpu.pack([matrix]), count, fp32=True)
    assert torch.equal(actual, matrix.dequantize()[0].T)
