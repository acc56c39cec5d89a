"""Reads the configs of the vision tower and the image processor that Qwen's families share."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from redline.spec.errors import CheckpointError
from redline.spec.families.values import Count, Positive, Size
from redline.spec.shape import ModelShape
from redline.spec.vision import MAX_PIXELS, VisionSpec

_FAMILIES = "qwen3_5", "qwen3_5_moe", "qwen4_exp"
_Small = Annotated[int, msgspec.Meta(ge=1, le=256)]
_Mean = Annotated[float, msgspec.Meta(ge=-1e3, le=1e3)]


class _TowerRope(msgspec.Struct):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive = 10000.0


class _Tower(msgspec.Struct):
    """`vision_config`, with transformers' defaults."""

    depth: _Small = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    out_hidden_size: Size = 3584
    patch_size: _Small = 16
    spatial_merge_size: _Small = 2
    temporal_patch_size: _Small = 2
    num_position_embeddings: Size = 2304
    in_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: Annotated[list[int], msgspec.Meta(max_length=0)] | None = None
    rope_parameters: _TowerRope | None = None


class _TextRope(msgspec.Struct):
    mrope_section: tuple[Count, Count, Count] = (11, 11, 10)
    mrope_interleaved: bool = True


class _Keys(msgspec.Struct):
    vision_config: _Tower
    image_token_id: Count = 248056
    vision_start_token_id: Count = 248053
    vision_end_token_id: Count = 248054
    rope_scaling: _TextRope | None = None
    rope_parameters: _TextRope | None = None


class _Sizes(msgspec.Struct):
    """Despite their names, both count pixels."""

    shortest_edge: Size = 2**16
    longest_edge: Size = 2**24


class _Processor(msgspec.Struct):
    """The defaults are the published models' values, for a copy that lacks the file."""

    size: _Sizes | None = None
    min_pixels: Size | None = None
    max_pixels: Size | None = None
    image_mean: tuple[_Mean, _Mean, _Mean] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    resample: Literal[3] = 3  # bicubic
    rescale_factor: float = 1 / 255
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True


def with_vision(
    shape: ModelShape, config: Mapping[str, Any], read: Callable[[str], Mapping[str, Any]]
) -> ModelShape:
    """Adds the tower, or why it cannot be used. Text is served either way, so this never raises.

    `read` gives the JSON file of that name in the model's folder, or nothing.
    """
    has_tower = config.get("vision_config") and not config.get("language_model_only")
    if shape.family not in _FAMILIES or not has_tower:
        return shape
    try:
        nested = read("processor_config.json").get("image_processor")
        processor = msgspec.convert(nested or read("preprocessor_config.json"), _Processor)
        return replace(shape, vision=_spec(shape, msgspec.convert(config, _Keys), processor))
    except (msgspec.ValidationError, CheckpointError) as error:
        return replace(shape, why_no_vision=f"the vision tower's config is not supported: {error}")


def _spec(shape: ModelShape, keys: _Keys, processor: _Processor) -> VisionSpec:
    tower, sizes = keys.vision_config, processor.size or _Sizes()
    rope = keys.rope_scaling or keys.rope_parameters or _TextRope()
    tokens = keys.image_token_id, keys.vision_start_token_id, keys.vision_end_token_id
    side = math.isqrt(tower.num_position_embeddings)
    most = min(processor.max_pixels or sizes.longest_edge, MAX_PIXELS)
    steps = processor.do_resize, processor.do_rescale, processor.do_normalize
    faults = {
        "an image's token ids are outside the vocabulary": max(tokens) >= shape.vocab,
        "out_hidden_size is not the model's hidden_size": tower.out_hidden_size != shape.hidden,
        "a head's size is no multiple of 8": tower.hidden_size % (8 * tower.num_heads),
        "num_position_embeddings is no square": side**2 != tower.num_position_embeddings,
        "mrope_interleaved is false": not rope.mrope_interleaved,
        "the image processor skips a step": not all(steps),
        "rescale_factor is not 1/255": not math.isclose(processor.rescale_factor, 1 / 255),
    }
    if fault := next(filter(faults.get, faults), None):
        raise CheckpointError(fault)
    return VisionSpec(
        prefix="model.visual.",
        depth=tower.depth,
        width=tower.hidden_size,
        mlp_width=tower.intermediate_size,
        heads=tower.num_heads,
        out_width=tower.out_hidden_size,
        patch=tower.patch_size,
        merge=tower.spatial_merge_size,
        frames=tower.temporal_patch_size,
        table_side=side,
        theta=(tower.rope_parameters or _TowerRope()).rope_theta,
        axis_pairs=(min(rope.mrope_section[1], 2**16), min(rope.mrope_section[2], 2**16)),
        token=tokens[0],
        start_token=tokens[1],
        end_token=tokens[2],
        min_pixels=min(processor.min_pixels or sizes.shortest_edge, most),
        max_pixels=most,
        mean=processor.image_mean,
        std=processor.image_std,
    )
