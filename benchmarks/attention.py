"""Times paged attention with Qwen3-30B-A3B's heads, beside FlashInfer and the floor.

python -m benchmarks.attention
"""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness.kernel_timing import OURS, Candidates, KernelBenchmark, parser
from redline.kernels.batch import Batch, KvPages
from redline.kernels.gpu import GpuKernels
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.attention import reference
from redline.kernels.ops.attention.work import decode_width
from redline.kernels.ops.rope.reference import rope_and_store
from redline.kernels.selftest.inputs import Inputs
from redline.spec.cost.floor import Cost
from redline.spec.step import PAGE_TOKENS

HEADS, KV_HEADS, HEAD_DIM = 32, 4, 128
SCALE = HEAD_DIM**-0.5
# Each case is the number of requests, the new tokens of each, and the context length.
CASES = [
    *((requests, 1, 1152) for requests in (1, 8, 64, 256)),
    *((requests, 1, 32768) for requests in (1, 8)),
    (8, 1024, 1024),
    (1, 8192, 8192),
    (1, 2048, 32768),
]
# Calls rotate through so many bytes of inputs, so that none finds its own still in L2.
_PAST_L2_BYTES = 200e6


def flashinfer_variant(backend: str, batch: Batch, requests: int, tokens: int, context: int):
    """Runs FlashInfer on our pages. Its `plan`, which a server calls once a step, is not timed."""
    import flashinfer

    workspace = torch.zeros(2**29, dtype=torch.uint8, device="cuda")
    steps, pages = torch.arange(requests + 1, dtype=torch.int32, device="cuda"), batch.tables.pages
    paging = steps * pages.shape[1], pages.flatten(), steps[1:] * 0 + PAGE_TOKENS
    sizes = HEADS, KV_HEADS, HEAD_DIM, PAGE_TOKENS
    types = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16, "sm_scale": SCALE}
    if tokens == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend=backend
        )
        wrapper.plan(*paging, *sizes, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
        wrapper.plan(steps * tokens, *paging, *sizes, causal=True, **types)
    return lambda queries, cache, _: wrapper.run(queries.unflatten(1, (HEADS, -1)), cache[:2])


def ours(
    kernels: GpuKernels, rope: Rope, batch: Batch, queries: Tensor, cache: KvPages, qkv: Tensor
):
    """Our decode kernel also applies norms and rope, and writes the cache. The peer's does not."""
    if batch.decoding:
        return kernels.gqa_attend(qkv, rope, cache, SCALE, batch)
    out = torch.empty_like(queries)
    kernels.gqa_attend.prefill(out, queries, cache, SCALE, batch)
    return out


def main() -> None:
    options = parser(__doc__).parse_args()
    bench = KernelBenchmark(options)
    kernels, inputs = bench.kernels, Inputs(bench.kernels.device)
    for requests, tokens, context in CASES:
        width = decode_width(kernels.runtime.card.sm_count, requests, HEADS, KV_HEADS, HEAD_DIM)
        tables = inputs.tables(requests, context)
        spans = [(row, context - tokens, tokens) for row in range(requests)]
        kinds = (spans, []) if tokens == 1 else ([], spans)
        batch = inputs.batch(tables, *kinds, HEADS // KV_HEADS, width)
        pairs = requests * tokens * (context - (tokens - 1) / 2)
        cost = Cost(4 * requests * context * KV_HEADS * HEAD_DIM, 4 * pairs * HEADS * HEAD_DIM)
        rope, calls = inputs.rope(context, HEAD_DIM, normed=True), []
        for _ in range(max(2, int(_PAST_L2_BYTES / cost.bytes)) if tokens == 1 else 2):
            qkv = inputs.normal(requests * tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
            cache = inputs.cache(tables, KV_HEADS, HEAD_DIM, torch.bfloat16)
            queries = rope_and_store(qkv, rope.norms, rope.eps, rope.rotations, cache, batch)
            calls.append((queries.bfloat16(), cache, qkv))
        candidates: Candidates = {OURS: partial(ours, kernels, rope, batch)}
        for backend in () if options.no_peers else ("fa2", "fa3"):
            with bench.peer(name := f"FlashInfer: {backend}"):
                candidates[name] = flashinfer_variant(backend, batch, requests, tokens, context)

        last = {name: getattr(batch, name)[-4:] for name in ("rows", "positions")}
        checked = dataclasses.replace(batch, count=inputs.ints([len(last["rows"])]), **last)
        expected = reference.attend(calls[0][0][-4:], calls[0][1], SCALE, checked)
        case = {"requests": requests, "tokens": tokens, "context": context}
        bench.compare(case, candidates, calls, expected, cost.seconds(bench.ceilings))
    bench.finish()


if __name__ == "__main__":
    main()
