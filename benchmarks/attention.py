"""Times paged attention with two models' heads, beside FlashInfer and the floor.

    python -m benchmarks.attention [--model Qwen3.5-122B-A10B] [--fp8-cache]

The floor counts a page once, however many tokens and requests read it.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.kernel_timing import OURS, Candidates, KernelBenchmark, parser
from redline.kernels.batch import Batch, KvPages
from redline.kernels.gpu import GpuKernels
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.attention import reference
from redline.kernels.ops.attention.work import decode_width, group_tokens
from redline.kernels.ops.rope.reference import rope_and_store
from redline.kernels.selftest.inputs import Inputs
from redline.spec.cost.floor import Cost
from redline.spec.step import MAX_DRAFTS, PAGE_TOKENS


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int


class Case(NamedTuple):
    requests: int
    tokens: int  # new ones, for each request
    context: int
    shared: int = 0  # the tokens of a prefix whose pages all requests share

    @property
    def generates(self) -> bool:
        """Whether the new tokens are a generated one and its drafts, and not a prompt's."""
        return self.tokens <= 1 + MAX_DRAFTS


MODELS = {"Qwen3-30B-A3B": Heads(32, 4, 128), "Qwen3.5-122B-A10B": Heads(32, 2, 256)}
CASES = [
    *(Case(requests, 1, 1152) for requests in (1, 8, 64, 256)),
    *(Case(requests, 1, context) for context in (32768, 100_032) for requests in (1, 8)),
    *(Case(1, tokens, 100_032) for tokens in (4, 9)),
    Case(32, 1, 33_024, shared=32768),
    Case(8, 4, 80_000, shared=14_976),
    Case(8, 1024, 1024),
    Case(1, 8192, 8192),
    Case(1, 2048, 32768),
    *(Case(1, tokens, 99_968 + tokens) for tokens in (200, 1000, 4000, 8192)),
]
# Calls rotate through so many bytes of inputs, so that none finds its own still in L2.
_PAST_L2_BYTES = 200e6


def flashinfer_variant(backend: str, batch: Batch, heads: Heads, case: Case, cache: KvPages):
    """Runs FlashInfer on our pages. Its `plan`, which a server calls once a step, is not timed."""
    import flashinfer

    workspace = torch.zeros(2**29, dtype=torch.uint8, device="cuda")
    steps = torch.arange(case.requests + 1, dtype=torch.int32, device="cuda")
    pages = batch.tables.pages
    in_last_page = (case.context - 1) % PAGE_TOKENS + 1
    paging = steps * pages.shape[1], pages.flatten(), steps[1:] * 0 + in_last_page
    sizes = *heads, PAGE_TOKENS
    types = {"q_data_type": torch.bfloat16, "kv_data_type": cache.keys.dtype}
    types["sm_scale"] = heads.dim**-0.5
    if case.tokens == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend=backend
        )
        wrapper.plan(*paging, *sizes, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
        wrapper.plan(steps * case.tokens, *paging, *sizes, causal=True, **types)
    return lambda queries, cache, _: wrapper.run(queries.unflatten(1, (heads.query, -1)), cache[:2])


def ours(
    kernels: GpuKernels, rope: Rope, batch: Batch, queries: Tensor, cache: KvPages, qkv: Tensor
):
    """For generated tokens we also apply norms and rope, and write the cache. The peer does not."""
    scale = cache.keys.shape[3] ** -0.5
    if batch.work.prefill is None:
        return kernels.gqa_attend(qkv, rope, cache, scale, batch)
    out = torch.empty_like(queries)
    kernels.gqa_attend.prefill(out, queries, cache, scale, batch)
    return out


def time_case(bench: KernelBenchmark, heads: Heads, case: Case, dtype: torch.dtype, peers: bool):
    kernels, inputs = bench.kernels, Inputs(bench.kernels.device)
    requests, tokens, context, shared = case
    tables = inputs.tables(requests, context)
    tables.pages[1:, : shared // PAGE_TOKENS] = tables.pages[0, : shared // PAGE_TOKENS]
    spans = [(row, context - tokens, tokens) for row in range(requests)]
    kinds = (spans, []) if case.generates else ([], spans)
    card = kernels.runtime.card
    width = decode_width(card.sm_count, heads.kv)
    most = group_tokens(heads.dim, dtype.itemsize, card.has_wgmma)
    together = most if tokens > 1 or shared else 1
    batch = inputs.batch(tables, *kinds, heads.query // heads.kv, width, heads.kv, together)
    keys = shared + requests * (context - shared)
    pairs = requests * tokens * (context - (tokens - 1) / 2)
    cost = Cost(
        2 * keys * heads.kv * heads.dim * dtype.itemsize, 4 * pairs * heads.query * heads.dim
    )
    rope, calls = inputs.rope(context, heads.dim, normed=True), []
    for _ in range(max(2, int(_PAST_L2_BYTES / cost.bytes)) if case.generates else 2):
        qkv = inputs.normal(requests * tokens, (heads.query + 2 * heads.kv) * heads.dim)
        cache = KvPages(*inputs.cache(tables, heads.kv, heads.dim, dtype)[:2])
        queries = rope_and_store(qkv, rope.norms, rope.eps, rope.rotations, cache, batch)
        calls.append((queries.bfloat16(), cache, qkv))
    candidates: Candidates = {OURS: partial(ours, kernels, rope, batch)}
    for backend in ("fa2", "fa3") if peers else ():
        with bench.peer(name := f"FlashInfer: {backend}"):
            candidates[name] = flashinfer_variant(backend, batch, heads, case, cache)

    last = {name: getattr(batch, name)[-4:] for name in ("rows", "positions")}
    checked = dataclasses.replace(batch, count=inputs.ints([len(last["rows"])]), **last)
    expected = reference.attend(calls[0][0][-4:], calls[0][1], heads.dim**-0.5, checked)
    bench.compare(case._asdict(), candidates, calls, expected, cost.seconds(bench.ceilings))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=MODELS, default="Qwen3-30B-A3B")
    arguments.add_argument("--fp8-cache", action="store_true")
    options = arguments.parse_args()
    bench = KernelBenchmark(options)
    dtype = torch.float8_e4m3fn if options.fp8_cache else torch.bfloat16
    for case in CASES:
        time_case(bench, MODELS[options.model], case, dtype, not options.no_peers)
    bench.finish()


if __name__ == "__main__":
    main()
