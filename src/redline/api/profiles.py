"""Reads the body of /start_profile."""

import re
import tempfile
import time
from pathlib import Path

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.spec.messages import StartProfile
from redline.spec.settings.table import Settings

_ACTIVITIES = ("CPU", "GPU")
_MAX_STEPS = 2**31 - 1


def read_profile_order(given: Fields, settings: Settings) -> StartProfile:
    given.refuse({"profile_by_stage": "a profile by stage, where steps mix prompts with decoding,"})
    activities = fields.sequence("activities", given.get("activities") or _ACTIVITIES, 8)
    for activity in activities:
        if activity not in _ACTIVITIES:
            raise fields.mismatch("activities", "CPU or GPU", activity)
    prefix = given.string("profile_prefix") or "redline"
    if not re.fullmatch(r"[\w.-]{1,100}", prefix):
        raise fields.mismatch(
            "profile_prefix", "up to 100 letters, digits, dots and dashes", prefix
        )
    folder = given.string("output_dir") or settings.profile_dir or tempfile.gettempdir()
    return StartProfile(
        str(Path(folder, f"{prefix}-{time.time():.6f}.trace.json.gz").absolute()),
        skipped_steps=given.integer("start_step", 0, 0, _MAX_STEPS),
        steps=given.integer("num_steps", 0, 1, _MAX_STEPS),
        cpu="CPU" in activities,
        gpu="GPU" in activities,
        with_stack=given.flag("with_stack"),
        record_shapes=given.flag("record_shapes"),
    )
