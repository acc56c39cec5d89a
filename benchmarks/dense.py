"""Times dense bf16 GEMMs, beside cuBLAS and the floor.

python -m benchmarks.dense
"""

from pathlib import Path

from benchmarks.harness.kernel_timing import OURS, KernelBenchmark, parser
from redline.kernels.ops.gemm import reference
from redline.kernels.selftest.inputs import Inputs
from redline.spec.cost.floor import gemm_cost

# These are the rows and columns of Qwen3.5-122B-A10B's dense weights.
SHAPES = (20480, 3072), (3072, 8192), (2048, 3072), (3072, 1024), (256, 3072)
_TOKENS = 1, 8, 64, 200, 512, 2048, 3000, 8192
# Calls rotate through so many bytes of weights, so that none finds its own still in L2.
_PAST_L2_BYTES = 200e6


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tokens", nargs="+", type=int, default=_TOKENS)
    arguments.add_argument("--tune", type=Path, metavar="TABLE", help="first tune, into this file")
    options = arguments.parse_args()
    bench = KernelBenchmark(options)
    kernels, inputs = bench.kernels, Inputs(bench.kernels.device)
    candidates = {OURS: lambda x, count, _, packed: kernels.gemm(x, packed, count)}
    if not options.no_peers:
        candidates["cuBLAS"] = lambda x, count, matrix, _: x @ matrix.values[0].T

    for rows, k in SHAPES:
        copies = max(2, int(_PAST_L2_BYTES / (2 * rows * k)))
        matrices = [inputs.matrix("bf16", rows, k) for _ in range(copies)]
        weights = [(matrix, kernels.pack([matrix])) for matrix in matrices]

        def make_calls(tokens: int, weights=weights, k=k) -> list[tuple]:
            used = weights if tokens <= 512 else weights[:3]  # large inputs fill L2 themselves
            return [(inputs.normal(tokens, k), inputs.ints([tokens]), *each) for each in used]

        if options.tune:
            bench.tune(options.tune, candidates[OURS], [make_calls(n) for n in options.tokens])
        for tokens in options.tokens:
            calls = make_calls(tokens)
            expected = reference.gemm(calls[0][0][-64:], matrices[:1])
            cost = gemm_cost("bf16", rows, k, tokens)
            cost = cost._replace(bytes=cost.bytes + 2 * tokens * (rows + k))
            case = {"rows": rows, "k": k, "tokens": tokens}
            bench.compare(case, candidates, calls, expected, cost.seconds(bench.ceilings))
    bench.finish()


if __name__ == "__main__":
    main()
