"""Other engines' MoE layers: SGLang 0.5.17's Triton kernel and Marlin, and Humming 0.1.21.

Each builder takes a `Layer` and returns a function that maps a token count to the variants to try.
A variant takes (x, routing weights, expert ids, token count), and returns the weighted sum.
"""

import contextlib
import dataclasses
import functools
import json
from types import SimpleNamespace
from typing import NamedTuple

import torch

from redline.kernels.formats import Matrix
from redline.kernels.selftest.inputs import Inputs
from redline.spec.weight_formats import INT4_FORMATS

_TILE_KEYS = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "num_warps",
    "num_stages",
)
_SMALL_TILES = [
    (16, 64, 128, 1, 4, 4),
    (16, 128, 128, 1, 4, 3),
    (16, 64, 128, 1, 4, 3),
    (16, 32, 128, 1, 4, 5),
]
# These tiles won a sweep on an H100. They are keyed by format, and by "more than 256 tokens".
_TRITON_TILES = {
    ("bf16", False): [*_SMALL_TILES, (16, 64, 256, 1, 4, 3)],
    ("fp8", False): [*_SMALL_TILES, (64, 64, 128, 1, 4, 4)],
    ("bf16", True): [(128, 256, 64, 1, 8, 4), (64, 256, 64, 1, 8, 4), (128, 128, 64, 1, 8, 3)],
    ("fp8", True): [(64, 128, 128, 1, 4, 3), (64, 128, 128, 16, 4, 4), (128, 128, 128, 1, 8, 3)],
}


