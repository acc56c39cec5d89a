"""A synthetic tokenizer of any size, for models that have random weights and no files."""

import itertools
import string
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FIRST_WORD = 256  # the ids below it are single bytes


def write_tokenizer(folder: Path, vocab: int, marks: Sequence[str] = ()) -> None:
    """Writes a byte-level BPE: the bytes, words of ever more letters, and last the `marks`."""
    space = "\u0120"
    runs = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
    letters = itertools.islice(itertools.chain.from_iterable(runs), vocab - FIRST_WORD - len(marks))
    words = [space + "".join(each) for each in letters]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    merges = [(word[:-1], word[-1]) for word in words]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*marks])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
