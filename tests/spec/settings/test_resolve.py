import json

import msgspec
import pytest

from redline.spec.cost import memory
from redline.spec.cost.memory import GIB
from redline.spec.errors import SettingError
from redline.spec.hardware import CudaSoftware, Gpu, Hardware
from redline.spec.model_config import shape_of
from redline.spec.settings.resolve import resolve
from redline.spec.settings.table import TABLE

# Qwen3-30B-A3B, and a small model with a long context.
CONFIG = {
    "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48,
    "max_position_embeddings": 40960, "num_attention_heads": 32, "num_key_value_heads": 4,
    "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
}  # fmt: skip
LARGE = shape_of(CONFIG)
LARGE_FP8 = msgspec.structs.replace(LARGE, attention_format="fp8", expert_format="fp8")
SMALL = shape_of(
    CONFIG
    | {"num_hidden_layers": 24, "num_experts": 8, "max_position_embeddings": 131072}
    | {"mlp_only_layers": list(range(1, 24)), "intermediate_size": 1}
)
LAPTOP = Hardware(24 * GIB)


def machine(free=79 * GIB, capability=(9, 0), **software):
    usual = {"driver": (13, 0), "torch": (12, 8), "nvrtc": (12, 8), "targets": ((9, 0), (12, 0))}
    return Hardware(64 * GIB, (Gpu("a card", capability, free),), CudaSoftware(**usual | software))


def spark(free):
    return Hardware(free, (Gpu("NVIDIA GB10", (12, 1), free, shares_host_memory=True),))


def settle(shape=SMALL, hardware=None, **requested):
    return resolve(requested, shape, hardware or machine())[0]


def bytes_needed(settings, shape):
    rows = settings.max_running_requests
    step = memory.workspace_parts(
        shape,
        settings.device,
        step_tokens=settings.chunked_prefill_size + rows,
        rows=rows,
        context=settings.context_length,
    )
    return (
        memory.loaded_weight_bytes(shape, memory.declared_weight_bytes(shape))
        + settings.max_total_tokens * memory.cache_bytes_per_token(shape, settings.kv_cache_dtype)
        + sum(step.values())
    )


def test_sizes_match_the_published_model():
    assert memory.declared_weight_bytes(LARGE) == pytest.approx(2 * 30.532e9, rel=1e-3)
    assert memory.cache_bytes_per_token(LARGE, "bf16") == 96 * 1024


def test_defaults_on_a_gpu_use_its_memory():
    settings = settle(LARGE_FP8)
    assert (settings.device, settings.dtype, settings.quantization) == ("cuda", "bfloat16", "fp8")
    assert settings.max_running_requests == settings.cuda_graph_max_bs == 256
    assert (settings.chunked_prefill_size, settings.context_length) == (8192, 40960)
    assert 76 * GIB < bytes_needed(settings, LARGE_FP8) < 79 * GIB
    assert settings.differences() == []


def test_a_cpu_takes_a_modest_cache_unless_asked_for_more():
    settings = settle(hardware=LAPTOP)
    assert (settings.device, settings.max_running_requests) == ("cpu", 128)
    assert settings.context_length == settings.max_total_tokens == 87360  # 4 GiB
    assert "set --context-length" in settings.differences()[0]
    asked = settle(hardware=LAPTOP, context_length=131072)
    assert (asked.max_total_tokens, asked.differences()) == (131072, [])


def test_every_setting_explains_itself():
    explained = settle(port=1, dtype="auto", page_size=16, chunked_prefill_size=100).explain()
    assert list(json.loads(json.dumps(explained))) == list(TABLE)
    facts = {name: (e["value"], e["requested"], e["source"]) for name, e in explained.items()}
    assert facts["host"] == ("127.0.0.1", None, "default")
    assert facts["port"] == (1, 1, "user")
    assert facts["dtype"] == ("bfloat16", "auto", "derived")
    assert facts["chunked_prefill_size"] == (64, 100, "limited")
    assert facts["page_size"] == (64, 16, "ignored")
    assert all(e["reason"] or e["source"] in ("default", "user") for e in explained.values())


def test_a_model_may_be_served_under_the_name_auto():
    assert settle(served_model_name="auto").served_model_name == "auto"


