"""Launches SGLang with the benchmarks' random weights, and mends a crash of its with Humming.

Both changes are installed at import, because SGLang's worker processes import this file again.
"""

import os
import sys

import sglang.srt.model_loader.loader as loader
from sglang.srt.layers.moe.moe_runner.humming import HummingRunnerCore
from sglang.srt.layers.moe.moe_runner.triton_utils import moe_align_block_size

from benchmarks.peers.random_weights import randomize


def sort_for_each_gemm(runner, topk_ids, prepare=HummingRunnerCore._prepare_indexed_gemm_kwargs):
    """SGLang pads each expert's tokens to the first GEMM's tile, and uses that list for both.

    At some sizes, such as 1,536 tokens of Qwen3.5, Humming gives the second GEMM another tile.
    """
    first, second = prepare(runner, topk_ids)
    configs, rows = runner.humming_gemm_configs["indexed"], second["valid_shape_m"]
    up, down = (
        next(config["block_shape"][0] for low, high, config in configs[key] if low < rows <= high)
        for key in ("w13_tuning_config", "w2_tuning_config")
    )
    if up != down:
        lists = moe_align_block_size(topk_ids, down, runner.num_experts, ignore_invalid_expert=True)
        second |= zip(("sorted_ids", "expert_ids", "num_tokens_padded"), lists, strict=True)
    return first, second


loader.initialize_dummy_weights = lambda model, *args, **kwargs: randomize(model)
HummingRunnerCore._prepare_indexed_gemm_kwargs = sort_for_each_gemm

if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    # Without this, an HTTP worker whose imports take over 10 s is killed and restarted for ever.
    os.environ.setdefault("SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT", "300")
    launch_server(prepare_server_args(sys.argv[1:]))
