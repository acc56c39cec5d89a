"""The `comparison` field of a record, from which a verdict can be computed again later."""

import uuid
from typing import Annotated

import msgspec

from redline.lab.compare.criteria import MAX_SIDES, Criteria
from redline.lab.errors import FileError
from redline.lab.records import RunRecord
from redline.spec.errors import SettingError


class Stamp(msgspec.Struct, frozen=True, kw_only=True):
    """Says which comparison, side and round a run belongs to. The fields are stored keys."""

    id: str
    side: Annotated[int, msgspec.Meta(ge=0, lt=MAX_SIDES)]  # 0 is A
    label: str
    round: str | None = None  # runs of one round were made back to back, on the same prompts
    launch: dict[str, str | bool] = {}  # the parts of the command that started the server
    criteria: Criteria = Criteria()


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def stamped(run: RunRecord, stamp: Stamp) -> RunRecord:
    return msgspec.structs.replace(run, comparison=msgspec.to_builtins(stamp))


def stamp_of(run: RunRecord) -> Stamp | None:
    try:
        return msgspec.convert(run.comparison, Stamp, strict=False) if run.comparison else None
    except (msgspec.ValidationError, SettingError) as error:
        raise FileError(f"a run's `comparison` is damaged: {error}") from None
