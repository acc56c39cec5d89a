"""Turns what the user asked for into the settings in effect. Reads no file and no device."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import msgspec

from redline.spec.cost.memory import GIB, declared_weight_bytes
from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.layers.blocks import MoeSpec
from redline.spec.parallel import layout_of
from redline.spec.settings.activations import settle_activations
from redline.spec.settings.capacity import settle_capacity
from redline.spec.settings.foreign import EFFORT_VARIABLE, THINKING_VARIABLE
from redline.spec.settings.images import settle_images
from redline.spec.settings.parallel import gpus_here, settle_collectives, settle_layout
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.sections.model import OTHER_LOADERS
from redline.spec.settings.speculation import Default, SizeOf, settle_speculation, with_best_default
from redline.spec.settings.table import TABLE, Settings
from redline.spec.settings.tiers import GB, settle_tiers
from redline.spec.shape import ModelShape
from redline.spec.sharding import check_layout
from redline.spec.step import PAGE_TOKENS
from redline.spec.weight_formats import INT4_FORMATS, WeightFormat

_RUNNING_REQUESTS = {"cuda": 256, "cpu": 128}
# Every stream waits while a chunk is prefilled, so the slower CPU gets smaller chunks.
_CHUNK_TOKENS = {"cuda": 8192, "cpu": 256}
_PREFILL_TOKENS = 16384
# The weight formats that each --quantization names; dummy weights get the first. `modelopt` and
# `compressed-tensors` are left out, because they name a way of storing weights in several formats.
_FORMATS: dict[str, tuple[WeightFormat, ...]] = {
    **dict.fromkeys(("modelopt_fp4", "nvfp4"), ("nvfp4",)),
    **dict.fromkeys(("int4", "awq", "gptq", "auto-round"), tuple(INT4_FORMATS.values())),
    "fp8": ("fp8", "fp8_channel"),
    "w8a8_fp8": ("fp8_channel",),
}
_CONSTANTS = (
    ("trust_remote_code", False, "a checkpoint's code is never run"),
    ("page_size", PAGE_TOKENS, f"pages always hold {PAGE_TOKENS} tokens"),
    ("enable_mixed_chunk", True, "steps always mix prompts with decoding"),
    ("enable_fused_moe_sum_all_reduce", True, "the experts' sum is always fused with the norm"),
    ("enable_metrics", True, "/metrics is always served"),
)


def resolve(
    requested: Mapping[str, object],
    shape: ModelShape,
    hardware: Hardware,
    *,
    stored_bytes: Callable[[ModelShape], int | None] = lambda _: None,
    local: bool = False,
) -> tuple[Settings, ModelShape]:
    """Returns the settings, and the model's shape as speculation and quantization change it.

    `stored_bytes` gives the size of the tensors that a shape loads, or None to go by the configs.
    It raises CheckpointError if the shape needs an MTP head that cannot be loaded.
    `local` says that the model is a folder rather than a Hugging Face name.
    """
    size_of = cache(lambda loaded: stored_bytes(loaded) or declared_weight_bytes(loaded))
    settle = partial(_settle, requested, shape, hardware, size_of, local)
    return with_best_default(PendingSettings(requested), shape, settle)


def _settle(
    requested: Mapping[str, object],
    shape: ModelShape,
    hardware: Hardware,
    size_of: SizeOf,
    local: bool,
    speculation: Default,
) -> tuple[Settings, ModelShape]:
    pending = PendingSettings(requested)
    settle_constants(pending)
    layout = settle_layout(pending)
    _settle_files(pending, local)
    _settle_replies(pending)
    _settle_template_kwargs(pending, shape)
    shape = _settle_dense_format(pending, _settle_formats(pending, shape))
    _settle_routing(pending, shape)
    device = _settle_device(pending, hardware, shape)
    shape = settle_activations(pending, shape, device, layout)
    shape = settle_speculation(pending, shape, speculation, size_of)
    check_layout(shape, layout, on_gpu=pending["device"] == "cuda")
    settle_collectives(pending, layout)
    _settle_step(pending)
    shape = settle_images(pending, shape, device, size_of(shape))
    settle_capacity(pending, shape, device, size_of(shape))
    if (gib := pending.vllm_value("kv_offloading_size")) is not None:
        each = gib * GIB / GB / layout.attention_ranks
        pending.translate("kv_offloading_size", "hicache_size", round(each, 6))
    settle_tiers(pending, shape, hardware, device)
    _settle_order(pending)
    _settle_graphs(pending)
    return pending.freeze(), shape


def settle_constants(pending: PendingSettings) -> None:
    """Settles what is the same for every model on every machine."""
    for name, value, reason in _CONSTANTS:
        pending.fix(name, value, reason)
    if pending["load_format"] in OTHER_LOADERS:
        pending.fix("load_format", "safetensors", "there is one loader, for the same files")


def shape_with_formats(shape: ModelShape, quantization: str | None) -> ModelShape:
    """Returns the shape that dummy weights get under this `quantization`."""
    return _settle_formats(
        PendingSettings({"quantization": quantization, "load_format": "dummy"}), shape
    )


def _settle_files(pending: PendingSettings, local: bool) -> None:
    revision = pending.vllm_value("tokenizer_revision")
    # A tokenizer from another repository is read from its main branch.
    read = (not pending["tokenizer_path"] and pending["revision"]) or "main"
    if revision and local and not pending["tokenizer_path"]:
        pending.overrule("tokenizer_revision", "the model is a local folder")
    elif revision not in (None, read):
        raise SettingError(
            f"--tokenizer-revision other than {read} is not supported; download that tokenizer, "
            "and give its folder to --tokenizer"
        )
    if local:
        pending.fix("revision", None, "the model is a local folder")
    for name in ("tokenizer_path", "served_model_name"):
        pending.derive(name, pending["model_path"], "the model's name")
    if pending["skip_tokenizer_init"]:
        pending.fix("tokenizer_path", pending["model_path"], "--skip-tokenizer-init is set")
        pending.fix("chat_template", None, "--skip-tokenizer-init is set")
    pending.derive("load_format", "safetensors", "the checkpoint's own weights")


def _settle_replies(pending: PendingSettings) -> None:
    for name in ("tool_call_parser", "reasoning_parser"):
        pending.reopen(name)  # the chat template decides, and it is read later
        if pending["skip_tokenizer_init"]:
            pending.fix(name, None, "--skip-tokenizer-init is set")
    if pending["constrained_json_disable_any_whitespace"]:
        reason = "--constrained-json-disable-any-whitespace is set"
        pending.fix("constrained_json_whitespace_pattern", None, reason)


def _settle_template_kwargs(pending: PendingSettings, shape: ModelShape) -> None:
    """Adds what SGLang's variables ask for, where the flag does not say otherwise."""
    name = "default_chat_template_kwargs"
    thinking, effort = map(pending.requested.get, (THINKING_VARIABLE, EFFORT_VARIABLE))
    if thinking not in (None, "0", "1"):
        raise SettingError(f"{THINKING_VARIABLE} must be 1 or 0, not {thinking!r}")
    flagged = json.loads(pending[name] or "{}")
    switched = flagged.keys() & {"enable_thinking", "thinking"}
    if switched and thinking:
        pending.overrule(THINKING_VARIABLE, "--default-chat-template-kwargs says whether to reason")
    elif thinking:
        flagged["enable_thinking"] = thinking == "1"
        pending.adopt(THINKING_VARIABLE, name, json.dumps(flagged))
    if effort and shape.family != "deepseek_v4":
        pending.overrule(EFFORT_VARIABLE, "the model is not DeepSeek-V4")
    elif effort and "reasoning_effort" in flagged:
        pending.overrule(EFFORT_VARIABLE, "--default-chat-template-kwargs gives the effort")
    elif effort:
        pending.adopt(EFFORT_VARIABLE, name, json.dumps(flagged | {"reasoning_effort": effort}))


