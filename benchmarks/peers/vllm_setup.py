"""Chooses vLLM 0.36's best flags on Hopper from what is installed, without importing it."""

import argparse
import json
import shlex
from collections.abc import Sequence

from benchmarks.harness.dialects import VLLM
from benchmarks.harness.servers import Server
from benchmarks.harness.shapes import HYBRID, QWEN_FLASH
from benchmarks.peers.installed import package_folder

_MODULE = "benchmarks.peers.vllm_server"
_OPT_IN = dict.fromkeys((HYBRID, QWEN_FLASH), "--use-replayssm")
_ALWAYS = "--disable-uvicorn-access-log --enable-prompt-tokens-details"
# In steps up to its largest graph, vLLM has FlashAttention-3 split the keys 32 ways, which takes
# 8.6 GB for 8,192 tokens of Qwen3.5. Its own default is 512.
_MOST_GRAPH_TOKENS = 2048
_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it takes minutes to compile, and no request samples
}
# vLLM chooses each of these by itself if its package is there.
_KERNELS = {
    "humming": "Humming's experts",
    "flashinfer": "FlashInfer's kernels",
    "cutlass": "its kernels in the CuTe DSL",
}
# A hybrid's blocks hold about 2,000 tokens, and by default a hit ends only at a block's end.
_PREFIX_CACHE = """--enable-prefix-caching --prefix-caching-hash-algo xxhash --prefix-match-unit 64
    --enable-mamba-shared-prefix-checkpoint"""


def candidate_servers(
    options: argparse.Namespace, limits: str, decode: Sequence[int], prefill: Sequence[int]
) -> list[Server]:
    """Returns vLLM with and without its opt-in kernel, which may win only at large batches."""
    servers = [best_server(options, limits, decode, prefill)]
    if options.model in _OPT_IN and not options.vllm_plain:
        plain = best_server(options, limits, decode, prefill, plain=True)
        servers.append(plain._replace(name=f"{plain.name}, plain"))
    return servers


def best_server(
    options: argparse.Namespace,
    limits: str,
    decode: Sequence[int],
    prefill: Sequence[int],
    *,
    plain: bool = False,
) -> Server:
    """Returns vLLM with CUDA graphs for these `decode` batches and `prefill` token counts.

    It runs torch.compile on the models that support it. The Qwen hybrids are fused by hand instead.
    The user's flags come last, so they override ours.
    """
    graphs = {
        "decode_cudagraph_capture_request_sizes": [*decode],
        "prefill_cudagraph_capture_token_sizes": [n for n in prefill if n <= _MOST_GRAPH_TOKENS],
    }
    flags = [*f"{_ALWAYS} {limits}".split(), "--compilation-config", json.dumps(graphs)]
    opt_in = _OPT_IN.get(options.model)
    flags += [opt_in] if opt_in and not (plain or options.vllm_plain) else []
    flags += shlex.split(options.vllm_flags)
    python = options.vllm_python
    lacks = ["its opt-in Rust front end"]
    if options.weights == "nvfp4" and "marlin" not in flags:
        lacks.append("a trial of Marlin's experts, which it ranks below Humming's on Hopper")
    lacks += [
        f"{kernels}, since {package} is not installed"
        for package, kernels in _KERNELS.items()
        if not package_folder(python, package)
    ]
    if opt_in and opt_in not in flags:
        lacks.append(opt_in)
    return Server("vLLM", _MODULE, flags, lacks, True, (*_VARIABLES.items(),), python, VLLM)


def prefix_cache_flags(host_bytes: float) -> str:
    return _PREFIX_CACHE + f" --kv-offloading-size {host_bytes / 2**30:.6f}" * bool(host_bytes)


def with_forced_drafts(server: Server, drafts: int, tokens_a_step: float) -> Server:
    """Adds the MTP head, which the checkpoint keeps in bf16, and forces its acceptance."""
    config = {"method": "mtp", "num_speculative_tokens": drafts, "moe_backend": "triton"}
    config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": tokens_a_step}
    flags = ["--speculative-config", json.dumps(config), *server.flags]
    lack = "FlashInfer's experts for the MTP head, which download files: it has Triton's"
    return server._replace(flags=flags, lacks=[*server.lacks, lack])
