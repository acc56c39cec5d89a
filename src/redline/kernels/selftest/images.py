"""Checks of the kernel variants that a model with a vision tower uses."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from redline.kernels.batch import Features, ImageTables
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.attention import reference as attention
from redline.kernels.ops.embedding import reference as embedding
from redline.kernels.ops.rope import reference as rope
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, Result, Sizes, same_bits, worst_error
from redline.spec.images import ImageSpan, rope_entries

_HEADS, _KV_HEADS, _HEAD_DIM = 4, 2, 64
# By row: two images that touch, no image, and one that the prompt ends with.
_IMAGES = (ImageSpan(3, 5, 7, b""), ImageSpan(38, 9, 4, b"")), (), (ImageSpan(60, 2, 5, b""),)


def check_images(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    entries = inputs.ints(np.stack([rope_entries(images, 3) for images in _IMAGES]))
    features = Features(inputs.normal(20, sizes.hidden), inputs.below(40, 128).sub(20).clamp(-1))
    text_tables = inputs.tables(3, 128)
    tables = dataclasses.replace(text_tables, images=ImageTables(entries, (11, 10), features))
    batch = inputs.batch(tables, [(2, 70, 1), (1, 99, 1)], [(0, 0, 80)], _HEADS // _KV_HEADS)

    table = inputs.normal(100, sizes.hidden)
    batch.token_ids.copy_(inputs.below(100, len(batch.rows)))
    error = worst_error(kernels.embed(table, 3.0, batch), embedding.embed(table, 3.0, batch))
    yield Result("embedding with images", error, 0.0, True)

    cache = inputs.cache(tables, _KV_HEADS, _HEAD_DIM, torch.bfloat16)
    theirs = cache._replace(keys=cache.keys.clone(), values=cache.values.clone())
    rotary, scale = inputs.rope(128, _HEAD_DIM, normed=True), _HEAD_DIM**-0.5
    qkv = inputs.normal(len(batch.rows), (_HEADS + 2 * _KV_HEADS) * _HEAD_DIM)
    whole = kernels.gqa_attend(qkv, rotary, cache, scale, batch)
    queries = rope.rope_and_store(qkv, rotary.norms, rotary.eps, rotary.rotations, theirs, batch)
    error = max(
        worst_error(cache.keys.flatten(0, 2), theirs.keys.flatten(0, 2)),
        worst_error(whole, attention.attend(queries, cache, scale, batch)),
    )
    # Alone, a token gets its rope from the decode kernel. Text must not notice the image tables.
    alone = inputs.batch(tables, [(2, 70, 1)], []), inputs.batch(text_tables, [(1, 99, 1)], [])
    same = all(
        same_bits(kernels.gqa_attend(qkv[at : at + 1], rotary, cache, scale, each)[0], whole[at])
        for at, each in enumerate(alone)
    )
    yield Result("attention with three rope axes", error, BF16_ERROR, same)