def test_a_limit_shows_both_numbers_the_arithmetic_and_the_remedies():
    settings = settle(LARGE_FP8, machine(35 * GIB), max_running_requests=2048, context_length=40960)
    context, running = settings.differences()
    assert running.startswith(
        f"--max-running-requests is {settings.max_total_tokens // 64}, not 2048"
    )
    assert context.startswith(f"--context-length is {settings.max_total_tokens}, not 40960")
    for line in (context, running):
        assert "35.00 GiB free" in line and "of weights" in line and "fp8_e4m3" in line


@pytest.mark.parametrize("free", [33.5, 36, 48, 140])
@pytest.mark.parametrize(
    "requested",
    [
        {},
        {"mem_fraction_static": 1},
        {"max_total_tokens": 10**9, "kv_cache_dtype": "fp8_e4m3"},
        {"max_total_tokens": 1000, "max_running_requests": 2048},
        {"device": "cpu", "context_length": 40960},
    ],
)
def test_what_is_settled_fits_memory_and_a_full_request_fits_the_cache(free, requested):
    size = int(free * GIB)
    settings = settle(LARGE_FP8, Hardware(size, machine(size).gpus), **requested)
    assert bytes_needed(settings, LARGE_FP8) <= size
    assert settings.context_length <= settings.max_total_tokens
    assert settings.max_total_tokens % 64 == 0
    assert settings.cuda_graph_max_bs <= settings.max_running_requests


def test_the_memory_fraction_covers_weights_and_cache():
    settings, _ = resolve(
        {"mem_fraction_static": 0.5}, LARGE, machine(80 * GIB), stored_bytes=lambda _: GIB
    )
    assert settings.max_total_tokens * 96 * 1024 == pytest.approx(39 * GIB, rel=1e-3)


@pytest.mark.parametrize(
    ("requested", "chunk"),
    [
        ({"chunked_prefill_size": -1}, 16384),
        ({"chunked_prefill_size": 1}, 64),
        ({"chunked_prefill_size": 32768}, 32768),
        ({"max_prefill_tokens": 1000}, 960),
    ],
)
def test_the_chunk_is_whole_pages_under_the_prefill_ceiling(requested, chunk):
    assert settle(**requested).chunked_prefill_size == chunk


@pytest.mark.parametrize(
    ("hardware", "reason"),
    [
        (machine(capability=(8, 6)), "compute capability 8.6"),
        (machine(torch=None), "without CUDA"),
        (machine(nvrtc=None), "NVRTC cannot be loaded through cuda-bindings"),
        (machine(nvrtc=(12, 6)), "need 12.8 or later"),
        (machine(capability=(12, 1)), "NVRTC 12.8 cannot compile for a card"),
        (machine(driver=(12, 8), torch=(13, 0)), "torch is built for CUDA 13"),
        (machine(driver=(12, 8), nvrtc=(13, 0)), "cuda-bindings is built for CUDA 13"),
    ],
)
def test_an_unusable_gpu_is_refused_or_passed_over_with_the_reason(hardware, reason):
    settings = settle(hardware=hardware)
    assert settings.device == "cpu" and reason in settings.differences()[0]
    with pytest.raises(SettingError, match=reason):
        settle(hardware=hardware, device="cuda")


def test_a_gpu_that_shares_the_hosts_memory_leaves_the_host_room():
    settings = settle(LARGE_FP8, spark(115 * GIB))
    assert (settings.device, settings.context_length, settings.differences()) == ("cuda", 40960, [])
    assert 60 * GIB < bytes_needed(settings, LARGE_FP8) < 75 * GIB
    for greedy in {"mem_fraction_static": 1}, {"max_total_tokens": 10**9}:
        settings = settle(LARGE_FP8, spark(115 * GIB), **greedy)
        assert 100 * GIB < bytes_needed(settings, LARGE_FP8) <= 109 * GIB


@pytest.mark.parametrize("free", [0, 36 * GIB])
def test_a_model_that_would_starve_the_host_is_refused(free):
    with pytest.raises(SettingError, match=r"does not fit.*left to the host"):
        settle(LARGE_FP8, spark(free))


def test_opportunistic_routing_gives_up_exactness_and_says_so():
    assert settle().enable_deterministic_inference
    settings = settle(oea_baseline=3)
    assert (settings.oea_baseline, settings.enable_deterministic_inference) == (3, False)
    assert "gives up exactness" in settings.explain()["oea_baseline"]["reason"]
    [line] = settle(oea_baseline=3, enable_deterministic_inference=True).differences()
    assert line.startswith("--enable-deterministic-inference has no effect: --oea-baseline")


