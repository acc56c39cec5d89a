from pathlib import Path

import msgspec
import pytest
import torch

from redline.checkpoint.dummy import DummyWeights
from redline.kernels.cpu import CpuKernels
from redline.models.load import load_model
from redline.spec.layers.weights import MatrixSpec
from redline.spec.model_config import shape_of
from tests.models.scoring import cpu_kernels, score

FORMATS = ["bf16", "fp8", "nvfp4"]
DEEP = shape_of({
    "model_type": "qwen3_moe", "vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 48,
    "max_position_embeddings": 4096, "num_attention_heads": 2, "num_key_value_heads": 1,
    "head_dim": 64, "rope_theta": 1e6, "num_experts": 16, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "norm_topk_prob": True,
})  # fmt: skip
SHALLOW = msgspec.structs.replace(DEEP, layers=DEEP.layers[:2])


class RoutingLog(CpuKernels):
    def __init__(self):
        super().__init__(threads=1)
        self.chosen = []

    def route(self, *args):
        routing = super().route(*args)
        self.chosen.append(routing.ids.clone())
        return routing


def in_format(shape, format):
    return msgspec.structs.replace(shape, attention_format=format, expert_format=format)


def dummy(shape, kernels=None, seed=0):
    kernels = kernels or cpu_kernels()
    return load_model(Path("absent"), shape, kernels, context=64, dummy=True, seed=seed)


def random_prompts(count, length):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(DEEP.vocab, (count, length), generator=generator).tolist()


@pytest.mark.parametrize("format", FORMATS)
def test_matrices_have_the_declared_format_and_keep_their_inputs_size(device, format):
    weights = DummyWeights(in_format(DEEP, format), torch.device(device), seed=0)
    matrix = weights.matrix(MatrixSpec(("a", "b"), 200, 576, "experts"))
    assert (matrix.format, matrix.shape) == (format, (2, 200, 576))
    assert matrix.values.device.type == device
    values = matrix.dequantize() * 576**0.5
    assert float(values.std()) == pytest.approx(1, abs=0.05)
    assert float(values.mean()) == pytest.approx(0, abs=0.01)
    assert weights.matrix(MatrixSpec(("c",), 16, 256, "router")).format == "bf16"


@pytest.mark.parametrize("format", FORMATS)
def test_routing_stays_even_and_token_dependent_through_48_layers(format):
    shape, kernels = in_format(DEEP, format), RoutingLog()
    assert score(dummy(shape, kernels), shape, random_prompts(16, 32)).isfinite().all()
    assert len(kernels.chosen) == 48
    for ids in kernels.chosen:
        load = ids.flatten().bincount(minlength=16) / (ids.numel() / 16)
        assert load.min() > 0.4 and load.max() < 1.8
        assert len(ids[:32].unique()) >= 12  # within one request too


@pytest.mark.parametrize("tied", [False, True])
def test_greedy_decoding_does_not_collapse(tied):
    multipliers = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_divisor": 6.0}
    shape = msgspec.structs.replace(SHALLOW, tied_head=True, **multipliers) if tied else SHALLOW
    model, prompts = dummy(shape), random_prompts(8, 4)
    for _ in range(16):
        best = score(model, shape, prompts)[:, -1].argmax(-1).tolist()
        prompts = [[*prompt, token] for prompt, token in zip(prompts, best, strict=True)]
    assert len({token for prompt in prompts for token in prompt[4:]}) > 0.85 * 8 * 16


def test_the_seed_decides_the_weights():
    first, again, other = (
        score(dummy(SHALLOW, seed=seed), SHALLOW, random_prompts(1, 4)) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
