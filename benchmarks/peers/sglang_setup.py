"""Chooses SGLang 0.5.17's best flags on Hopper from what is installed, without importing it."""

import argparse
import json
import shlex
from collections.abc import Sequence

from benchmarks.harness.servers import Server
from benchmarks.harness.shapes import HYBRID, SMALL
from benchmarks.peers.installed import package_folder

MODULE = "benchmarks.peers.sglang_server"
EXPERTS = "humming", "marlin"  # SGLang's MoE kernels for NVFP4
_ALWAYS = """--grammar-backend none --sampling-backend pytorch --skip-server-warmup
    --mm-feature-transport cpu"""  # greedy requests use neither back end
_OPT_IN = {SMALL: "--enable-fused-qk-norm-rope", HYBRID: "--enable-linear-replayssm"}
# SGLang overrules --quantization humming on a ModelOpt checkpoint, so the same format is declared
# in Humming's words. The shorter "dtype" and "group_size" would apply to the activations too.
_HUMMING_NVFP4 = {
    "quant_method": "humming",
    "weight_dtype": "float4e2m1",
    "weight_scale_dtype": "float8e4m3",
    "weight_scale_group_size": 16,
    "weight_scale_2_type": "tensor",
    "ignore": ["lm_head", "mlp.gate", "self_attn", "linear_attn", "shared_expert", "mtp"],
}


def expert_kernels(options: argparse.Namespace) -> list[str | None]:
    """Returns the MoE kernels worth trying. None leaves the choice to SGLang."""
    if options.weights != "nvfp4":
        return [None]
    humming = options.model in _OPT_IN and package_folder(options.sglang_python, "humming")
    return [*EXPERTS] if humming else ["marlin"]


def candidate_servers(
    options: argparse.Namespace, limits: str, decode: Sequence[int], prefill: Sequence[int]
) -> list[Server]:
    """Returns every configuration to try, since none is the best at all batch sizes.

    For example, an opt-in kernel may win at batch 64 and lose at 1 and 8.
    """
    chosen = options.sglang_experts if options.weights == "nvfp4" else None
    servers = []
    for experts in chosen or expert_kernels(options):
        servers.append(best_server(options, limits, decode, prefill, experts))
        if options.model in _OPT_IN and not options.sglang_plain:
            plain = best_server(options, limits, decode, prefill, experts, plain=True)
            servers.append(plain._replace(name=f"{plain.name}, plain"))
    return servers


def best_server(
    options: argparse.Namespace,
    limits: str,
    decode: Sequence[int],
    prefill: Sequence[int],
    experts: str | None = None,
    *,
    plain: bool = False,
) -> Server:
    """Returns SGLang with CUDA graphs for these `decode` batches and `prefill` token counts.

    The user's flags come last, so they override ours.
    """
    flags = [*f"{_ALWAYS} {limits}".split(), "--cuda-graph-bs-decode", *map(str, decode)]
    lacks = ["--enable-torch-compile, which takes minutes"]
    kernels = package_folder(options.sglang_python, "sgl_kernel")
    flash_attention = kernels and any(kernels.glob("flash_ops*"))
    if opt_in := _OPT_IN.get(options.model):
        flags += ["--cuda-graph-bs-prefill", *map(str, prefill)]
        flags += [] if plain or options.sglang_plain else [opt_in]
        flags += ["--attention-backend", "fa3" if flash_attention else "flashinfer"]
    else:  # the sparse models choose their own attention
        flags.append("--disable-prefill-cuda-graph")
    if experts == "humming":
        override = json.dumps({"quantization_config": _HUMMING_NVFP4})
        flags += ["--quantization", "humming", "--json-model-override-args", override]
    elif experts == "marlin":
        lacks.append("Humming's experts, which are faster than Marlin's in prefill")
    else:
        lacks.append("expert tiles tuned in this run: it has those it ships, or else its defaults")
    flags += ["--moe-runner-backend", experts] if experts else []
    flags += shlex.split(options.sglang_flags)
    if opt_in and opt_in not in flags:
        lacks.append(opt_in)
    if not flash_attention:
        lacks.append("FlashAttention-3, which is not installed")
    if "--disable-prefill-cuda-graph" in flags:
        lacks.append("prefill graphs")
    name = f"SGLang, {experts.capitalize()}" if experts else "SGLang"
    return Server(name, MODULE, flags, lacks, peer=True, python=options.sglang_python)


def with_forced_drafts(server: Server, drafts: int, tokens_a_step: float) -> Server:
    """Adds the MTP head, which the checkpoint keeps in bf16, and forces its acceptance."""
    flags = f"""--speculative-algorithm NEXTN --speculative-num-steps {drafts}
        --speculative-eagle-topk 1 --speculative-num-draft-tokens {drafts + 1}
        --speculative-moe-runner-backend triton"""
    forced = {
        "SGLANG_SIMULATE_ACC_LEN": str(tokens_a_step),
        # By default every accepted token is the same one, and all requests would share experts.
        "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
    }
    return server._replace(flags=[*flags.split(), *server.flags], variables=(*forced.items(),))
