"""Reads the body of /start_profile, and chooses the trace's path under `--profile-dir`."""

import logging
import os
import re
import time
from pathlib import Path

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.kernels.disk_cache import cache_folder
from redline.spec.errors import RequestError
from redline.spec.messages import MAX_PROFILE_STEPS, StartProfile
from redline.spec.settings.table import Settings

_log = logging.getLogger(__name__)

_ACTIVITIES = ("CPU", "GPU")
_MAX_INTEGER = 2**63 - 1
_MAX_FOLDER_CHARACTERS = 1024


def read_profile_request(given: Fields, settings: Settings) -> StartProfile:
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
    root = os.path.realpath(os.path.expanduser(settings.profile_dir or cache_folder() / "profiles"))
    folder = _folder_under(root, given.string("output_dir") or "")
    return StartProfile(
        root,
        str(folder / f"{prefix}-{time.time():.6f}.trace.json.gz"),
        skipped_steps=given.integer("start_step", 0, 0, _MAX_INTEGER),
        steps=min(given.integer("num_steps", _MAX_INTEGER, 1, _MAX_INTEGER), MAX_PROFILE_STEPS),
        cpu="CPU" in activities,
        gpu="GPU" in activities,
        with_stack=given.flag("with_stack"),
        record_shapes=given.flag("record_shapes"),
    )


def _folder_under(root: str, asked: str) -> Path:
    """An absolute path is accepted if it leads under `root`, since SGLang's benchmark sends one."""
    if len(asked) > _MAX_FOLDER_CHARACTERS or not asked.isprintable():
        wanted = f"up to {_MAX_FOLDER_CHARACTERS} printable characters"
        raise fields.mismatch("output_dir", wanted, asked)
    folder = Path(os.path.realpath(Path(root, asked)))
    if not folder.is_relative_to(root):
        problem = f"must be a folder under --profile-dir, which is {root}"
        _log.warning("No profile: its output_dir %s.", problem)  # SGLang's benchmark shows no error
        raise RequestError("output_dir", problem)
    return folder
