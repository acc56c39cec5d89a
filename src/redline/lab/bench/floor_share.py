"""Compares a run's time between tokens with the floor: the least time that the GPU allows."""

import json
from typing import Any

import numpy as np
from msgspec.structs import replace

from redline.lab.bench.timeline import Timeline
from redline.lab.client.model_files import local_folder
from redline.lab.client.server_facts import ServerFacts
from redline.lab.client.target import Target
from redline.lab.records import GpuUse
from redline.spec.cost.cards import Ceilings, find_ceilings, parse_card
from redline.spec.cost.floor import step_costs
from redline.spec.errors import RedlineError
from redline.spec.model_config import read_shape
from redline.spec.settings.resolve import shape_with_formats
from redline.spec.shape import ModelShape


def floor_figures(
    timeline: Timeline, target: Target, facts: ServerFacts, gpus: list[GpuUse]
) -> dict[str, Any]:
    """Returns the record's `floor_` fields, or nothing if the card or the model is unknown."""
    card = target.gpu or (gpus[0].name if len({gpu.name for gpu in gpus}) == 1 else "")
    ceilings = parse_card(card) if target.gpu else find_ceilings(card)
    if ceilings is None or not timeline.paced.any() or not (shape := _shape(target, facts)):
        return {}
    tokens = np.array([counts[-1] - counts[0] for _, counts in timeline.curves])
    starts, ends = timeline.first, np.array([times[-1] for times, _ in timeline.curves])
    measured = float((ends - starts).sum() / tokens.sum())
    # The batch is the number of streams that were decoding, averaged over the output tokens.
    moments = np.sort(np.concatenate([starts, ends]))
    decoding = np.searchsorted(np.sort(starts), moments[:-1], "right")
    decoding -= np.searchsorted(np.sort(ends), moments[:-1], "right")
    batch = np.average(decoding, weights=np.diff(timeline.tokens_by(moments)) * (decoding > 0))
    context = np.average(timeline.inputs + timeline.outputs / 2, weights=tokens)
    floor = _token_seconds(shape, ceilings, facts, len(gpus), float(batch), round(context))
    return {"floor_card": card, "floor_tpot_ms": floor * 1000, "floor_share": floor / measured}


def _token_seconds(
    shape: ModelShape, ceilings: Ceilings, facts: ServerFacts, gpus: int, batch: float, context: int
) -> float:
    """The floor of one token's time, if the ranks share the work evenly and exchange nothing."""
    replicas = 1 if facts.settings.get("enable_dp_attention") else facts.replicas
    ranks = (facts.number("tp_size") or max(gpus, 1)) * (facts.number("pp_size") or 1)
    fp8_cache = str(facts.settings.get("kv_cache_dtype")).startswith("fp8")
    costs = step_costs(shape, max(round(batch / replicas), 1), 1, context, fp8_cache=fp8_cache)
    step = sum(cost.seconds(ceilings) for cost in costs.values()) / ranks
    return step / (facts.accept_length or 1)


def _shape(target: Target, facts: ServerFacts) -> ModelShape | None:
    settings = facts.settings
    folder = local_folder("config.json", *facts.model_names(target))
    try:
        overrides = json.loads(settings.get("json_model_override_args") or "{}")
        shape = read_shape(folder, overrides) if folder else None
        if shape and settings.get("dense_format") == "fp8":
            shape = replace(shape, dense_format="fp8")
        formats = {shape.attention_format, shape.mlp_format, shape.expert_format} if shape else {}
        # The server may have quantized a bf16 checkpoint while loading it.
        if shape and settings.get("quantization") and formats == {"bf16"}:
            return shape_with_formats(shape, settings["quantization"])
        return shape
    except (RedlineError, ValueError, TypeError, KeyError):  # we cannot model this family
        return None
