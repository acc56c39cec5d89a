"""Gives each image its tokens in a prompt."""

from array import array
from collections.abc import Sequence
from typing import Self

import numpy as np

from redline.engine.frontend.images.loader import Picture
from redline.spec.errors import RequestError
from redline.spec.images import ImageSpan


class ImagePrompt(array):
    """Token ids, with the images that some of them stand for."""

    spans: tuple[ImageSpan, ...]
    pictures: tuple[Picture, ...]

    @classmethod
    def of(
        cls, ids: Sequence[int], token: int, pictures: Sequence[Picture], places: Sequence[int]
    ) -> Self:
        """Each picture takes the place of one `token`, whose index in `ids` is in `places`."""
        prompt, spans, done = cls("i"), [], 0
        given = array("i", ids)
        for picture, place in zip(pictures, places, strict=True):
            assert picture.grid
            prompt.extend(given[done:place])
            spans.append(ImageSpan(len(prompt), *picture.grid, picture.file.digest))
            prompt.extend(array("i", [token]) * picture.tokens)
            done = place + 1
        prompt.extend(given[done:])
        prompt.spans, prompt.pictures = tuple(spans), tuple(pictures)
        return prompt


def places_of(field: str, ids: Sequence[int], token: int, ordinals: Sequence[int]) -> list[int]:
    """The indices in `ids` of the occurrences of `token` with these ordinals, which ascend."""
    places = _find(ids, token)
    if ordinals[-1] >= len(places):
        raise RequestError(field, f"the tokenizer does not write the model's image token ({token})")
    return [places[ordinal] for ordinal in ordinals]


def with_one_token_each(
    field: str, ids: Sequence[int], token: int, pictures: Sequence[Picture]
) -> Sequence[int]:
    """A caller's own prompt has one `token` for each image, or all that a processor gave it."""
    places, counts = _find(ids, token), [picture.tokens for picture in pictures]
    if len(places) == len(pictures):
        return ids
    if len(places) == sum(counts):
        runs = np.split(np.array(places), np.cumsum(counts)[:-1])
        if all(run[-1] - run[0] == len(run) - 1 for run in runs):
            return np.delete(np.asarray(ids), np.concatenate([run[1:] for run in runs])).tolist()
    raise RequestError(
        field,
        f"has the image token ({token}) {len(places)} times, for {len(pictures)} images; it must "
        "stand once for each",
    )


def _find(ids: Sequence[int], token: int) -> list[int]:
    return np.flatnonzero(np.asarray(ids, np.int32) == token).tolist()