def test_a_model_without_experts_ignores_opportunistic_routing():
    dense = msgspec.structs.replace(SMALL, layers=SMALL.layers[1:])
    settings = settle(dense, oea_baseline=3)
    assert (settings.oea_baseline, settings.enable_deterministic_inference) == (0, True)
    assert settings.differences() == ["--oea-baseline 3 has no effect: the model has no experts"]


def test_float32_chooses_the_cpu():
    settings = settle(dtype="float32")
    assert (settings.device, settings.kv_cache_dtype) == ("cpu", "float32")


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        ("trust_remote_code", True, {}),
        ("page_size", 1, {}),
        ("enable_mixed_chunk", False, {}),
        ("enable_deterministic_inference", False, {}),
        ("enable_fused_moe_sum_all_reduce", False, {}),
        ("revision", "main", {}),
        ("cuda_graph_max_bs", 8, {"disable_cuda_graph": True}),
        ("cuda_graph_max_bs", 8, {"device": "cpu"}),
        ("base_gpu_id", 1, {"device": "cpu"}),
        ("chat_template", "a.jinja", {"skip_tokenizer_init": True}),
    ],
)
def test_a_flag_with_no_effect_says_so(name, value, others):
    requested = {name: value, "context_length": 100, **others}
    [line] = resolve(requested, SMALL, machine(), local=True)[0].differences()
    written = "--" + "no-" * (value is False) + name.replace("_", "-")
    assert line.startswith(written) and "has no effect: " in line


@pytest.mark.parametrize(
    ("name", "format"),
    [("awq_marlin", "int4_g128"), ("gptq", "int4_g128"), ("w8a8_fp8", "fp8_channel")],
)
def test_quantization_takes_other_engines_names_for_int4_and_per_channel_fp8(name, format):
    asked = {"quantization": name, "speculative_algorithm": "NONE"}
    _, shape = resolve(asked | {"load_format": "dummy"}, LARGE, machine())
    assert shape.expert_format == format
    assert resolve(asked, shape, machine())[1] == shape
    assert settle(shape).quantization == format.partition("_")[0]
    with pytest.raises(SettingError, match="the checkpoint is fp8"):
        resolve(asked, LARGE_FP8, machine())


def test_quantization_sets_the_formats_of_dummy_weights_only():
    requested = {"quantization": "modelopt_fp4", "load_format": "dummy"}
    settings, shape = resolve(requested, LARGE, machine())
    assert (shape.attention_format, shape.expert_format) == ("nvfp4", "nvfp4")
    assert settings.max_total_tokens > settle(LARGE_FP8).max_total_tokens
    for name in ("fp8", "compressed-tensors"):
        assert (
            resolve({"quantization": name, "speculative_algorithm": "NONE"}, LARGE_FP8, machine())[
                1
            ]
            == LARGE_FP8
        )


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        ({"max_runing_requests": 1}, "did you mean max_running_requests"),
        ({"port": "80"}, "--port must be an integer from 0 to 65535, not '80'"),
        ({"max_running_requests": True}, "must be an integer"),
        ({"chunked_prefill_size": 0}, "-1 or an integer"),
        ({"mem_fraction_static": float("nan")}, "above 0"),
        ({"mem_fraction_static": 0.1}, "leaves no cache"),
        ({"disable_radix_cache": "no"}, "True or False"),
        ({"dtype": "float16"}, "one of auto, bfloat16, float32"),
        ({"json_model_override_args": "[1]"}, "a JSON object"),
        ({"model": "a", "model_path": "b"}, "given twice"),
        ({"tensor_parallel_size": 2}, "2 ranks need GPUs 0 to 1"),
        ({"dtype": "float32", "device": "cuda"}, "only on the CPU"),
        ({"base_gpu_id": 1}, "last visible GPU is number 0"),
        ({"oea_baseline": 8}, "below the model's 8 experts per token"),
        ({"context_length": 40961}, "more than the model's 40960"),
        ({"quantization": "nvfp4"}, "the checkpoint is fp8"),
        ({"hardware": LAPTOP, "device": "cuda"}, "no GPU is visible"),
        ({"hardware": LAPTOP}, "does not fit: weights take 29.0"),
    ],
)
def test_a_bad_setting_gets_one_line(requested, message):
    with pytest.raises(SettingError, match=message) as error:
        settle(LARGE_FP8, **requested)
    assert "\n" not in str(error.value)
