"""Reads `image_data`, the field of /generate and `Engine.generate`."""

from typing import Any

from redline.engine.frontend import fields
from redline.engine.frontend.images.sources import Source, source_in
from redline.spec.errors import RequestError

FIELD = "image_data"


def listed_images(value: Any, batch_size: int | None) -> list[list[tuple[str, Any]]]:
    """For each prompt, its images with their fields.

    As in SGLang, a batch has one image for all its prompts, or a list with an entry for each. A
    prompt's entry is an image, a list of them, or null.
    """
    entries = [(FIELD, value)] * (batch_size or 1)
    if batch_size is not None and _is_list(value) and len(value):
        if len(value) != batch_size:
            raise RequestError(FIELD, f"has {len(value)} entries for {batch_size} prompts")
        entries = [(f"{FIELD}[{at}]", entry) for at, entry in enumerate(value)]
    return [_images_in(*entry) for entry in entries]


def sources_of(prompts: list[list[tuple[str, Any]]]) -> list[list[Source]]:
    """An image that all the prompts share is hashed once."""
    images = {id(image): image for prompt in prompts for _, image in prompt}
    sources = {key: source_in(image) for key, image in images.items()}
    return [[sources[id(image)] for _, image in prompt] for prompt in prompts]


def _images_in(field: str, value: Any) -> list[tuple[str, Any]]:
    listed = [(f"{field}[{at}]", each) for at, each in enumerate(value)] if _is_list(value) else []
    return [each for each in listed or [(field, value)] if _is_given(each[1])]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_given(value: Any) -> bool:
    return fields.is_set(value) if isinstance(value, str | list | tuple | int | None) else True
