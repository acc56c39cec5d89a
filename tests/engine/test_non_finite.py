"""A NaN in one request, in the real kernels: it reaches no neighbour, cache hit or next owner."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

import redline
from redline.spec.errors import EngineError
from tests.engine.test_exactness import GREEDY, SEEDED, assert_same_bits, generate, request

BAD = 300
CLEAN = {"logit_bias": {BAD: -1e9}}
PROBES = [request(70, 6, SEEDED | CLEAN, 1), request(5, 6, GREEDY | CLEAN, 2)]
SLOW = [
    pytest.param(family, {"speculative_algorithm": "NEXTN"}, marks=pytest.mark.slow, id=family)
    for family in ("qwen3_5_moe", "glm_moe_dsa", "glm5_next", "deepseek_v4")
]
SLOW += [
    pytest.param(family, {"kv_cache_dtype": "fp8_e4m3"}, marks=pytest.mark.slow, id=f"{family}-fp8")
    for family in ("llama", "glm_moe_dsa")
]


@pytest.mark.parametrize("value", ["nan", pytest.param("inf", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "settings"), [pytest.param("qwen3_moe", {}, id="plain"), *SLOW])
def test_only_the_request_that_meets_it_fails(
    tiny_model, tmp_path, device, family, settings, value
):
    folder = shutil.copytree(tiny_model(family), tmp_path / "model")
    tensors = load_file(tiny_model(family) / "model.safetensors")
    [name] = [n for n in tensors if re.search(r"(^|\.)embed(_tokens)?\.weight", n)]
    tensors[name] = tensors[name].clone()
    tensors[name][BAD] = float(value)
    save_file(tensors, folder / "model.safetensors")
    stem = PROBES[0][0]
    doomed = [
        ([*stem[:66], BAD, *stem] * 2, GREEDY),  # after a page that a probe shares
        ([BAD, *stem], GREEDY),
        (stem, GREEDY | {"logit_bias": {BAD: 1e9}}),  # its first token brings it in
    ]

    def fail(prompt, sampling):
        with pytest.raises(EngineError, match="NaN or infinity"):
            engine.generate(input_ids=prompt, sampling_params=sampling)

    with redline.Engine(folder, device=device, context_length=512, **settings) as engine:
        expected = generate(engine, PROBES, score_prompts=True)
        assert engine.flush_cache()
        # Free pages are taken last in, first out, so the probes get those that held NaN.
        for each in doomed:
            fail(*each)
            assert_same_bits(generate(engine, PROBES, score_prompts=True), expected)
        with ThreadPoolExecutor() as pool:
            failures = [pool.submit(fail, *each) for each in doomed]
            assert_same_bits(generate(engine, PROBES, score_prompts=False), expected, ["output"])
            [failure.result() for failure in failures]
        # Nobody knows where it began, so even the page before it has left the prefix cache.
        fail(*doomed[0])
        [clean] = generate(engine, PROBES[:1], score_prompts=False)
        assert clean["cached_tokens"] == 0
