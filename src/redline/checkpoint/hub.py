"""Turns a hub name or a path into a local folder. Needs no torch.

`huggingface_hub` is slow to import, so it is imported only for a hub name.
"""

import os
from pathlib import Path

from redline.checkpoint.shards import INDEX, SINGLE, indexed_shards, no_weights
from redline.spec.errors import CheckpointError

# The files besides the weights that serving reads, or that other libraries need for the tokenizer.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"  # for --chat-template NAME
# Some uploads keep the MTP head in such a file, and leave it out of the index.
_HEAD_FILES = ("*mtp*.safetensors", "*nextn*.safetensors", "*extra*.safetensors")


def locate(model: str, *, weights: bool = True, revision: str | None = None) -> Path:
    """The model's folder. A whole copy in the hub cache is used without asking the network.

    Without `weights`, only the configs and the tokenizer are downloaded.
    """
    if not model.strip():
        raise CheckpointError("the model's name is empty; give a folder or a hub name")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if not (path / "config.json").exists():
            raise CheckpointError(f"{path} has no config.json, so it is not a model's folder")
        return path
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file; give the folder that holds config.json")
    from huggingface_hub import errors
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        raise CheckpointError(f"{model} is neither a folder nor a hub name (owner/name)") from None
    return _cached(model, weights, revision) or _download(model, weights, revision)


def _cached(model: str, weights: bool, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = ["tokenizer.json", "tokenizer_config.json", *(_shards(folder) if weights else [])]
    return folder if all((folder / name).exists() for name in needed) else None


def _shards(folder: Path) -> list[str]:
    return indexed_shards(folder / INDEX) if (folder / INDEX).exists() else [SINGLE]


def _download(model: str, weights: bool, revision: str | None) -> Path:
    import httpx
    from huggingface_hub import errors, list_repo_files, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))

    try:
        folder = fetch([*SMALL_FILES, NAMED_TEMPLATES, INDEX])
        if not (folder / "config.json").exists():
            raise CheckpointError(f"{model} has no config.json, so it is not a model that we read")
        if weights:
            folder = fetch([*_shards(folder), *_HEAD_FILES])
            if not (folder / INDEX).exists() and not (folder / SINGLE).exists():
                raise no_weights(model, list_repo_files(model, revision=revision))
        return folder
    except errors.GatedRepoError:
        problem = "is gated; accept its licence on the hub, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder nor a model on the hub; if it is private, set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        cause = _first_line(error.__cause__ or error)
        problem = f"is not a folder, is not in the hub cache, and cannot be downloaded: {cause}"
    except (OSError, httpx.HTTPError) as error:
        problem = f"is not a folder and cannot be downloaded: {_first_line(error)}"
    raise CheckpointError(f"{model} {problem}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
