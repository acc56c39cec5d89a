"""Reads a model's config files into a `ModelShape`, and refuses what we would compute wrongly."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.families.base import Config
from redline.spec.families.declared_formats import Quantization, with_formats
from redline.spec.families.deepseek_v4 import DeepSeekV4
from redline.spec.families.glm5_next import Glm5Next
from redline.spec.families.glm_moe_dsa import GlmMoeDsa
from redline.spec.families.granitemoe import GraniteMoe
from redline.spec.families.llama import Llama
from redline.spec.families.qwen3_5 import Qwen35, Qwen35Text
from redline.spec.families.qwen3_5_moe import Qwen35Moe, Qwen35MoeText
from redline.spec.families.qwen3_moe import Qwen3Moe
from redline.spec.families.qwen4_exp import Qwen4Exp, Qwen4ExpText, Qwen4Moe, Qwen4MoeText
from redline.spec.families.values import Count, required
from redline.spec.families.vision import with_vision
from redline.spec.shape import ModelShape

FORMAT_VERSION = 1  # of the checkpoints that we write; config.json holds it under "redline"
FAMILIES: dict[str, type[Config]] = {  # by `model_type`
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35Text,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35MoeText,
    "qwen4_exp": Qwen4Exp,
    "qwen4_exp_text": Qwen4ExpText,
    "qwen4_moe": Qwen4Moe,
    "qwen4_moe_text": Qwen4MoeText,
    "glm_moe_dsa": GlmMoeDsa,
    "glm5_next": Glm5Next,
    "deepseek_v4": DeepSeekV4,
}
# Newer families that look like one of ours, with the names that users know them by.
_SUCCESSORS = {
    "deepseek_v41": "DeepSeek-V4.1",
    "qwen4": "Dense Qwen4",
}
_ROPE_OBJECTS = "rope_scaling", "rope_parameters"

_T = TypeVar("_T")
_LFS_POINTER = b"version https://git-lfs"


class _Stamp(msgspec.Struct):
    format_version: int


class _Generation(msgspec.Struct):
    eos_token_id: Count | list[Count] | None = None


class _Checkpoint(_Generation):
    """The keys of config.json that describe no layer."""

    quantization_config: dict[str, Any] | None = None
    expert_dtype: str | None = None
    redline: _Stamp | None = None


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files, in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    refuse_lfs_pointer(path, data)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    _refuse_surrogates(document, str(path))
    return document


def _refuse_surrogates(document: Mapping[str, Any], source: str) -> None:
    """JSON can escape a lone surrogate, which later code could not encode as UTF-8."""
    try:
        json.dumps(document, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise CheckpointError(f"{source} holds a lone surrogate, which is not Unicode") from None
    except RecursionError:
        raise CheckpointError(f"{source} is nested too deeply") from None


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def read_shape(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelShape:
    """`overrides` replaces keys of config.json, and those of its `text_config`."""
    path = folder / "config.json"
    overrides = overrides or {}
    _refuse_surrogates(dict(overrides), "--json-model-override-args")
    stored = read_json(path)
    source = f"{path} (with overrides)" if overrides else str(path)
    eos_ids = _generation_eos_ids(folder)
    modelopt = _modelopt_quantization(folder)
    try:
        document = _flatten_text_config(stored, overrides)
        checkpoint = msgspec.convert(document, _Checkpoint, strict=False)
        if checkpoint.redline and (version := checkpoint.redline.format_version) > FORMAT_VERSION:
            raise CheckpointError(f"format_version {version} is from a newer Redline; upgrade")
        shape = with_vision(shape_of(document), document, partial(_optional_json, folder))
        # An id outside the vocabulary can never be sampled; small test models often keep one.
        eos_ids = [i for i in _listed(checkpoint.eos_token_id) + eos_ids if i < shape.vocab]
        shape = msgspec.structs.replace(shape, eos_ids=tuple(dict.fromkeys(eos_ids)))
        if checkpoint.quantization_config:
            declared = _quantization(checkpoint.quantization_config)
            return with_formats(shape, declared, fp4_experts=checkpoint.expert_dtype == "fp4")
        # An override of null asks for no quantization at all.
        if modelopt and "quantization_config" not in overrides:
            source = str(folder / "hf_quant_config.json")
            return with_formats(shape, modelopt)
        return shape
    except (msgspec.ValidationError, CheckpointError) as error:
        raise CheckpointError(f"{source}: {error}") from None


def shape_of(config: Mapping[str, Any]) -> ModelShape:
    """The unquantized model that a flat config describes."""
    model_type = required(config.get("model_type"), "model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise _unsupported(model_type)
    family = FAMILIES[model_type]
    # This check comes first, so that another family is refused by its name and not by some key.
    classes = _convert(config.get("architectures") or [], list[str], "architectures")
    if classes and not set(classes) & set(family.architectures):
        value = json.dumps(classes)[:80]
        raise CheckpointError(f"architectures = {value} is not supported for {model_type}")
    return msgspec.convert(config, family, strict=False).shape()


def _successor(model_type: object) -> str | None:
    return _SUCCESSORS.get(str(model_type).removesuffix("_text"))


def _unsupported(model_type: object) -> CheckpointError:
    name = f"model_type {model_type!r}"
    if known := _successor(model_type):
        name = f"{known} ({name})"
    return CheckpointError(f"{name} is not supported; use one of {', '.join(FAMILIES)}")


def _flatten_text_config(stored: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The outer keys win, as in transformers, where they decide whether the head is tied.

    As in vLLM, an object under the overrides' `text_config` adds to the stored one.
    """
    text, new_text = (
        _convert(document.get("text_config") or {}, dict[str, Any], "text_config")
        for document in (stored, overrides)
    )
    for key, value in new_text.items():
        if isinstance(value, dict) and isinstance(text.get(key), dict):
            new_text[key] = text[key] | value
            if key in _ROPE_OBJECTS and "type" in value and "rope_type" not in value:
                new_text[key].pop("rope_type", None)  # the stored spelling would win
    flat, replaced = text | stored, {**new_text, **overrides}
    flat |= replaced | _replaced_rope(flat, replaced) | {"overridden": list(replaced)}
    # A `text_config` has a model_type of its own, which must not replace the outer one.
    flat["model_type"] = overrides.get("model_type", stored.get("model_type"))
    inner = (text | new_text).get("model_type")
    if _successor(inner) and not _successor(flat["model_type"]):
        raise _unsupported(inner)
    # Qwen4 shares most of Qwen3.5's keys, so a config that mixes them would load with wrong maths.
    newer, older = (FAMILIES.get(str(each)) for each in (inner, flat["model_type"]))
    if newer and older and issubclass(newer, Qwen4Exp) and not issubclass(older, Qwen4Exp):
        raise CheckpointError(f"a text_config of {inner} does not go with {flat['model_type']}")
    return flat


