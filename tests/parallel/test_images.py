"""Images with several ranks, in real processes on gloo."""

import pytest

import redline
from redline.spec.parallel import ParallelConfig
from tests.engine.test_exactness import assert_same_bits
from tests.engine.test_images import (
    COMMON,
    PROBES,
    SEVERAL,
    SHORT,
    assert_transformers,
    crowd,
    generate,
    one_by_one,
)
from tests.pictures import SEEING

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("zygote", "full_depth")]

LAYOUTS = [
    ParallelConfig(tp=2),
    ParallelConfig(pp=2),
    ParallelConfig(dp=2),
    ParallelConfig(tp=2, dp=2, dp_attention=True),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_logprobs_are_transformers_and_a_crowd_changes_no_bit(tiny_model, layout):
    folder, probes = tiny_model(SEEING, "--divisible"), [PROBES[1], PROBES[3]]
    settings = COMMON | layout.settings | {"dtype": "float32", "chunked_prefill_size": 128}
    with redline.Engine(folder, speculative_algorithm="NEXTN", **settings) as engine:
        [reply] = generate(engine, [(*SEVERAL, SHORT)], score_prompts=True)
        assert_transformers(folder, SEVERAL, reply)
        alone = one_by_one(engine, probes, score_prompts=True)
        assert_same_bits(
            generate(engine, [*crowd(4), *probes * 2], score_prompts=True)[4:], alone * 2
        )
        warm = one_by_one(engine, probes)
    assert warm[0]["cached_tokens"] == 512
    assert_same_bits(warm, alone, ["output"])
