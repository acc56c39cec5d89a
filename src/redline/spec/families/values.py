"""The types of a config's values, with the ranges that `msgspec.convert` checks."""

from typing import Annotated, TypeVar

import msgspec

from redline.spec.errors import CheckpointError

_T = TypeVar("_T")
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]  # fp32 holds it and its reciprocal


def required(value: _T | None, key: str) -> _T:
    if value is None:
        raise CheckpointError(f"`{key}` is missing")
    return value
