import pytest
import torch

from redline.kernels.formats import Matrix
from redline.kernels.ops.gemm import reference
from redline.kernels.ops.norm.gpu import sum_block_output
from redline.kernels.selftest.results import worst_error
from tests import real_weights
from tests.api.served import Served
from tests.kernels.gpu_kernels import open_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.hub]


@pytest.fixture
def root(pytestconfig):
    return pytestconfig.cache.mkdir("real-weights")


def test_a_quantized_model_chats_over_http(root):
    flags = "--device", "cuda", "--max-total-tokens", "8192"
    with Served(real_weights.smollm_nvfp4(root), *flags) as server:
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"messages": [question], "temperature": 0, "max_tokens": 40}
        reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        server.read_until("Prefill batch")
    answer = reply["choices"][0]["message"]["content"]
    print(answer)
    assert "Paris" in answer
    assert "cuda graph: True" in server.log


@pytest.mark.parametrize(("form", "rounding_error"), [("fp8", 0.06), ("nvfp4", 0.2)])
def test_a_real_expert_layer_matches_the_reference(root, pytestconfig, form, rounding_error):
    kernels = open_kernels("cuda", pytestconfig)
    matrices, signals = real_weights.granite_layer(root, form)
    gate, up, down = (matrix.to(kernels.device) for matrix in matrices)
    x, count = signals["x"].cuda().bfloat16(), torch.tensor([len(signals["x"])]).int().cuda()

    router = kernels.pack([Matrix("bf16", signals["router"][None])])
    routing = kernels.route(kernels.gemm(x, router, count, fp32=True), 8, True, count)
    branch = kernels.experts(x, kernels.pack([gate, up], gated=True), kernels.pack([down]), routing)
    error = worst_error(branch.values, reference.experts(x, gate, up, down, routing.ids))
    y = sum_block_output(kernels.runtime, branch, count).float().cpu()
    against_unquantized = ((y - signals["y"]).norm(dim=1) / signals["y"].norm(dim=1)).median()
    print(f"{form}: worst row {error:.4f}; against unquantized, median {against_unquantized:.4f}")
    assert error < 0.01
    assert against_unquantized < rounding_error
