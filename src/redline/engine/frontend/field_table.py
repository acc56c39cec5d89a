"""Every request field of SGLang, vLLM and the OpenAI and Anthropic clients, and what it does here.

A field works, is refused, or cannot change an answer. One that works only on other routes is
refused too. A name with a dot is a field of a nested object, or of the objects in a list.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.reasoning import is_budget_plugin
from redline.spec.errors import RequestError

Route = Literal[
    "chat", "completions", "messages", "responses", "tokenize", "generate", "sampling_params"
]

_SAMPLING = """
    temperature top_p top_k min_p repetition_penalty frequency_penalty presence_penalty logit_bias
    max_tokens max_completion_tokens max_new_tokens min_tokens min_new_tokens seed sampling_seed
    stop stop_token_ids ignore_eos no_stop_trim include_stop_str_in_output skip_special_tokens"""
_GRAMMARS = """
    response_format json_schema regex ebnf structural_tag structured_outputs
    guided_json guided_regex guided_grammar guided_choice"""
_BUDGETS = "thinking_token_budget thinking_budget max_thinking_tokens custom_params"
_REASONING = f"""
    thinking reasoning reasoning_effort enable_thinking output_config include_reasoning
    {_BUDGETS} clear_thinking drop_thinking preserve_thinking"""
_TEMPLATE = """
    chat_template_kwargs add_generation_prompt continue_final_message add_special_tokens documents
    verbosity task"""
_SERVER_TOOLS = "web_search_options mcp_servers"  # they are left out, and the log says so
_CHAT_OPTIONS = f"{_SAMPLING} {_GRAMMARS} {_REASONING} {_TEMPLATE} {_SERVER_TOOLS}"
_ANY_ROUTE = """
    stream rid cache_salt extra_key priority bootstrap_host bootstrap_port bootstrap_room"""
_OPENAI = f"""
    {_ANY_ROUTE} n echo logprobs prompt_logprobs return_token_ids return_prompt_token_ids
    return_tokens_as_token_ids"""
_CHAT = f"""
    {_OPENAI} {_CHAT_OPTIONS} messages tools tool_choice parallel_tool_calls top_logprobs
    separate_reasoning stream_reasoning functions function_call"""

_WORKS: Mapping[Route, str] = {
    "chat": _CHAT,
    "completions": f"""
        {_OPENAI} {_SAMPLING} {_GRAMMARS} {_BUDGETS} prompt best_of add_special_tokens""",
    "messages": f"""
        {_ANY_ROUTE} {_CHAT_OPTIONS} messages system tools tool_choice stop_sequences output_format
        context_management""",
    "responses": f"""
        {_ANY_ROUTE} {_CHAT_OPTIONS} input instructions previous_response_id tools tool_choice
        parallel_tool_calls max_output_tokens text truncation include top_logprobs""",
    "tokenize": f"{_CHAT} prompt best_of return_token_strs",
    "generate": f"""
        {_ANY_ROUTE} text input_ids image_data sampling_params return_logprob logprob_start_len
        top_logprobs_num token_ids_logprob return_text_in_logprobs max_thinking_tokens""",
    "sampling_params": f"{_SAMPLING} {_GRAMMARS} {_BUDGETS} n",
}
_WORKS_NESTED = """
    stream_options.include_usage stream_options.continuous_usage_stats
    messages.role messages.content messages.name messages.tool_calls messages.tool_call_id
    messages.function_call messages.refusal messages.reasoning_content messages.reasoning
    messages.thinking messages.reasoning_text messages.reasoning_details messages.thinking_blocks
    messages.tools messages.task messages.phase messages.prefix messages.partial messages.wo_eos
    messages.clear_at messages.output_config
    system.type system.text content.type content.text content.refusal content.thinking content.id
    content.name content.input content.tool_use_id content.content content.is_error content.status
    content.tool_name content.source content.title content.context
    content.image_url image_url.url source.type source.data source.content source.url
    tool_calls.id tool_calls.type tool_calls.function function_call.name function_call.arguments
    tools.type tools.function tools.name tools.description tools.input_schema tools.input_examples
    tools.strict function.name function.description function.parameters function.strict
    function.arguments tool_choice.type tool_choice.name tool_choice.function
    tool_choice.allowed_tools tool_choice.disable_parallel_tool_use allowed_tools.mode
    allowed_tools.tools input_schema.type input_schema.properties input_schema.required
    response_format.type response_format.json_schema json_schema.schema json_schema.strict
    structured_outputs.json structured_outputs.regex structured_outputs.choice
    structured_outputs.grammar structured_outputs.json_object structured_outputs.structural_tag
    thinking.type thinking.enabled thinking.effort thinking.budget_tokens thinking.clear_thinking
    reasoning.enabled reasoning.effort reasoning.max_tokens reasoning.exclude
    output_config.effort output_config.format format.type format.schema format.strict
    context_management.edits edits.type edits.keep keep.type keep.value
    text.format text.verbosity tools.parameters tools.format format.syntax format.definition
    tools.tools tools.execution tools.environment environment.type environment.skills skills.name
    skills.description skills.path tool_choice.mode tool_choice.tools reasoning.context
    reasoning.mode reasoning.summary reasoning.generate_summary prompt_cache_options.prewarm"""

# `name=VALUE` passes with that value. Otherwise only null, false, 0, "" and [] pass.
_REFUSED = {
    "input other than text and images": """
        video_data audio_data input_embeds prompt_embeds positional_embed_overrides
        encoder_urls encoder_handoff doc_split_options""",
    "output other than text": 'audio modalities=["text"]',
    "LoRA": "lora_path lora_id",
    "stopping at a regular expression": "stop_regex",
    "stopping at repetition": "repetition_detection",
    "filling in before a suffix": "suffix",
    "a plugin of the sampler": "custom_logit_processor logits_processors vllm_xargs={}",
    "watermarking": "watermark watermarking",
    "beam search": "use_beam_search beam_width=1",
    "choosing the best of several": "best_of=1",
    "restricting the vocabulary": "bad_words allowed_token_ids",
    "cutting the prompt": "truncate_prompt_tokens",
    "a template in the request": "chat_template chat_template_kwargs.chat_template",
    "attention other than causal": "bidir_prefix_len multi_item_delimiter_indices decision_layout",
    "reasoning outside of chat": "require_reasoning",
    "a budget over several requests": "output_config.task_budget reasoning.experimental",
    "a style of OpenAI's models": "personality",
    "changing how one request's schema is enforced": """
        guided_whitespace_pattern structured_outputs.whitespace_pattern
        structured_outputs.disable_any_whitespace
        structured_outputs.disable_additional_properties""",
    "keeping state on the server": """
        session_params thread compaction resumption={"type":"disabled"} background
        kv_transfer_params ec_transfer_params conversation""",
    "a container or check that runs on the server": "container moderation",
    "returning this": """
        return_hidden_states return_routed_experts return_indexer_topk return_entropy return_bytes
        return_sampling_mask return_flat_raw_sampling_mask return_flat_raw_top_logprobs
        return_flat_raw_output_top_logprobs return_meta_info return_input_ids_in_sglext
        return_output_ids_in_sglext return_prompt_text return_token_offsets logprob_token_ids
        token_ids_logprob_rows token_indices_to_pool stream_options.include_internal_content""",
}

_HARMLESS = {
    "one model is served, whatever its name": "model fallbacks fallback_credit_token",
    "it is for accounts, logs or statistics": """
        user safety_identifier metadata store user_profile_id workspace_id billing_policy
        diagnostics request_id conversation_id custom_labels external_trace_header received_time
        log_metrics no_logs return_cached_tokens_details return_spec_tokens_details
        return_weight_versions usage betas anthropic_version anthropic_beta messages.mask
        messages.annotations messages.audio client_metadata access_programs storage_routing""",
    "it chooses where or how fast a request runs": """
        service_tier speed inference_geo server_timeout_minutes prediction session_id routing_key
        routed_dp_rank data_parallel_rank disagg_prefill_dp_rank bootstrap_pair_key decode_tp_size
        http_worker_ipc guided_decoding_backend""",
    "every prefix is cached anyway": """
        cache_control prompt_cache_key prompt_cache_options prompt_cache_retention kv_hints
        content.cache_control content.prompt_cache_breakpoint system.cache_control
        tools.cache_control prompt_cache_options.mode prompt_cache_options.ttl
        prompt_cache_options.comparison_response_id""",
    "it only shapes the events of a stream": """
        stream_options stream_interval stream_options.include_obfuscation
        tools.eager_input_streaming tool_calls.index""",
    "it is an option of something that is refused": """
        length_penalty early_stopping truncation_side routed_experts_start_len
        routed_experts_prompt_start sampling_logprobs_mode return_flat_raw_top_logprobs_b64
        return_flat_raw_sampling_mask_b64 mm_routing_labels mm_payload return_mm_kwargs video_config
        use_audio_in_video
        video_max_dynamic_patch need_wait_for_mm_inputs num_items_assigned custom_params
        tools.allowed_callers content.caller content.toolset_name background_options image
        max_tool_calls""",
    "an image is known by a hash of its own file": "mm_hashes mm_content_hashes",
    "only the image processors of other models read it": """
        max_dynamic_patch min_dynamic_patch image_max_dynamic_patch images_config""",
    "every image is scaled as the server's settings say": """
        mm_processor_kwargs media_io_kwargs content.detail image_url.detail""",
    "only tokenizers written in Python read it": "spaces_between_special_tokens",
    "reasoning is always sent as plain text, and never signed": """
        thinking.display thinking.block_binding content.signature content.data""",
    "replies cite nothing": "content.citations system.citations source.media_type",
    "every tool is offered from the start": "tools.defer_loading function.defer_loading",
    "the client runs every tool, and the model sees its result as text": """
        tools.async tools.output_schema""",
    "the model does not see it": """
        json_schema.name json_schema.description format.name format.description""",
}

WORKS = {route: frozenset(names.split()) for route, names in _WORKS.items()}
WORKS_NESTED = frozenset(_WORKS_NESTED.split())
HARMLESS = {name: reason for reason, names in _HARMLESS.items() for name in names.split()}
# For each field: the feature that it asks for, and the value that asks for nothing.
REFUSED = {
    name: (feature, json.loads(neutral or "null"))
    for feature, words in _REFUSED.items()
    for name, _, neutral in (word.partition("=") for word in words.split())
}
SERVER_TOOL_FIELDS = tuple(_SERVER_TOOLS.split())
CHAT_OPTIONS = frozenset(_CHAT_OPTIONS.split())  # what the other chat APIs take over from chat

_ROUTE_NAMES: Mapping[Route, str] = {
    "sampling_params": "sampling_params",
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "messages": "/v1/messages",
    "generate": "the top of /generate's body",
    "responses": "/v1/responses",
    "tokenize": "/v1/tokenize",
}
_KNOWN = frozenset().union(*WORKS.values(), (name for name in REFUSED if "." not in name))
_NEUTRAL = {"n": 1, "top_logprobs": 0}
_REFUSED_NESTED = [name.split(".") for name in REFUSED if "." in name]


def check_fields(given: Fields, route: Route) -> None:
    """Refuses each field that would change the answer elsewhere, and would do nothing here.

    Like SGLang, this tolerates a name that nobody knows, except in `sampling_params`.
    """
    values = given.values
    named = values.keys() if route == "sampling_params" else _KNOWN.intersection(values)
    suspects = [name for name in named if name not in WORKS[route] and name not in HARMLESS]
    for name in sorted(suspects, key=str):
        field, value = given.path(ascii(name).strip("'")[:100]), values[name]
        if name == "custom_logit_processor" and is_budget_plugin(value):
            continue
        if name in REFUSED:
            feature, neutral = REFUSED[name]
            if fields.is_set(value) and not (type(value) is type(neutral) and value == neutral):
                raise RequestError(field, f"{feature} is not supported")
        elif _asks(name, value) and not _is_repeated(name, values):
            raise RequestError(field, _whereabouts(name, route))
    for outer, name in _REFUSED_NESTED:
        for path, member in _objects(given.path(outer), values.get(outer)):
            if fields.is_set(member.get(name)):
                feature = REFUSED[f"{outer}.{name}"][0]
                raise RequestError(f"{path}.{name}", f"{feature} is not supported")


def _asks(name: str, value: Any) -> bool:
    """For a field of another route. Any number but a neutral one asks for something, even 0."""
    return value != _NEUTRAL.get(name) if type(value) in (int, float) else fields.is_set(value)


def _is_repeated(name: str, values: Mapping[str, Any]) -> bool:
    """A body for several routes may say the same at the top and in `sampling_params`."""
    params = values.get("sampling_params")
    if not isinstance(params, dict):
        return False
    names = list(params) if name == "sampling_params" else [name]
    return all(params.get(each) == values.get(each) for each in names)


def _whereabouts(name: str, route: Route) -> str:
    if route == "generate" and name in WORKS["sampling_params"]:
        return "belongs in sampling_params"
    homes = [text for other, text in _ROUTE_NAMES.items() if name in WORKS[other]]
    return f"has no meaning here; it belongs in {homes[0]}" if homes else "is not a known parameter"


def _objects(field: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        yield field, value
    elif isinstance(value, list):
        yield from ((f"{field}[{at}]", v) for at, v in enumerate(value) if isinstance(v, dict))
