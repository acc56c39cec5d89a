"""The settings of the model that is loaded, and of its images."""

from dataclasses import dataclass
from typing import Literal

from redline.spec.settings.declaration import declare
from redline.spec.settings.kinds import (
    Choice,
    JsonObject,
    Switch,
    Text,
    Texts,
)

_MODEL, _IMAGES = "Model", "Images"
# These only read the same safetensors files in another way. They are accepted, and ignored.
OTHER_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer", "hf")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model_path: str = declare(
        _MODEL,
        Text(),
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "The model to serve: a Hugging Face name or a local folder.",
        "model",
    )
    revision: str | None = declare(
        _MODEL, Text(), None, "The branch, tag or commit of a Hugging Face model."
    )
    tokenizer_path: str = declare(
        _MODEL,
        Text(),
        None,
        "The tokenizer to use: a Hugging Face name or a local folder. Default: the model's.",
        "tokenizer",
    )
    skip_tokenizer_init: bool = declare(
        _MODEL, Switch(), False, "Load no tokenizer: requests and replies hold token ids only."
    )
    chat_template: str | None = declare(
        _MODEL,
        Text(),
        None,
        "A Jinja file to use in place of the model's chat template.",
        "hf_chat_template_name",
    )
    dtype: Literal["bfloat16", "float32"] = declare(
        _MODEL,
        Choice(("auto", "bfloat16", "float32"), {"bf16": "bfloat16", "float": "float32"}),
        "auto",
        "The data type of activations; auto is bfloat16. float32 is a slow reference mode that "
        "runs on the CPU.",
    )
    quantization: str | None = declare(
        _MODEL,
        Choice(
            (
                *("fp8", "w8a8_fp8", "modelopt_fp4", "nvfp4", "modelopt", "compressed-tensors"),
                *("int4", "awq", "gptq", "auto-round"),
            ),
            {"modelopt_mixed": "modelopt", "modelopt_fp8": "fp8", "deepseek_v4_fp8": "fp8"}
            | {"awq_marlin": "awq", "gptq_marlin": "gptq", "moe_wna16": "int4"},
        ),
        None,
        "The checkpoint decides its own quantization, and the launch stops if this flag "
        "disagrees. With --load-format dummy, the flag sets the format of the random weights.",
    )
    dense_format: Literal["stored", "fp8"] = declare(
        _MODEL,
        Choice(("stored", "fp8")),
        "stored",
        "fp8 quantizes the unquantized weights of attention, dense MLPs, shared experts and the "
        "LM head to block FP8 as they load. That halves their size, and changes the answers a "
        "little.",
    )
    prompt_activations: Literal["bf16", "fp8"] = declare(
        _MODEL,
        Choice(("auto", "bf16", "fp8")),
        "auto",
        "fp8 quantizes prompt tokens before each GEMM with FP8 weights. That makes prefill faster, "
        "and changes the answers a little. Generated tokens are never quantized. auto is fp8 on "
        "Hopper if the checkpoint declares FP8 activations.",
    )
    load_format: Literal["safetensors", "dummy"] = declare(
        _MODEL,
        Choice(("auto", "safetensors", "dummy"), {name: name for name in OTHER_LOADERS}),
        "auto",
        "dummy loads no weights, and makes random ones from the config files, for benchmarks.",
    )
    json_model_override_args: str = declare(
        _MODEL, JsonObject(), "{}", "Keys that replace those of the model's config.json."
    )
    trust_remote_code: bool = declare(
        _MODEL, Switch(), False, "No effect: a checkpoint's code is never run."
    )

    language_only: bool = declare(
        _IMAGES,
        Switch(),
        False,
        "Leave the vision tower out, and serve only text. It is also left out where it would take "
        "over half of the KV cache's memory, or cut a given --context-length.",
        "language_model_only",
    )
    enable_multimodal: bool = declare(
        _IMAGES, Switch(), False, "Load the vision tower however little memory that leaves."
    )
    allowed_media_domains: tuple[str, ...] | None = declare(
        _IMAGES,
        Texts(
            r"([A-Za-z0-9][\w.-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\])(:[1-9]\d{0,4})?",
            "hosts such as example.com or example.com:8080, without schemes or wildcards",
        ),
        None,
        "The hosts that an image's URL may name or redirect to, each with a port or for all ports. "
        "Default: none, so no URL is fetched.",
    )
    limit_mm_data_per_request: str | None = declare(
        _IMAGES,
        JsonObject(),
        None,
        'The most images in one prompt, as {"image": N}. N is 256 by default, and at most 1024.',
    )
    mm_process_config: str | None = declare(
        _IMAGES,
        JsonObject(),
        None,
        'The sizes that images are scaled to, as {"image": {"min_pixels": N, "max_pixels": N}}. '
        "Default: those of the model's image processor.",
    )
