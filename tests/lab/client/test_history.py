import random

import pytest

from redline.lab.client.request_format import Block
from redline.lab.client.vocabulary import Vocabulary


@pytest.mark.parametrize("tokens", [1, 4, 5, 13, 64])
def test_a_block_has_its_length_where_each_letter_is_a_token(tokens):
    speller = Vocabulary().speller(random.Random(0), ids=False, scale=5)
    text = speller.spell(Block("a", tokens))
    assert len(text) == tokens
    assert speller.spell(Block("a", 100)).startswith(text)