def _settle_formats(pending: PendingSettings, shape: ModelShape) -> ModelShape:
    pending.derive("dtype", "bfloat16", "the type that the fast kernels use")
    cache_dtype = "float32" if pending["dtype"] == "float32" else "bf16"
    pending.derive("kv_cache_dtype", cache_dtype, "follows --dtype")

    formats = shape.declared_formats
    declared = [name for name in ("modelopt_fp4", "int4", "fp8") if formats & {*_FORMATS[name]}]
    asked = pending["quantization"]
    if asked is None:
        if declared:
            pending.derive("quantization", declared[0], "the checkpoint declares it")
        return shape
    wanted = _FORMATS.get(asked, ())
    if formats & {*wanted} or (not wanted and declared):
        return shape
    if wanted and pending["load_format"] == "dummy":
        return shape.with_format(wanted[0])
    found = declared[0] if declared else "not quantized"
    raise SettingError(
        f"--quantization is {asked}, but the checkpoint is {found}; "
        "leave the flag out, or convert the checkpoint with `redline quantize`"
    )


def _settle_dense_format(pending: PendingSettings, shape: ModelShape) -> ModelShape:
    shape = msgspec.structs.replace(shape, dense_format=pending["dense_format"])
    groups = {"attention": shape.attention_format}
    if not all(isinstance(layer.mlp, MoeSpec) for layer in shape.layers):
        groups["MLPs"] = shape.mlp_format
    if shape.moe and shape.moe.shared_width:
        groups["shared experts"] = shape.mlp_format
    groups["the head"] = shape.head_format
    if rounded := [name for name, stored in groups.items() if shape.held_as(stored) != stored]:
        pending.remark("dense_format", f"rounded at load: {', '.join(rounded)}")
    return shape


