import dataclasses

import pytest
import torch

from redline.kernels.ops.embedding import reference
from redline.spec.step import FEEDBACK, SAMPLE
from tests.kernels import cases


@pytest.mark.parametrize("width", [40, 576])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embedding_takes_feedback_and_notes_history(kernels, width, dtype):
    table = cases.floats(kernels, 0, 99, width).to(dtype)

    def fresh_batch():
        tables = cases.tables(kernels, 3, 128)
        tables.last_tokens.copy_(cases.ints(kernels, [5, 6, 7]))
        spans = [(2, 70, 1), (0, 9, 1), (1, 62, 4)]
        return cases.batch(kernels, tables, spans, [FEEDBACK, FEEDBACK, 98, 0, 41, 41])

    actual, expected = fresh_batch(), fresh_batch()
    residual = kernels.embed(table, 12.0, actual)
    cases.assert_same_bits(residual, reference.embed(table, 12.0, expected))
    cases.assert_same_bits(actual.tables.history, expected.tables.history)
    assert actual.tables.history.view(-1)[actual.slots].tolist() == [7, 5, 98, 0, 41, 41]


def test_gather_takes_the_rows_that_are_read(kernels):
    x = cases.activations(kernels, 0, 9, 40)
    reads = cases.reads(kernels, [0, 1, 1], [0, 0, 0], [SAMPLE] * 3)
    reads = dataclasses.replace(reads, tokens=cases.ints(kernels, [8, 2, 2]))
    cases.assert_same_bits(kernels.gather(x, reads), x[[8, 2, 2]])
