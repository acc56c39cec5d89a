"""A model's layers tell the kernels which operations they will call."""

import pytest

from redline import Engine
from redline.kernels.jit.compiler import Kernel
from redline.kernels.jit.threads import ThreadTeam


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "glm_moe_dsa", "glm5_next", "deepseek_v4"],
)
def test_a_cpu_start_compiles_exactly_the_kernels_that_its_model_runs(
    tiny_model, monkeypatch, family
):
    compiled, ran = set(), set()
    compile, run = Kernel.compile, ThreadTeam.run
    monkeypatch.setattr(Kernel, "compile", lambda self: (compiled.add(self), compile(self)))
    monkeypatch.setattr(
        ThreadTeam, "run", lambda self, kernel, *job: (ran.add(kernel), run(self, kernel, *job))
    )
    with Engine(tiny_model(family), device="cpu") as engine:
        at_start = set(compiled)
        enough_for_drafts = {"max_new_tokens": 8, "ignore_eos": True}
        engine.generate(input_ids=list(range(70)), sampling_params=enough_for_drafts)
    assert at_start == compiled == ran
