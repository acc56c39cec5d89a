import json

import pytest

from benchmarks.harness.shapes import HYBRID, write_config
from benchmarks.images import add_tower
from redline.spec.cost.memory import GIB, declared_weight_bytes
from redline.spec.errors import SettingError
from redline.spec.hardware import Hardware
from redline.spec.model_config import read_shape
from redline.spec.settings.capacity import held_bytes
from redline.spec.settings.resolve import resolve
from tests.pictures import QWEN_TOWER
from tests.spec.settings.test_resolve import SMALL, machine

AMPLE = machine(139 * GIB)


@pytest.fixture
def folder(tmp_path):
    write_config(tmp_path, "nvfp4", HYBRID)
    add_tower(tmp_path, 27)
    return tmp_path


@pytest.mark.parametrize("name", ["Qwen3.5-122B-A10B-NVFP4", "Qwen3.5-27B", "Qwen3.8-Flash-Next"])
def test_the_published_models_have_one_tower(shared_configs, name):
    vision = read_shape(shared_configs / name).vision
    assert vision.parameters - 4609 * vision.out_width == QWEN_TOWER.parameters - 4609 * 3072
    assert (vision.token, vision.axis_pairs, vision.most_tokens(2**18)) == (248056, (11, 10), 2**14)


def test_the_tower_is_budgeted_and_language_only_gives_its_memory_to_the_cache(folder):
    shape = read_shape(folder)
    assert shape.vision == QWEN_TOWER
    (seeing, with_tower), (blind, without) = (
        resolve(asked, shape, AMPLE) for asked in ({}, {"language_model_only": True})
    )
    assert with_tower.uses_vision and not without.uses_vision and not seeing.differences()
    held = held_bytes(seeing, with_tower, declared_weight_bytes(shape))
    assert 2 * QWEN_TOWER.parameters < held["vision"] < 2.5 * GIB
    each = (held["pages"] + held["state"]) / seeing.max_total_tokens
    gained = (blind.max_total_tokens - seeing.max_total_tokens) * each
    assert gained == pytest.approx(held["vision"], rel=0.01)


def test_a_model_that_only_just_fits_keeps_its_cache_and_says_so(folder):
    shape = read_shape(folder)
    tight = machine(declared_weight_bytes(shape) + 10 * GIB)
    settings, loaded = resolve({}, shape, tight)
    assert settings.language_only and not loaded.uses_vision
    assert any("--enable-multimodal loads it anyway" in line for line in settings.differences())
    for asked in {"enable_multimodal": True}, {"language_only": False}:
        assert resolve(asked, shape, tight)[1].uses_vision

    roomy, plain = (
        machine(declared_weight_bytes(shape) + 14 * GIB),
        {"speculative_algorithm": "NONE"},
    )
    seeing, _ = resolve(plain, shape, roomy)
    assert not seeing.language_only and seeing.context_length < shape.context
    longer = plain | {"context_length": seeing.context_length + 4096}
    assert "would cut --context-length" in "".join(resolve(longer, shape, roomy)[0].differences())


@pytest.mark.parametrize(
    "asked",
    [
        {
            "limit_mm_data_per_request": '{"image": 4, "video": 1}',
            "mm_process_config": '{"image": {"max_pixels": 2097152}, "video": {"fps": 3}}',
        },
        {"limit_mm_per_prompt": '{"image": 4}', "mm_processor_kwargs": '{"max_pixels": 2097152}'},
        {
            "limit_mm_per_prompt.image.count": 4,
            "mm_processor_kwargs": {"size": {"longest_edge": 2097152}},
        },
    ],
)
def test_sglangs_limits_and_vllms_hold(folder, asked):
    vision = resolve(asked, read_shape(folder), AMPLE)[1].loaded_vision
    assert (vision.max_images, vision.min_pixels, vision.max_pixels) == (4, 2**16, 2**21)


def test_a_cpu_scales_images_further_unless_told_otherwise(folder):
    host, shape = Hardware(512 * GIB), read_shape(folder)
    settings, loaded = resolve({}, shape, host)
    assert loaded.vision.max_pixels == 2**20 and "watchdog" in "".join(settings.differences())
    asked = {"mm_process_config": {"image": {"max_pixels": 2**24}}}
    assert resolve(asked, shape, host)[1].vision.max_pixels == 2**24


def test_a_limit_of_no_images_leaves_the_tower_out(folder):
    settings, loaded = resolve({"limit_mm_per_prompt": {"image": 0}}, read_shape(folder), AMPLE)
    assert settings.language_only and not loaded.uses_vision


@pytest.mark.parametrize(
    ("asked", "problem"),
    [
        ({"language_only": True, "enable_multimodal": True}, "contradict"),
        ({"limit_mm_data_per_request": {"image": 2000}}, "<= 1024"),
        ({"mm_process_config": {"image": {"max_pixel": 5}}}, "unknown field `max_pixel`"),
        ({"mm_process_config": {"image": {"min_pixels": 9, "max_pixels": 5}}}, "min_pixels > max"),
        *(
            ({"allowed_media_domains": entry}, "without schemes or wildcards|has the bad host")
            for entry in ("https://a.com", "*.a.com", "a.com:65536", "[::1::2]")
        ),
    ],
)
def test_a_bad_setting_is_named(folder, asked, problem):
    with pytest.raises(SettingError, match=problem):
        resolve(asked, read_shape(folder), AMPLE)


def test_image_settings_say_that_they_have_no_effect_on_a_model_without_a_tower():
    asked = {"enable_multimodal": True, "allowed_media_domains": "a.com"}
    lines = resolve(asked, SMALL, AMPLE)[0].differences()
    assert len(lines) == 2 and all(
        "no effect" in each and "no vision tower" in each for each in lines
    )


@pytest.mark.parametrize(
    ("overrides", "processor", "reason"),
    [
        ({"vision_config": {"deepstack_visual_indexes": [8]}}, {}, "deepstack_visual_indexes"),
        ({"vision_config": {"depth": "deep"}}, {}, "vision_config.depth"),
        ({"image_token_id": 10**6}, {}, "outside the vocabulary"),
        ({}, {"resample": 2}, "resample"),
        ({}, [], "must hold a JSON object"),
        ({"language_model_only": True}, {}, "no vision tower"),
    ],
)
def test_a_tower_that_would_be_wrong_is_left_out_with_its_reason(
    folder, overrides, processor, reason
):
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    settings, loaded = resolve({}, read_shape(folder, overrides), AMPLE)
    assert not loaded.uses_vision and reason in settings.origins["language_only"].reason
