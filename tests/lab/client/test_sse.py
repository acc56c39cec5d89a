import itertools
import random

import pytest

from redline.lab.client.sse import data_fields

STREAM = ': ping\n\nevent: x\r\ndata: {"a": "\u2028"}\r\n\r\ndata:2\n\ndata: [DONE]\n\ndata: cut'


@pytest.mark.parametrize("seed", range(10))
def test_the_fields_are_the_same_however_the_bytes_are_cut(seed):
    data, pending = STREAM.encode(), bytearray()
    cuts = [0, *sorted(random.Random(seed).sample(range(len(data)), 5 * seed)), len(data)]
    fields = [x for a, b in itertools.pairwise(cuts) for x in data_fields(pending, data[a:b])]
    assert fields == ['{"a": "\u2028"}'.encode(), b"2", b"[DONE]"]
