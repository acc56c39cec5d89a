"""Finds a served model's config and tokenizer on this machine. Only --tokenizer may download."""

import contextlib
import os
from pathlib import Path
from typing import Any

from redline.checkpoint.hub import locate
from redline.lab.io.json_lines import positive_int


def local_folder(file: str, *names: object) -> Path | None:
    """Returns the first of these folders or cached hub models that holds `file`."""
    for name in names:
        if not isinstance(name, str) or not name or "\0" in name:
            continue
        if os.path.isfile((folder := Path(os.path.expanduser(name))) / file):
            return folder
        if name.count("/") == 1:
            from huggingface_hub import try_to_load_from_cache

            with contextlib.suppress(ValueError, OSError):
                if isinstance(path := try_to_load_from_cache(name, file), str):
                    return Path(path).parent
    return None


def config_size(config: dict[str, Any], key: str) -> int | None:
    """Returns a size from any family's config.json. A multimodal one has it in `text_config`."""
    text = config.get("text_config")
    return positive_int((config | text if isinstance(text, dict) else config).get(key))


def fetch_tokenizer(name: str) -> Path:
    """Returns the folder that --tokenizer names, and downloads it if it is a hub name."""
    path = Path(os.path.expanduser(name))
    if path.name == "tokenizer.json":
        return path.parent
    return path if os.path.isdir(path) else locate(name, weights=False)
