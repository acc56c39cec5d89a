import itertools

import numpy as np
import pytest

from redline.lab.bench.agents.drawn import draw_turns
from redline.spec.errors import SettingError


def drawn(agents, turns, scale=1.0, context=10**6):
    """Returns the context, new tokens, output and wait of each turn but an agent's first."""
    rows = []
    for agent in range(agents):
        held = reply = 0
        for turn in itertools.islice(draw_turns(1, agent, scale, context), turns):
            appends = turn.kept is None
            held = (held + reply) * appends + turn.prompt_tokens
            rows.append(
                (held, reply * appends + turn.blocks[-1].tokens, turn.max_tokens, turn.wait)
            )
            reply = turn.max_tokens
        del rows[-turns]
    return np.array(rows).T


def test_drawn_turns_have_the_statistics_of_the_real_ones():
    contexts, new, outputs, waits = drawn(600, 25)
    assert np.percentile(contexts, [50, 90]) == pytest.approx([105_000, 236_000], rel=0.1)
    assert [np.median(new), new.mean()] == pytest.approx([720, 4489], rel=0.1)
    assert [np.median(outputs), outputs.mean()] == pytest.approx([216, 439], rel=0.1)
    assert np.percentile(waits, [50, 90]) == pytest.approx([9, 71], rel=0.1)
    assert (new > 8000).mean() == pytest.approx(0.06, abs=0.01)
    assert 1 - new.sum() / contexts.sum() == pytest.approx(0.964, abs=0.005)


@pytest.mark.parametrize(("scale", "context"), [(1, 128_000), (1, 28_000), (0.01, 1000)])
def test_no_turn_outgrows_the_context(scale, context):
    contexts, _, outputs, _ = drawn(30, 100, scale, context)
    assert 0.95 * context < (contexts + outputs).max() <= context


def test_a_small_context_is_refused_with_a_scale_that_fits():
    with pytest.raises(SettingError, match=r"--agentic-length-scale 0\.049$"):
        next(draw_turns(1, 0, 1.0, 7372))
    assert next(draw_turns(1, 0, 0.049, 7372)).prompt_tokens < 7372
