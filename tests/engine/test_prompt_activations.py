"""`--prompt-activations fp8`, against transformers, and in a GPU's mixed steps."""

import pytest
import torch
from msgspec.structs import replace

import redline
from redline.models.load import load_model
from redline.spec.model_config import read_shape
from redline.spec.phases import Phases
from redline.spec.sampling import Sampling
from redline.spec.step import Admission, SpanKind
from redline.worker.config import WorkerConfig
from tests.checkpoint.folders import quantize, read_tensors, rewrite
from tests.checkpoint.libraries import decode_modules
from tests.engine.test_exactness import GREEDY, generate, request
from tests.kernels.gpu_kernels import REAL, open_kernels
from tests.worker.gpu.nan_cache import NanCacheWorker
from tests.worker.gpu.test_worker import step

DECODE, REPLAY, PREFILL = SpanKind
PROMPT_TOKENS = 3


def round_prompt_inputs(model):
    """Rounds the prompt's part of each projection's input, as the FP8_BLOCK scheme says."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    scheme = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).input_activations

    def hook(module, inputs):
        prompt, generated = inputs[0].tensor_split([PROMPT_TOKENS], dim=1)
        scales = compute_dynamic_scales_and_zp(prompt, scheme, module)
        return torch.cat([fake_quantize(prompt, *scales, scheme), generated], 1)

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(hook)


@pytest.mark.slow
def test_prompt_tokens_are_rounded_and_generated_ones_are_not(tiny_model, tmp_path):
    from tests.make_tiny import load_reference

    pytest.importorskip("compressed_tensors")
    source = tiny_model("llama")
    folder = quantize(source, tmp_path / "fp8", "fp8")
    settings = {"device": "cpu", "dtype": "float32", "prompt_activations": "fp8"}
    requests = [request(PROMPT_TOKENS, 4, GREEDY, seed) for seed in range(15)]
    with redline.Engine(folder, context_length=128, max_running_requests=4, **settings) as engine:
        replies = generate(engine, requests, score_prompts=True)
    entries = [each["input_token_logprobs"][1:] + each["output_token_logprobs"] for each in replies]
    ours, ids = (torch.tensor([[entry[i] for entry in row] for row in entries]) for i in range(2))
    inputs = torch.cat([torch.tensor([prompt[:1] for prompt, _ in requests]), ids[:, :-1]], 1)
    decoded = rewrite(source, tmp_path / "decoded", decode_modules(read_tensors(folder)))
    model = load_reference("llama", decoded)

    @torch.no_grad()
    def typical_error():
        """In a few requests, fp32's own rounding moves a value to the next e4m3 number."""
        logprobs = model(inputs).logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
        return (logprobs - ours).abs().amax(1).median()

    assert typical_error() > 0.02
    round_prompt_inputs(model)
    assert typical_error() < 1e-4


@pytest.mark.parametrize("name", [pytest.param("emulated", marks=pytest.mark.slow), *REAL])
def test_on_a_gpu_a_token_gets_the_bits_of_its_kind_in_any_step(name, tiny_model, pytestconfig):
    folder, prompt, output = tiny_model("qwen3_moe"), [5, 9, 200, 31, 7], [40, 41]
    # Each row has one page, and each step reads the logprob of token 1.
    pages, admissions = (
        [(row, 0, row) for row in range(3)],
        [Admission(row, 5, Sampling()) for row in range(3)],
    )
    plan = [
        step([(0, 0, PREFILL, prompt)], [(4, 1)], pages, admissions),
        step([(0, 5, DECODE, output[:1])], [(0, 1)]),
        step([(0, 6, DECODE, output[1:])], [(0, 1)]),
        step([(1, 0, PREFILL, prompt)], [(4, 1)]),
        step(
            [(1, 5, DECODE, output[:1]), (0, 5, REPLAY, output), (2, 0, PREFILL, prompt)],
            [(0, 1), (1, 1), (2, 1), (7, 1)],
        ),
    ]

    def logprobs(fp8_prompts):
        kernels = open_kernels(name, pytestconfig)
        shape = replace(read_shape(folder).with_format("fp8"), fp8_prompts=fp8_prompts)
        sizes = {"rows": 3, "pages": 4, "context": 64, "step_tokens": 16}
        config = WorkerConfig(
            folder=folder, shape=shape, device=str(kernels.device), cache_dtype="bfloat16", **sizes
        )
        model = load_model(folder, shape, kernels, context=config.context, dummy=True)
        worker, results = NanCacheWorker(config, model, Phases()), []
        for each in plan if fp8_prompts else plan[:1]:
            worker.submit(each)
            results += worker.collect().logprobs.tolist()
        return results

    last, first, second, _, *mixed = logprobs(True)
    assert mixed == [first, first, second, last]
    assert 0 < abs(last - logprobs(False)[0]) < 0.5
