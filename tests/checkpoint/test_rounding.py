import pytest
import torch

from redline.checkpoint.quant_methods import module_tensors
from redline.checkpoint.rounding import to_fp8, to_nvfp4
from redline.kernels.formats import E2M1_VALUES, unpack_nibbles
from tests.checkpoint import libraries

SEEDS = range(12)


def random_weight(seed):
    """Any size and magnitude, with heavy tails, and rows that differ in size."""
    generator = torch.Generator().manual_seed(seed)
    rows, groups, exponent = (
        int(torch.randint(1, n, (), generator=generator)) for n in (300, 24, 30)
    )
    weight = torch.randn(rows, 16 * groups, generator=generator) ** (1 + 2 * (seed % 2))
    return (
        weight * torch.randn(rows, 1, generator=generator).exp() * 4.0 ** (10 - exponent)
    ).bfloat16()


def nvfp4(weight):
    return to_nvfp4(weight, float(weight.abs().max()))


@pytest.mark.parametrize("seed", SEEDS)
def test_nvfp4_gives_modelopts_bytes(seed):
    weight = random_weight(seed)
    theirs = libraries.encode(weight, "modelopt")
    for name, ours in module_tensors("m", nvfp4(weight), "modelopt").items():
        expected = theirs[name.removeprefix("m.")]
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        assert torch.equal(ours.float(), expected.float())


@pytest.mark.parametrize("seed", SEEDS)
def test_nvfp4_picks_the_nearest_code(seed):
    weight = random_weight(seed).float()
    matrix = nvfp4(weight)
    steps = (matrix.scales[0].float() * matrix.global_scales).repeat_interleave(16, 1)
    nearest = (weight.abs()[..., None] / steps[..., None] - torch.tensor(E2M1_VALUES)).abs().amin(2)
    error = (matrix.dequantize()[0] - weight).abs() / steps
    assert (error <= nearest + 1e-5).all()


def test_nvfp4_ties_go_to_the_even_code():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    weight = 448 * torch.tensor([ties + [-tie for tie in ties]])
    codes = [0, 2, 2, 4, 4, 6, 6, 7]
    assert unpack_nibbles(nvfp4(weight).values)[0, 0].tolist() == codes + [8 + c for c in codes]


@pytest.mark.parametrize("seed", SEEDS)
def test_fp8_has_tight_bf16_scales_and_errs_by_half_a_step(seed):
    weight = random_weight(seed).float()
    matrix = to_fp8(weight)
    assert torch.equal(matrix.scales, matrix.scales.bfloat16().float())
    slack = matrix.scales[0] / libraries.encode(weight, "fp8")["weight_scale_inv"]
    assert slack.min() >= 1 and slack.max() <= 1 + 2**-7
    half_step = torch.maximum(weight.abs() / 16, matrix.scales.max() * 2**-10)
    assert ((matrix.dequantize()[0] - weight).abs() <= 1.001 * half_step).all()


@pytest.mark.parametrize("method", ["fp8", "modelopt", "compressed-tensors"])
@pytest.mark.parametrize("seed", SEEDS[:4])
def test_the_library_decodes_what_we_do(method, seed):
    weight = random_weight(seed)
    matrix = to_fp8(weight) if method == "fp8" else nvfp4(weight)
    decoded = libraries.decode_modules(module_tensors("m", matrix, method))["m.weight"]
    torch.testing.assert_close(decoded, matrix.dequantize()[0], rtol=1e-6, atol=0)


@pytest.mark.parametrize("method", ["fp8", "modelopt", "compressed-tensors"])
@pytest.mark.parametrize("corner", [0.0, 1e-38, 1.0, 1e30])
def test_zeros_stay_zero_beside_any_value(method, corner):
    weight = torch.zeros(130, 144)
    weight[0, 0] = corner
    matrix = to_fp8(weight) if method == "fp8" else nvfp4(weight)
    tensors = module_tensors("m", matrix, method)
    assert all(tensor.float().isfinite().all() for tensor in tensors.values())
    decoded = libraries.decode_modules(tensors)["m.weight"]
    torch.testing.assert_close(decoded, weight, rtol=0.01, atol=1e-37)
