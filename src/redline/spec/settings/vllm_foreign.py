"""vLLM's flags and variables that set nothing here, by the reason. `foreign.py` has the notation.

The names are those of vLLM 0.36, with older ones and those of community builds that launch lines
still carry. Most names that SGLang has too are in `foreign.py`.
"""

# SGLang takes these too, so they do not show that a launch line is vLLM's.
ALSO_SGLANG = """
    checkpoint_prepare_on_startup dcp_comm_backend enable_mfu_metrics
    decode_context_parallel_size enable_mamba_cache_stochastic_rounding engram_config
    kv_events_config mamba_cache_philox_rounds max_loras offload_group_size
    offload_num_in_group offload_prefetch_step otlp_traces_endpoint trust_request_chat_template"""

IGNORED = {
    "each operation has one kernel here": """
        moe_backend=auto linear_backend=auto kernel_config= attention_config= ir_op_priority=
        enable_flashinfer_autotune monokernel sparse_indexer_topk_backend= mamba_ssu_algorithm=
        mamba_prefill_backend= gdn_prefill_backend= kda_prefill_backend= kda_decode_backend=
        use_replayssm replayssm_buffer_len= disable_cascade_attn! use_fp64_gumbel
        override_attention_dtype= performance_mode= engram_config=""",
    "the kernels are compiled and fused already": "optimization_level=",
    "graphs are captured in powers of two, with and without prompt tokens": """
        cudagraph_capture_sizes+ cuda_graph_sizes+ max_seq_len_to_capture=""",
    "the ranks always run as processes of this server": """
        distributed_executor_backend=mp data_parallel_backend=mp ray_workers_use_nsight
        cpu_distributed_timeout_seconds= data_parallel_coordinator_startup_timeout_seconds=
        data_parallel_rpc_port= enable_shm_tensor_arena enable_fault_tolerance
        fault_tolerance_config= watchdog_config=""",
    "processes are not pinned; use taskset or numactl": """
        numa_bind numa_bind_nodes+ numa_bind_cpus+""",
    "a request's cache is never divided by position; --enable-dp-attention also saves memory": """
        decode_context_parallel_size=1 dcp_comm_backend= dcp_q_replicate
        dcp_kv_cache_interleave_size=1 cp_kv_cache_interleave_size=1""",
    "--collective-backend chooses the collectives, and one kernel does every all-reduce's sum": """
        all2all_backend=auto all2all_timeout_seconds= enable_dbo ubatch_size=0 dbo_schedule=
        dbo_decode_token_threshold= dbo_prefill_token_threshold= dp_sync_interval= enable_hc_sp
        disable_nccl_for_dp_synchronization enable_batch_sharded_sampling""",
    "experts and MLPs are divided evenly among the ranks, and never rebalanced": """
        eplb_config= expert_placement_strategy=linear enable_elastic_ep elastic_ep_max_dp_size=
        enable_ep_weight_filter!""",
    "long prompts are always computed in chunks": "enable_chunked_prefill!",
    "the scheduler sizes each step and admits requests by rules of its own": """
        max_num_scheduled_tokens= long_prefill_token_threshold=0 max_num_partial_prefills=
        long_prefill_token_threshold_adaptive max_long_partial_prefills= pp_microbatch_min_tokens=
        scheduler_reserve_full_isl! watermark= prefill_schedule_interval=1 enable_prefill_hold
        prefill_hold_ttft_weight= prefill_hold_max_wait= cache_aware_admission_window=0
        cache_aware_admission_threshold= async_scheduling_depth=2 num_scheduler_steps=1
        max_num_inflight_kv_loads= max_async_kv_loads_per_step= preemption_mode=recompute""",
    "--max-running-requests and --max-queued-requests are the limits": """
        max_num_active_seqs= max_num_queued_tokens=""",
    "--max-total-tokens gives the cache's size in tokens": """
        num_gpu_blocks_override= enable_extensible_kv_cache""",
    "a preempted request is computed again; --hicache-size sizes the host cache": "swap_space=0",
    "the cache tiers have one layout, and one policy for copying and eviction": """
        kv_offloading_backend=native prefix_caching_hash_algo= prefix_match_unit=
        kv_sharing_fast_prefill kv_events_config=""",
    "recurrent state and its snapshots share the KV cache's pages, in every mode": """
        mamba_cache_mode= mamba_block_size= prefix_cache_retention_interval= swa_bounded_replay
        enable_mamba_shared_prefix_checkpoint disable_hybrid_kv_cache_manager""",
    "recurrent state is always float32": """
        mamba_cache_dtype=auto|float32 mamba_ssm_cache_dtype=auto|float32
        enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds=""",
    "an FP8 cache is never calibrated at start-up": "calculate_kv_scales",
    "there is one loader, which has no options": """
        safetensors_load_strategy= safetensors_prefetch_num_threads= ignore_patterns+
        safetensors_prefetch_block_size= use_tqdm_on_load release_weight_page_cache
        pt_load_map_location= shuffle_safetensors_files max_parallel_loading_workers=
        allow_deprecated_quantization model_share_config= checkpoint_prepare_on_startup""",
    "a checkpoint's code is never run": "code_revision=",
    "the weights always stay on the device": """
        offload_backend= cpu_offload_params+ offload_group_size=0 offload_num_in_group=
        offload_prefetch_step= offload_params+ enable_sleep_mode sleep_mode_backend=
        sleep_mode_offload_cudagraph sleep_preserve_parameter_names+ enable_cumem_allocator
        enable_nccl_comm_suspend""",
    "one process tokenizes, from tokenizer.json": """
        api_server_count=1 renderer_num_workers= disable_frontend_multiprocessing""",
    "grammars always go through llguidance": "guided_decoding_backend=auto|guidance",
    "tool calls are always parsed": "enable_auto_tool_choice!",
    "a request with a template of its own gets a 400": "trust_request_chat_template",
    "a request may ask for up to 64 top logprobs": "max_logprobs=64",
    "a stream reports its usage if the request's stream_options ask": "enable_force_include_usage",
    "replies have fixed keys and headers": """
        enable_request_id_headers! enable_per_request_metrics per_request_spec_decode_metrics=none
        fingerprint_mode= fingerprint_value= sse_keep_alive_interval=""",
    "no local file is ever read for a request": "allowed_local_media_path=",
    "images are decoded, encoded and cached in one way, and video is refused": """
        media_io_kwargs= mm_processor_cache_gb=0 mm_processor_cache_type=
        mm_hasher_algorithm= mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name=
        mm_encoder_tp_mode= mm_encoder_attn_backend= mm_encoder_attn_dtype= interleave_mm_strings
        mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path= skip_mm_profiling!
        mm_encoder_fp8_scale_save_margin= mm_encoder_fp8_scale_save_every_wrap mm_tensor_ipc=
        video_pruning_rate= video_pruning_method= mm_processor_device= mm_ipc_gpu_memory_gb=
        mm_device_do_normalize enable_mm_embeds disable_chunked_mm_input encoder_cache_size=
        disable_mm_preprocessor_cache trust_request_mm_kwargs mm_tensor_refs_config=
        ec_events_config= ec_transfer_config= ec_manager_config=""",
    "the log's lines are fixed; --log-level and --log-requests choose among them": """
        disable_log_stats aggregate_engine_logging enable_logging_iteration_details max_log_len=
        enable_log_outputs enable_log_deltas log_error_stack logging_config= log_config_file=
        uvicorn_log_level= disable_uvicorn_access_log! disable_access_log_for_endpoints=
        jit_monitor_mode= jit_monitor_verbose fail_on_environ_validation""",
    "/metrics has fixed names and buckets": """
        show_hidden_metrics_for_version= kv_cache_metrics kv_cache_metrics_sample=
        custom_histogram_buckets= cudagraph_metrics enable_mfu_metrics
        enable_server_load_tracking""",
    "no traces are exported; /start_profile writes a profile": """
        otlp_traces_endpoint= collect_detailed_traces+ enable_layerwise_nvtx_tracing""",
    "--allowed-origins alone decides what a web page may do": """
        allow_credentials allowed_methods= allowed_headers=""",
    "the routes and their limits are fixed": """
        root_path= disable_fastapi_docs! enable_offline_docs enable_tokenizer_info_endpoint
        h11_max_incomplete_event_size= h11_max_header_count= max_tokenize_tokens= enable_scale_out
        enable_prompt_token_ids cohere_is_reasoning_model cohere_format=
        enable_flash_late_interaction endpoint_plugin_stop_timeout=""",
    "no adapter is loaded": """
        max_loras= max_cpu_loras= max_expert_lora_rank= lora_split_k_reduction= lora_dtype=
        enable_tower_connector_lora fully_sharded_loras enable_lora_embedding_modules
        specialize_active_lora enable_mixed_moe_lora_format enable_moe_shared_loras
        max_lora_cls_labels=""",
}
REFUSED = {
    "only tensor, expert, pipeline and data parallelism are built": """
        prefill_context_parallel_size=1""",
    "all DP ranks belong to one server; --nnodes spreads it over machines": """
        data_parallel_rank= data_parallel_start_rank= data_parallel_size_local=
        data_parallel_address= data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb data_parallel_supervisor_port=
        dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=
        dp_supervisor_probe_failure_threshold= headless_client_handshake_address=""",
    "LoRA adapters cannot be loaded; merge the adapter into the checkpoint": """
        lora_modules+ default_mm_loras=""",
    "only generation is served": """
        runner=auto|generate task=auto|generate convert=auto|none pooler_config=
        override_pooler_config= mm_encoder_only diffusion_config=""",
    "a request cannot bring code, or ask for hidden states or routes": """
        enable_prompt_embeds return_sampling_mask enable_trace_replay aux_output_config=
        logits_processor_pattern=""",
    "weights are quantized by `redline quantize`, or at load by --dense-format fp8": """
        quantization_config=""",
    "the weights never change while the server runs": "weight_transfer_config=",
    "--kv-cache-dtype holds for every layer": "kv_cache_dtype_skip_layers+",
    "config.json describes the model; --hf-overrides replaces its keys": """
        hf_config_path= config_format=auto|hf rope_scaling= rope_theta= disable_sliding_window
        additional_config=""",
    "no outside code is loaded": """
        logits_processors+ io_processor_plugin= reasoning_parser_plugin= tool_parser_plugin=
        worker_cls=auto worker_extension_cls= scheduler_cls= model_class_overrides= middleware=
        tool_server=""",
    "only a request's own fields shape its sampling; see --preferred-sampling-params": """
        masked_token_ids+ watermark_config=""",
    "logprobs are always the model's own, from before the temperature": """
        logprobs_mode=raw_logprobs""",
    "each request sets its own return_tokens_as_token_ids": "return_tokens_as_token_ids",
    "a template gets each message's content as one string": """
        chat_template_content_format=auto|string""",
    "a reply's role is always assistant": "response_role=assistant",
    "a request's reasoning effort is read as the model's template defines it": """
        reasoning_effort_map= anthropic_disabled_thinking_effort=auto""",
    "with tool_choice none, the tools are always left out of the prompt": """
        exclude_tools_when_tool_choice_none!""",
    "a tool is held to its schema if the request marks it strict": "tool_strict_level=auto",
    "the server speaks plain HTTP on a TCP port; put a reverse proxy in front of it": """
        ssl_keyfile= ssl_certfile= ssl_ca_certs= ssl_cert_reqs=0 ssl_ciphers= enable_ssl_refresh
        uds= grpc grpc_port= tokens_only""",
}
# Any other variable only chooses among vLLM's own kernels, processes and caches.
IGNORED_VARIABLES = {
    "results never depend on the batch, unless --oea-baseline is set": "VLLM_BATCH_INVARIANT=1",
    "a longer context needs max_position_embeddings in --hf-overrides": """
        VLLM_ALLOW_LONG_MAX_MODEL_LEN=0""",
    "--kv-cache-memory-bytes gives the cache's size": "VLLM_CPU_KVCACHE_SPACE=",
    "a draft is accepted only if the model samples that very token": """
        VLLM_SPEC_ACCEPT_THRESHOLD_ACC=1|1.0 VLLM_SPEC_ACCEPT_THRESHOLD_SINGLE=1|1.0""",
    "an idle server always sleeps": "VLLM_SLEEP_WHEN_IDLE=1",
    "no usage statistics are ever sent": "VLLM_NO_USAGE_STATS=1 VLLM_DO_NOT_TRACK=1",
}
REFUSED_VARIABLES = {
    "a model comes from Hugging Face or from a folder, under its own name": """
        VLLM_USE_MODELSCOPE=0 VLLM_MODEL_REDIRECT_PATH=""",
    "weights are quantized by `redline quantize`, or at load by --dense-format fp8": """
        VLLM_FP8_MOE_REQUANT=none VLLM_HUMMING_ONLINE_QUANT_CONFIG=
        VLLM_EXL3_ONLINE_TRELLIS_BITS=""",
    "a sparse model always attends to what its indexer picks": "VLLM_GLM_FORCE_DENSE_MLA=0",
    "routing is never forced": "VLLM_MOE_ROUTING_SIMULATION_STRATEGY=",
    "a tool is held to its schema if the request marks it strict": """
        VLLM_ENFORCE_STRICT_TOOL_CALLING=1""",
    "all DP ranks belong to one server; --nnodes spreads it over machines": """
        VLLM_DP_SIZE=1 VLLM_DP_RANK=0""",
    "LoRA adapters cannot be loaded; merge the adapter into the checkpoint": """
        VLLM_ALLOW_RUNTIME_LORA_UPDATING=0 VLLM_LORA_RESOLVER_CACHE_DIR=
        VLLM_LORA_RESOLVER_HF_REPO_LIST=""",
    "no outside code is loaded": "VLLM_PLUGINS=",
}