def _replaced_rope(stored: Mapping[str, Any], replaced: Mapping[str, Any]) -> dict[str, Any]:
    """An overridden rope object keeps the stored theta and width, which recipes do not repeat.

    If it names a type, or is null, it also displaces the other spelling of the object.
    """
    if not replaced.keys() & _ROPE_OBJECTS:
        return {}
    kept: dict[str, Any] = {}
    lasting = {"rope_theta", "partial_rotary_factor"} - replaced.keys()
    for keys in map(stored.get, reversed(_ROPE_OBJECTS)):
        if isinstance(keys, dict):
            kept |= {key: keys[key] for key in lasting & keys.keys()}
    name = "rope_scaling" if replaced.get("rope_scaling") else "rope_parameters"
    new = _convert(replaced.get(name) or {}, dict[str, Any], name)
    displaced = _ROPE_OBJECTS if not new or new.keys() & {"rope_type", "type"} else ()
    return dict.fromkeys(displaced) | {name: kept | new}


def _optional_json(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _generation_eos_ids(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    if not path.exists():
        return []
    return _listed(_convert(read_json(path), _Generation, str(path)).eos_token_id)


def _modelopt_quantization(folder: Path) -> Quantization | None:
    path = folder / "hf_quant_config.json"
    if not path.exists():
        return None
    document = read_json(path)
    declared = _convert(document.get("quantization", document), Quantization, str(path))
    return msgspec.structs.replace(declared, quant_method="modelopt")


def _quantization(document: dict[str, Any]) -> Quantization:
    if "quantization" in document:  # hf_quant_config.json, pasted whole
        declared = _convert(document["quantization"], Quantization, "quantization_config")
        return msgspec.structs.replace(declared, quant_method="modelopt")
    return _convert(document, Quantization, "quantization_config")


def _convert(document: object, kind: type[_T], source: str) -> _T:
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source}: {error}") from None


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
