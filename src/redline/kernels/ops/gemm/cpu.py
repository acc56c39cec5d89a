"""Dense and MoE GEMMs on the CPU.

Tokens are cut into blocks that share an expert. A task copies one block into its own scratch, as
tiles of a few tokens. It then multiplies all those tiles by each panel pair in its range (see
cpu_pack.py).
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.jit.compiler import (
    Bytes,
    Floats,
    Ints,
    Kernel,
    at,
    cast,
    given,
    kernel,
    subroutine,
)
from redline.kernels.jit.simd import copy
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.ops.gemm.cpu_pack import GROUP, PANEL, WEIGHT_BITS, Panels
from redline.kernels.ops.gemm.cpu_tile import (
    TILE_TOKENS,
    apply_gate,
    expand_pair,
    multiply_tile,
)
from redline.kernels.ops.gemm.reference import in_fp8

_BLOCK_TOKENS = 96  # a block's tiles should stay in the L2 cache
_TASKS_PER_THREAD = 6  # evens out threads that run at different speeds
_PREFETCH_BYTES = 1024  # the prefetch distance when only one tile reads a panel
_FP32_TILE_TOKENS = TILE_TOKENS["fp32"]


class _Gemm(NamedTuple):
    out: Floats
    x: Floats
    values: Bytes
    scales: Bytes
    global_scales: Bytes
    # Each block's expert, start in `order` and tokens, as [blocks, 3]. Without it, a dense GEMM is
    # cut evenly.
    blocks: Ints
    order: Ints  # rows of `out`, sorted by expert
    fanout: int  # row r of `out` comes from row r // fanout of `x`
    rows: int
    block_count: int
    stride: int  # floats in a row of `x`
    inputs: int
    outputs: int
    gated: int
    limit: float
    pairs: int
    task_pairs: int
    scale_bytes: int  # bytes of scales per panel pair


@subroutine
def _out_row(order: Any, index: int) -> int:
    return np.int64(order[index]) if given(order) else index  # type: ignore[return-value]


@subroutine
def _fill_tile(tile: Any, job: Any, first: int, tokens: int) -> None:
    whole, rest = job.inputs // GROUP, job.inputs % GROUP
    for token in range(tokens):
        row = at(job.x, _out_row(job.order, first + token) // job.fanout * job.stride)
        for group in range(whole):
            copy(at(tile, (group * tokens + token) * GROUP), at(row, group * GROUP), GROUP)
        if rest:
            last = at(tile, (whole * tokens + token) * GROUP)
            for k in range(GROUP):
                last[k] = row[whole * GROUP + k] if k < rest else np.float32(0)


@subroutine
def _write_sums(sums: Any, job: Any, first: int, tokens: int, pair: int) -> None:
    width = PANEL if job.gated else 2 * PANEL
    for token in range(tokens):
        source = at(sums, token * 2 * PANEL)
        if job.gated:
            apply_gate(source, job.limit)
        target = at(job.out, _out_row(job.order, first + token) * job.outputs + pair * width)
        copy(target, source, min(width, job.outputs - pair * width))


@functools.cache
def gemm_kernel(form: str) -> Kernel:
    group_bytes = GROUP * PANEL * WEIGHT_BITS[form] // 8
    quantized = WEIGHT_BITS[form] < 16
    tile_tokens = TILE_TOKENS[form]

    def gemm_task(jobs: Any, task: int, scratch: Any) -> None:
        job = jobs[0]
        runs = (job.pairs + job.task_pairs - 1) // job.task_pairs
        block, first_pair = task // runs, task % runs * job.task_pairs
        if given(job.blocks):
            entry = at(job.blocks, 3 * block)
            expert, first, tokens = entry[0], entry[1], entry[2]
        else:
            expert, first = 0, block * job.rows // job.block_count
            tokens = (block + 1) * job.rows // job.block_count - first
        groups = (job.inputs + GROUP - 1) // GROUP
        depth = groups * GROUP
        side_bytes = groups * group_bytes
        sums, expanded = scratch, at(scratch, _FP32_TILE_TOKENS * 2 * PANEL)
        x = at(expanded, 2 * PANEL * depth)

        expands = quantized and tokens > tile_tokens  # decode each pair once, not once per tile
        tiles = (tokens - 1) // (_FP32_TILE_TOKENS if expands else tile_tokens) + 1
        for tile in range(tiles):
            start, end = tile * tokens // tiles, (tile + 1) * tokens // tiles
            _fill_tile(at(x, start * depth), job, first + start, end - start)

        pace = (group_bytes + tiles - 1) // tiles
        for pair in range(first_pair, min(first_pair + job.task_pairs, job.pairs)):
            index = expert * job.pairs + pair
            values = at(job.values, index * 2 * side_bytes)
            scales = at(job.scales, index * job.scale_bytes)
            factors = at(job.global_scales, index * 2 * PANEL * 4)
            if quantized and expands:
                expand_pair(form, expanded, values, scales, factors, groups)
            for tile in range(tiles):
                start, end = tile * tokens // tiles, (tile + 1) * tokens // tiles
                inputs, height = at(x, start * depth), end - start
                # With several tiles, each prefetches a share of the next pair, so memory is never
                # idle.
                lead = _PREFETCH_BYTES if tiles == 1 else (2 * tiles + tile) * side_bytes // tiles
                prefetch_from = at(values, lead)
                if quantized and expands:
                    multiply_tile(
                        "fp32",
                        sums,
                        inputs,
                        height,
                        cast(expanded, np.uint8),
                        scales,
                        factors,
                        groups,
                        prefetch_from,
                        side_bytes,
                        pace,
                    )
                else:
                    multiply_tile(
                        form,
                        sums,
                        inputs,
                        height,
                        values,
                        scales,
                        factors,
                        groups,
                        prefetch_from,
                        side_bytes,
                        pace,
                    )
                _write_sums(sums, job, first + start, height, pair)

    return Kernel(_Gemm, gemm_task, form)


class _Grouping(NamedTuple):
    blocks: Ints  # [capacity + 1, 3]; the last row's first word gets the number of blocks
    order: Ints
    ids: Ints
    rows: int
    experts: int
    capacity: int


@kernel(_Grouping)
def group_kernel(jobs: Any, task: int, scratch: Any) -> None:
    """Sorts rows by expert and drops id -1. Any other invalid id sets the block count to -1."""
    job = jobs[0]
    cursors = cast(scratch, np.int32)
    for expert in range(job.experts):
        cursors[expert] = 0
    for row in range(job.rows):
        if not -1 <= job.ids[row] < job.experts:
            job.blocks[3 * job.capacity] = -1
            return
        if job.ids[row] >= 0:
            cursors[job.ids[row]] += 1
    count = first = 0
    for expert in range(job.experts):
        tokens, cursors[expert] = cursors[expert], first
        pieces = (tokens + _BLOCK_TOKENS - 1) // _BLOCK_TOKENS
        for piece in range(pieces):
            start, end = piece * tokens // pieces, (piece + 1) * tokens // pieces
            entry = at(job.blocks, 3 * count)
            entry[0], entry[1], entry[2] = expert, first + start, end - start
            count += 1
        first += tokens
    job.blocks[3 * job.capacity] = count
    for row in range(job.rows):
        if job.ids[row] >= 0:
            job.order[cursors[job.ids[row]]] = row
            cursors[job.ids[row]] += 1


def gemm(team: ThreadTeam, x: Tensor, weights: Panels) -> Tensor:
    return _multiply(team, x, weights, None, None, -(-x.shape[0] // _BLOCK_TOKENS), 1)


def experts(
    team: ThreadTeam, x: Tensor, up: Panels, down: Panels, ids: Tensor, prompts: slice | None
) -> Tensor:
    """The tokens `prompts` are rounded to FP8 before each GEMM."""
    (tokens, k), expert_count = ids.shape, up.values.shape[0]
    if tokens != x.shape[0] or down.values.shape[0] != expert_count:
        raise ValueError("the routing, the tokens and the two expert matrices must match")
    capacity = expert_count + tokens * k // _BLOCK_TOKENS
    blocks = torch.empty(capacity + 1, 3, dtype=torch.int32)
    order = torch.empty(tokens * k, dtype=torch.int32)
    job = _Grouping(blocks, order, ids, tokens * k, expert_count, capacity)
    team.run(group_kernel, job, 1, expert_count)
    block_count = int(blocks.numpy()[capacity, 0])
    if block_count < 0:
        raise ValueError(f"expert ids must be from 0 to {expert_count - 1}, or -1 for none")
    hidden = _multiply(
        team, in_fp8(x, prompts) if prompts else x, up, blocks, order, block_count, k
    )
    if prompts:
        hidden = in_fp8(hidden, slice(prompts.start * k, prompts.stop * k))
    return _multiply(team, hidden, down, blocks, order, block_count, 1)


def batched(team: ThreadTeam, x: Tensor, weights: Panels) -> Tensor:
    """Runs a batched GEMM as an MoE in which part r of the input goes to expert r % groups."""
    (tokens, width), groups = x.shape, weights.values.shape[0]
    if width % groups or width // groups < weights.inputs:
        raise ValueError(
            f"the weights take {groups} groups of {weights.inputs}, not {width} inputs"
        )
    starts = np.arange(0, tokens, _BLOCK_TOKENS, dtype=np.int32)
    numbers = np.arange(groups, dtype=np.int32)[:, None]
    columns = numbers, numbers * tokens + starts, np.minimum(tokens - starts, _BLOCK_TOKENS)
    blocks = torch.from_numpy(np.stack(np.broadcast_arrays(*columns), axis=2))
    order = torch.from_numpy(numbers + np.arange(tokens, dtype=np.int32) * groups)
    parts = x.view(tokens * groups, width // groups)
    out = _multiply(team, parts, weights, blocks, order, groups * len(starts), 1, wider=True)
    return out.view(tokens, groups * weights.outputs)


def _multiply(
    team: ThreadTeam,
    x: Tensor,
    weights: Panels,
    blocks: Tensor | None,
    order: Tensor | None,
    block_count: int,
    fanout: int,
    *,
    wider: bool = False,
) -> Tensor:
    (tokens, stride), inputs = x.shape, weights.inputs
    if stride != inputs and not wider:
        raise ValueError(f"the weights take {inputs} inputs, not {stride}")
    rows, pairs = tokens * fanout, weights.values.shape[1]
    out = torch.empty(rows, weights.outputs, dtype=torch.float32)
    runs = -(-team.size * _TASKS_PER_THREAD // max(block_count, 1))
    task_pairs = -(-pairs // runs)
    scales = weights.scales
    job = _Gemm(
        out,
        x,
        weights.values,
        scales,
        weights.global_scales,
        blocks,
        order,
        fanout,
        rows,
        block_count,
        stride,
        inputs,
        weights.outputs,
        weights.gated,
        weights.limit,
        pairs,
        task_pairs,
        0 if scales is None else scales.stride(1) * scales.itemsize,
    )
    scratch = (_BLOCK_TOKENS + 2 * PANEL) * (inputs + GROUP) + _FP32_TILE_TOKENS * 2 * PANEL
    team.run(gemm_kernel(weights.format), job, block_count * -(-pairs // task_pairs), scratch)
    return out