def _settle_routing(pending: PendingSettings, shape: ModelShape) -> None:
    if not shape.moe:
        pending.fix("oea_baseline", 0, "the model has no experts")
    baseline = pending["oea_baseline"]
    if not baseline:
        pending.fix("enable_deterministic_inference", True, "results never depend on the batch")
        return
    if shape.moe and baseline >= shape.moe.top_k:
        raise SettingError(
            f"--oea-baseline must be below the model's {shape.moe.top_k} experts per "
            f"token, not {baseline}; 0 turns it off"
        )
    reason = "gives up exactness: a request's output depends on its batch"
    pending.remark("oea_baseline", reason)
    pending.fix("enable_deterministic_inference", False, f"--oea-baseline {reason}")


def _settle_device(
    pending: PendingSettings, hardware: Hardware, shape: ModelShape
) -> Gpu | Hardware:
    """Returns the GPU or host that will hold the model, with the least free memory of any rank."""
    indices = gpus_here(pending)
    index = indices[0]
    if pending["dtype"] == "float32":
        if pending["device"] == "cuda":
            raise SettingError("--dtype float32 runs only on the CPU; leave out --device cuda")
        pending.derive("device", "cpu", "--dtype float32 runs only on the CPU")
    if not hardware.gpus:
        pending.derive("device", "cpu", "no GPU is visible")

    if pending["device"] != "cpu":
        obstacle = hardware.gpu_obstacle(index) or shape.gpu_obstacle
        if obstacle is None:
            pending.derive("device", "cuda", f"found {hardware.gpus[index].name}")
            return _least_gpu(hardware, indices)
        if pending["device"] == "cuda":
            raise SettingError(f"--device cuda cannot be used: {obstacle}")
        pending.limit("device", "cpu", obstacle)
    pending.fix("base_gpu_id", 0, "the model runs on the CPU")
    pending.fix("disable_tile_tuning", True, "the model runs on the CPU")
    return replace(hardware, free_memory=hardware.free_memory // len(indices))


def _least_gpu(hardware: Hardware, indices: list[int]) -> Gpu:
    if indices[-1] >= len(hardware.gpus):
        raise SettingError(
            f"this machine's {len(indices)} ranks need GPUs {indices[0]} to {indices[-1]}, but the "
            f"last visible one is number {len(hardware.gpus) - 1}; check the layout and "
            "CUDA_VISIBLE_DEVICES, or use --nnodes"
        )
    for obstacle in filter(None, map(hardware.gpu_obstacle, indices)):
        raise SettingError(f"a rank cannot run: {obstacle}")
    least = min((hardware.gpus[index] for index in indices), key=lambda gpu: gpu.free_memory)
    return replace(least, free_memory=least.free_memory // indices.count(indices[0]))


def _settle_step(pending: PendingSettings) -> None:
    device, chunk = pending["device"], "chunked_prefill_size"
    usual = f"the default for {device}"
    if (groups := layout_of(pending).attention_groups) > 1:
        each = f"for each of {groups} attention groups"
        # SGLang's flags give totals, and vLLM's give each group's share already.
        rows, tokens = pending["max_running_requests"], pending[chunk] or _CHUNK_TOKENS[device]
        if rows and pending.spelling("max_running_requests") != "max_num_seqs":
            pending.restate("max_running_requests", max(rows // groups, 1), each)
        if tokens > 0 and pending.spelling(chunk) == chunk:
            pending.restate(chunk, max(tokens // groups // PAGE_TOKENS, 1) * PAGE_TOKENS, each)
    pending.derive("max_running_requests", _RUNNING_REQUESTS[device], usual)
    pending.derive(chunk, _CHUNK_TOKENS[device], usual)
    pending.derive(
        "max_prefill_tokens",
        max(_PREFILL_TOKENS, pending[chunk]),
        f"the larger of {_PREFILL_TOKENS} and --chunked-prefill-size",
    )
    ceiling = pending["max_prefill_tokens"]
    if not 0 < pending[chunk] <= ceiling:
        reason = f"a step holds at most --max-prefill-tokens ({ceiling}) prompt tokens"
        pending.limit(chunk, ceiling // PAGE_TOKENS * PAGE_TOKENS, reason)
    whole_pages = max(pending[chunk] // PAGE_TOKENS, 1) * PAGE_TOKENS
    pending.limit(chunk, whole_pages, f"prompts are cut only at multiples of {PAGE_TOKENS}")


def _settle_order(pending: PendingSettings) -> None:
    if (in_flight := pending.vllm_value("max_num_queued_reqs")) is not None:
        running = pending["max_running_requests"] * pending["dp_size"]
        pending.translate("max_num_queued_reqs", "max_queued_requests", max(in_flight - running, 0))
    if pending["schedule_policy"] == "priority":
        pending.restate("schedule_policy", "fcfs", "the order among requests of equal priority")
        pending.fix("enable_priority_scheduling", True, "--schedule-policy is priority")
    if not pending["enable_priority_scheduling"]:
        reason = "--enable-priority-scheduling is not set"
        for name in (
            "schedule_low_priority_values_first",
            "priority_scheduling_preemption_threshold",
        ):
            pending.fix(name, TABLE[name].default, reason)


def _settle_graphs(pending: PendingSettings) -> None:
    if tokens := pending.vllm_value("max_cudagraph_capture_size"):
        # vLLM drafts only when it is asked to, so other lines mean one token for each request.
        drafts = pending["speculative_num_steps"] * ("speculative_algorithm" in pending.requested)
        batch = tokens // (1 + drafts)
        batch = min(max(batch, 1), pending["max_running_requests"])
        pending.translate("max_cudagraph_capture_size", "cuda_graph_max_bs", batch)
    obstacles = {
        "the model runs on the CPU": pending["device"] == "cpu",
        "--disable-cuda-graph is set": pending["disable_cuda_graph"],
        "gloo's exchanges pass through the host": pending["collective_backend"] == "gloo",
    }
    for reason in filter(obstacles.get, obstacles):
        pending.fix("disable_cuda_graph", True, reason)
        pending.fix("disable_piecewise_cuda_graph", True, reason)
        pending.fix("cuda_graph_max_bs", 0, reason)
        return
    rows = pending["max_running_requests"]
    pending.derive("cuda_graph_max_bs", rows, "follows --max-running-requests")
    if pending["cuda_graph_max_bs"] > rows:
        pending.limit("cuda_graph_max_bs", rows, f"at most {rows} requests run at once")
