"""Launches SGLang with random weights under which routing depends on the token and is uniform.

SGLang's own dummy loader leaves integer weights uninitialized, so this replaces it. It also mends
a crash of SGLang's with Humming. Both changes are installed at import, because SGLang's worker
processes import this file again.
"""

import os
import sys

import sglang.srt.model_loader.loader as loader
import torch
from sglang.srt.layers.moe.moe_runner.humming import HummingRunnerCore
from sglang.srt.layers.moe.moe_runner.triton_utils import moe_align_block_size

from redline.spec.files import raise_open_file_limit


@torch.no_grad()
def randomize(model, *args, **kwargs) -> None:
    centred_norms = "Qwen3_5" in type(model).__name__
    for name, parameter in model.named_parameters():
        p = parameter.data
        if p.dtype == torch.uint8:
            p.random_(0, 256)
        elif p.dtype == torch.int32 and name.endswith("_weight"):  # as Humming packs them
            p.view(torch.uint8).random_(0, 256)
        elif p.dtype == torch.float8_e4m3fn and "scale" in name:
            p.view(torch.uint8).random_(0x60, 0x7F)
        elif p.dtype == torch.float8_e4m3fn:
            for part in p.split(16 if p.dim() == 3 else 1 << 20):
                part.copy_(torch.randn(part.shape, device=p.device, dtype=torch.bfloat16).mul_(60))
        elif not p.is_floating_point():
            continue
        elif "scale" in name:
            p.fill_(2e-6 if "scale_2" in name else 2e-5 if "scale_inv" in name else 1.0)
        elif (
            "embed_tokens" in name
        ):  # these outweigh the layers' outputs, so the token picks the experts
            p.normal_(0, 1)
        elif name.endswith("mlp.gate.weight") or "lm_head" in name:
            p.normal_(0, 0.02)
        elif "norm" in name:
            p.fill_(0.0 if centred_norms and "linear_attn" not in name else 1.0)
        else:
            p.normal_(0, 1e-3)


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


loader.initialize_dummy_weights = randomize
HummingRunnerCore._prepare_indexed_gemm_kwargs = sort_for_each_gemm

if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    # SGLang asks for 65,535 open files, and keeps the usual 1,024 if the hard limit is lower.
    raise_open_file_limit()
    # Without this, an HTTP worker whose imports take over 10 s is killed and restarted for ever.
    os.environ.setdefault("SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT", "300")
    launch_server(prepare_server_args(sys.argv[1:]))
