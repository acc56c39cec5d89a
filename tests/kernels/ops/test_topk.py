"""The indexer's choice, on scores that take each of its ways: few, many, bunched and tied."""

import pytest
import torch

from redline.kernels.ops.indexer.gpu import Scores, launch_topk
from tests.kernels.gpu_kernels import open_kernels

KINDS = {
    "even": lambda noise, at: noise,
    "close": lambda noise, at: 2**30 + noise % 3000,
    "tied": lambda noise, at: 2**29 * (1 + noise % 3),
    "equal": lambda noise, at: 2**30 + 0 * noise,
    "least": lambda noise, at: 1 + noise % 2,
    "rising": lambda noise, at: 2**20 + at * 4096,
    "samples best": lambda noise, at: noise // 2 + 1 + 2**30 * (at % 32 == 0),
    "samples worst": lambda noise, at: noise // 2 + 1 + 2**30 * (at % 32 != 0),
    "bunched": lambda noise, at: noise[at // 8] // 2 + noise % 50 + 1,
}


@pytest.mark.parametrize(
    ("card", "most", "lengths"),
    [
        ("emulated", 9, (37, 400)),
        pytest.param("emulated", 9, (9, 10, 36, 90, 91, 9001), marks=pytest.mark.slow),
        pytest.param("emulated", 2048, (2049, 20_000, 70_001), marks=pytest.mark.slow),
        pytest.param("cuda", 512, (513, 2049, 5121, 32_000, 2**18), marks=pytest.mark.gpu),
        pytest.param("cuda", 2048, (4096, 8193, 20_481, 128_000, 200_001), marks=pytest.mark.gpu),
        pytest.param("cuda", 5000, (8000, 9000, 60_000), marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("at_once", [1, 100])
def test_the_best_are_picked_and_a_tie_goes_to_the_earlier(
    card, most, lengths, at_once, pytestconfig
):
    kernels, pitch = open_kernels(card, pytestconfig), max(lengths) + -max(lengths) % 32
    at, generator = torch.arange(pitch), torch.Generator().manual_seed(most)
    cases = [(kind, length) for kind in KINDS for length in lengths]
    noise = torch.randint(1, 2**31, (len(cases), pitch), generator=generator)
    scores = torch.stack(
        [
            KINDS[kind](row, at) * (at < length)
            for row, (kind, length) in zip(noise, cases, strict=True)
        ]
    )
    given = torch.tensor([len(cases)]), torch.tensor([n - 1 for _, n in cases])
    count, positions = (each.int().to(kernels.device) for each in given)
    picks = count.new_zeros(len(cases), most)
    for first in range(0, len(cases), at_once):
        own = scores[first : first + at_once]
        buffers = Scores.empty(count, len(own), pitch)
        samples = own[:, :: 2**buffers.shift]
        buffers.samples[:, : samples.shape[1]] = samples
        buffers.all.copy_(own), buffers.arrivals.zero_()
        launch_topk(kernels.runtime, buffers, (first, len(own), pitch), count, positions, picks, 1)
    expected = scores.sort(descending=True, stable=True).indices[:, :most].sort().values
    wrong = (picks.cpu() != expected).any(1).tolist()
    assert [case for case, bad in zip(cases, wrong, strict=True) if bad] == []
