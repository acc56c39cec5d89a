"""`--prompt-activations fp8`, against transformers with compressed-tensors' rounding."""

import pytest
import torch

import redline
from tests.checkpoint.folders import quantize, read_tensors, rewrite
from tests.checkpoint.libraries import decode_modules
from tests.engine.test_exactness import GREEDY, generate, request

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
