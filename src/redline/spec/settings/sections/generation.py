"""The settings of how tokens are generated: drafts, sampling, parsers, experts and graphs."""

from dataclasses import dataclass
from typing import Literal

from redline.spec.settings.declaration import declare
from redline.spec.settings.kinds import (
    Choice,
    Integer,
    JsonObject,
    Switch,
    Text,
)
from redline.spec.step import MAX_DRAFTS

_SPECULATION, _DEFAULTS = "Speculation", "Defaults for requests"
_REPLIES = "Tool calls, reasoning and structured output"
_EXPERTS, _GRAPHS = "Experts", "CUDA graphs"
# SGLang's speculative algorithms that need a separate draft model. They are accepted, and ignored.
DRAFT_MODELS = ("EAGLE3", "STANDALONE", "DFLASH")


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    speculative_algorithm: Literal["NEXTN", "NGRAM"] | None = declare(
        _SPECULATION,
        Choice(
            ("NEXTN", "NGRAM", "NONE"),
            {"eagle": "NEXTN", "dspark": "NEXTN"} | {name.lower(): name for name in DRAFT_MODELS},
        ),
        None,
        "Speculative decoding, which changes no answer. NGRAM drafts the tokens that followed the "
        "same words earlier in the request. NEXTN (or EAGLE) does that after a long repeat, and "
        "drafts with the checkpoint's MTP head elsewhere. NONE turns it off. Default: NEXTN if the "
        "head can be loaded without shortening the context, and otherwise NGRAM. DSPARK is "
        "NEXTN too; a checkpoint whose head is DSpark's drafter uses it only when asked.",
    )
    speculative_num_steps: int = declare(
        _SPECULATION,
        Integer(1, MAX_DRAFTS),
        None,
        "The most draft tokens for a request in a step. Fewer are drafted where more would not be "
        "faster. Default: 8.",
    )
    speculative_num_draft_tokens: int = declare(
        _SPECULATION,
        Integer(2),
        None,
        "The most tokens verified for a request in a step, which is --speculative-num-steps plus "
        "one. Give either flag; if both are given, that one holds.",
    )

    sampling_defaults: Literal["model", "openai"] = declare(
        _DEFAULTS,
        Choice(("model", "openai")),
        "model",
        "With model, chat and /v1/messages take their default temperature, top_p, top_k, min_p and "
        "repetition_penalty from the checkpoint's generation_config.json. openai ignores it.",
    )
    preferred_sampling_params: str | None = declare(
        _DEFAULTS,
        JsonObject(),
        None,
        "Sampling parameters for requests that leave them out, on every route. They override "
        "generation_config.json.",
    )
    default_chat_template_kwargs: str | None = declare(
        _DEFAULTS,
        JsonObject(),
        None,
        "Chat template variables for requests that leave them out, such as enable_thinking or "
        "reasoning_effort. SGLANG_DEFAULT_THINKING sets the first, and on DeepSeek-V4 "
        "SGLANG_DSV4_REASONING_EFFORT sets the second.",
    )

    tool_call_parser: str | None = declare(
        _REPLIES,
        Choice(
            ("auto", "glm47", "qwen3_coder", "qwen", "deepseekv4", "granite", "llama3"),
            dict.fromkeys(("glm", "glm45"), "glm47")
            | dict.fromkeys(("qwen25", "hermes", "qwen3_json"), "qwen")
            | dict.fromkeys(("llama3_json", "llama4_json"), "llama3")
            # Qwen3 writes JSON and Qwen3.5 XML, so `qwen3` leaves the choice to the template.
            | {"qwen3_xml": "qwen3_coder", "deepseek_v4": "deepseekv4", "qwen3": "auto"},
        ),
        None,
        "The syntax of the model's tool calls. vLLM's hermes, qwen3_xml, deepseek_v4 and "
        "llama3_json work too. Default: the one that its chat template shows.",
    )
    reasoning_parser: str | None = declare(
        _REPLIES,
        Choice(
            ("auto", "think"),
            dict.fromkeys(("glm45", "glm47", "qwen3", "qwen3-thinking"), "think")
            | dict.fromkeys(("deepseek-r1", "deepseek-v3", "deepseek-v4"), "think"),
        ),
        None,
        "think separates the model's reasoning from the content of its reply. SGLang's and "
        "vLLM's glm45, qwen3, deepseek-r1 and deepseek-v4 mean the same. Default: on if the chat "
        "template has reasoning marks.",
    )
    constrained_json_whitespace_pattern: str | None = declare(
        _REPLIES,
        Text(),
        None,
        "A regular expression for the whitespace between JSON's tokens in structured output. "
        "Default: up to 20 characters of it.",
    )
    constrained_json_disable_any_whitespace: bool = declare(
        _REPLIES, Switch(), False, "Allow no whitespace between JSON's tokens in structured output."
    )

    oea_baseline: int = declare(
        _EXPERTS,
        Integer(0),
        0,
        "Opportunistic Expert Activation; 0 is off. A decode step runs only the experts that are "
        "among the top N of some token in the batch. This is faster, but gives up exactness: a "
        "request's output then depends on its batch.",
    )
    enable_fused_moe_sum_all_reduce: bool = declare(
        _EXPERTS,
        Switch(),
        True,
        "Always on: the weighted sum of a MoE layer's experts is fused with the next norm.",
    )

    cuda_graph_max_bs: int = declare(
        _GRAPHS,
        Integer(),
        None,
        "The largest decode batch that runs as a CUDA graph. Default: --max-running-requests.",
        "cuda_graph_max_bs_decode",
    )
    disable_cuda_graph: bool = declare(
        _GRAPHS, Switch(), False, "Use no CUDA graphs.", "disable_decode_cuda_graph"
    )
    disable_piecewise_cuda_graph: bool = declare(
        _GRAPHS,
        Switch(),
        False,
        "Use CUDA graphs only for steps that prefill nothing.",
        "disable_prefill_cuda_graph",
    )
