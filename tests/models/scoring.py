"""Logprobs of every next token, from our model on the CPU and from transformers."""

from functools import cache

import torch

from redline.kernels.batch import Batch, KvPages, Tables
from redline.kernels.cpu import CpuKernels
from redline.models.load import load_model
from redline.spec.model_config import read_shape
from redline.spec.step import PAGE_TOKENS
from tests.checkpoint.folders import read_config

PROMPT = torch.randint(256, (70,), generator=torch.Generator().manual_seed(0)).tolist()


@cache
def cpu_kernels():
    return CpuKernels(threads=1)


def load(folder, context=512, **options):
    return load_model(folder, read_shape(folder), cpu_kernels(), context=context, **options)


def score(model, shape, prompts):
    """[prompts, length, vocab], for prompts of one length."""
    ids = torch.tensor(prompts, dtype=torch.int32)
    count, length = ids.shape
    per_row = -(-length // PAGE_TOKENS)
    pages = torch.arange(count * per_row, dtype=torch.int32).view(count, per_row)
    history = torch.zeros(pages.numel(), PAGE_TOKENS, dtype=torch.int32)
    rows = torch.arange(count, dtype=torch.int32).repeat_interleave(length)
    positions = torch.arange(length, dtype=torch.int32).repeat(count)
    batch = Batch(
        count=torch.tensor([ids.numel()], dtype=torch.int32),
        token_ids=ids.flatten(),
        rows=rows,
        positions=positions,
        slots=rows * per_row * PAGE_TOKENS + positions,
        tables=Tables(pages, history, torch.zeros(count, dtype=torch.int32)),
    )
    gqa = shape.layers[0].attention
    size = (pages.numel(), gqa.kv_heads, PAGE_TOKENS, gqa.head_dim)
    caches = [KvPages(torch.zeros(size), torch.zeros(size)) for _ in shape.layers]
    logits = model.logits(model.forward(batch, caches), batch.count) / shape.logits_divisor
    return logits.log_softmax(-1).view(count, length, -1)


def logprobs(folder, prompt=PROMPT):
    return score(load(folder, len(prompt)), read_shape(folder), [prompt])[0]


def reference_logprobs(folder, prompt=PROMPT):
    from tests.make_tiny import load_reference

    model = load_reference(read_config(folder)["model_type"], folder)
    with torch.no_grad():
        return model(torch.tensor([prompt])).logits[0].log_softmax(-1)


def assert_close(ours, reference):
    torch.testing.assert_close(ours, reference, atol=1e-3, rtol=0)