class Layer(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix

    @classmethod
    def random(cls, inputs: Inputs, form, hidden: int, width: int, experts: int) -> "Layer":
        gate, up = (inputs.matrix(form, width, hidden, experts) for _ in range(2))
        up = dataclasses.replace(up, global_scales=gate.global_scales)  # peers share one scale
        matrices = gate, up, inputs.matrix(form, hidden, width, experts)
        for matrix in matrices if gate.zero_points is not None else ():
            matrix.zero_points.fill_(8)  # symmetric weights, for which Marlin has less to do
        return cls(*matrices)

    def projections(self) -> tuple[Matrix, Matrix]:
        """Returns gate and up stacked as one matrix, and then down."""
        gate, up = self.gate, self.up
        joined = {
            name: torch.cat([getattr(gate, name), getattr(up, name)], 1)
            for name in ("values", "scales", "zero_points")
            if getattr(gate, name) is not None
        }
        return dataclasses.replace(gate, **joined), self.down


@functools.cache
def _prepare_sglang() -> None:
    """Lets SGLang's layers run with no server and no process group."""
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args().install()
    import sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe as fused_moe

    fused_moe.get_tp_group = lambda: None
    fused_moe.is_allocation_symmetric = lambda: False
    fused_moe.use_symmetric_memory = lambda *args, **kwargs: contextlib.nullcontext()


def sglang_triton(layer: Layer):
    _prepare_sglang()
    from sglang.srt.layers.moe.moe_runner.triton_utils import override_config
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl

    first, second = layer.projections()
    options = {"filter_expert": False}
    if first.format == "fp8":
        scales = {"w1_scale": first.scales, "w2_scale": second.scales}
        options |= {"use_fp8_w8a8": True, "block_shape": [128, 128], **scales}

    def run(tile, x, weights, ids, count):
        with override_config(tile and dict(zip(_TILE_KEYS, tile, strict=True))):
            return fused_experts_impl(x, first.values, second.values, weights, ids, **options)

    def variants(tokens):
        tiles = [None, *_TRITON_TILES[first.format, tokens > 256]]
        return {str(tile or "default"): functools.partial(run, tile) for tile in tiles}

    return variants


def marlin(layer: Layer):
    _prepare_sglang()
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe
    from sglang.srt.layers.quantization.marlin_utils_fp4 import prepare_moe_nvfp4_layer_for_marlin

    module = SimpleNamespace(
        quant_config=SimpleNamespace(group_size=16),
        moe_runner_config=SimpleNamespace(is_gated=True),
        intermediate_size_per_partition=layer.gate.shape[1],
        params_dtype=torch.bfloat16,
    )
    for name, matrix in zip(("w13_weight", "w2_weight"), layer.projections(), strict=True):
        setattr(module, name, matrix.values)
        setattr(module, f"{name}_scale", matrix.scales)
        setattr(module, f"{name}_scale_2", matrix.global_scales)
    prepare_moe_nvfp4_layer_for_marlin(module)
    tensors = module.w13_weight, module.w2_weight, module.w13_weight_scale, module.w2_weight_scale
    options = {
        "w1_global_scale": module.w13_weight_scale_2,
        "w2_global_scale": module.w2_weight_scale_2,
        "workspace": module.workspace,
        "num_bits": 4,
    }

    def run(x, weights, ids, count):
        return fused_marlin_moe(x, *tensors, weights, weights, ids, **options)

    return lambda tokens: {"default": run}


def marlin_int4(layer: Layer):
    _prepare_sglang()
    from sglang.kernels.ops.quantization.gptq_marlin_repack import gptq_marlin_repack
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe
    from sglang.srt.layers.quantization import marlin_utils

    device, values, scales = layer.gate.values.device, [], []
    in_order = torch.empty(0, dtype=torch.int32, device=device)
    for matrix in layer.projections():
        _, rows, k = matrix.shape
        words = matrix.values.view(torch.int32).mT.contiguous()
        values.append(torch.stack([gptq_marlin_repack(w, in_order, k, rows, 4) for w in words]))
        by_group, group = matrix.scales.bfloat16().mT.contiguous(), k // matrix.scales.shape[2]
        scales.append(marlin_utils.marlin_moe_permute_scales(by_group, k, rows, group))
    options = {"workspace": marlin_utils.marlin_make_workspace(device, 4), "num_bits": 4}

    def run(x, weights, ids, count):
        return fused_marlin_moe(x, *values, *scales, weights, weights, ids, **options)

    return lambda tokens: {"default": run}


def _humming_projection(matrix: Matrix):
    from humming.layer import HummingLayer

    experts, rows, k = matrix.shape
    tensors = {"weight": matrix.values.view(torch.int32), "weight_scale": matrix.scales}
    if matrix.format == "fp8":
        activation = {"dtype": "float8e4m3", "group_size": 128}
        weight = activation | {"group_size_n": 128}
    else:
        tensors["weight_scale_2"], activation = matrix.global_scales, None
        weight = {"dtype": "float4e2m1", "group_size": 16}
        weight |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    with torch.device("cuda"):
        projection = HummingLayer(
            shape_n=rows,
            shape_k=k,
            num_experts=experts,
            weight_config=weight,
            input_config=activation,
            torch_dtype=torch.bfloat16,
        )
    projection.load_from_tensors(
        {name: tensor.view(getattr(projection, name).shape) for name, tensor in tensors.items()}
    )
    projection.transform()
    return projection


def humming(layer: Layer):
    """Runs Humming's two GEMMs, with SGLang's kernels around them."""
    _prepare_sglang()
    from humming.forward import may_process_input
    from humming.tune import get_heuristics_config
    from sglang.kernels.ops.activation.activation import silu_and_mul
    from sglang.kernels.ops.moe.moe_align_single_token import moe_align_single_token
    from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum
    from sglang.srt.layers.moe.moe_runner.triton_utils import moe_align_block_size

    first, second = map(_humming_projection, layer.projections())
    experts, width, _ = layer.gate.shape

    def align(ids, size):
        one = len(ids) == 1
        lists = (
            moe_align_single_token(ids, size) if one else moe_align_block_size(ids, size, experts)
        )
        routing = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), lists, strict=True))
        return dict(routing, valid_shape_m=ids.numel(), compute_config='{"gemm_type": "indexed"}')

    def run(configs, fuse_activation, x, weights, ids, count):
        sizes = [config["block_shape"][0] for config in configs]
        routing = {size: align(ids, size) for size in set(sizes)}
        y = first(x, top_k=ids.shape[1], tuning_config=json.dumps(configs[0]), **routing[sizes[0]])
        y = y.view(-1, 2 * width)
        if fuse_activation:
            formula = "__fdividef(a, 1.0f + __expf(-a)) * b"
            h, scale, _ = may_process_input(
                second.humming_config, y, activation_type="binary_split", activation_impl=formula
            )
        else:
            h, scale = silu_and_mul(y), None
        z = second(
            h, input_scale=scale, top_k=1, tuning_config=json.dumps(configs[1]), **routing[sizes[1]]
        )
        return moe_fused_mul_sum(
            inputs=z.view(*ids.shape, -1),
            topk_weights=weights,
            topk_ids=ids,
            outputs=torch.empty_like(x),
        )

    def variants(tokens):
        configs = [
            get_heuristics_config(each.humming_config, shape_m=tokens * 8, gemm_type="indexed")
            for each in (first, second)
        ]
        return {
            "default": functools.partial(run, configs, False),
            "fused activation": functools.partial(run, configs, True),
        }

    return variants


PEERS = {
    "SGLang Triton": (("bf16", "fp8"), sglang_triton),
    "Marlin": (("nvfp4",), marlin),
    "Marlin INT4": (tuple(INT4_FORMATS.values()), marlin_int4),
    "Humming": (("fp8", "nvfp4"), humming),
}
