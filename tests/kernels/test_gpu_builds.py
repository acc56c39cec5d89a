"""Compiles, without a GPU, the kernels that serving the published models launches on each card.

Each card has about 200 variants. The quick test compiles a sample, and the slow one them all.
"""

import dataclasses
import functools
import itertools
import math
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch
import triton

from benchmarks.harness.shapes import DEEPSEEK, GLM, QWEN_FLASH, random_shape
from redline.checkpoint.host_tables import random_table
from redline.kernels.cuda.compiler import SOURCES, compile_kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.formats import Matrix
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm.packing import PIECE_BYTES, Tiled
from redline.kernels.ops.gemm.tiles import GemmShape, Output, Tile
from redline.layers.loader import Loader
from redline.models.load import decoder_for
from redline.parallel.ranks import first_alone
from redline.spec.layers.dspark import DSparkSpec
from redline.spec.layers.weights import MatrixSpec
from redline.spec.model_config import shape_of
from redline.spec.parallel import ParallelConfig, RankInfo
from redline.spec.phases import Phases
from redline.spec.settings.capacity import state_pages
from redline.spec.sharding import check_layout, share_of
from redline.worker.config import WorkerConfig
from redline.worker.gpu.worker import GpuWorker
from redline.worker.trial import some_layers
from tests.kernels.cards import ARCHITECTURES, H100

META, ONE = torch.device("meta"), ParallelConfig()
FORMATS, OTHER_FORMATS = [*PIECE_BYTES][:4], [*PIECE_BYTES][4:]  # the others take slow tests
REGISTERS = 65536  # per SM, on every card here
CONFIG = {
    "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 1,
    "max_position_embeddings": 40960, "num_attention_heads": 32, "num_key_value_heads": 4,
    "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}  # fmt: skip
HYBRID_CONFIG = CONFIG | {
    "model_type": "qwen3_5_moe", "num_hidden_layers": 2, "full_attention_interval": 2,
    "num_key_value_heads": 2, "head_dim": 256, "shared_expert_intermediate_size": 768,
    "linear_num_key_heads": 16, "linear_num_value_heads": 64, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "mtp_num_hidden_layers": 1,
}  # fmt: skip
QWEN_27B_CONFIG = HYBRID_CONFIG | {
    "model_type": "qwen3_5", "vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408,
    "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
}  # fmt: skip
SHAPE, HYBRID = shape_of(CONFIG), msgspec.structs.replace(shape_of(HYBRID_CONFIG), drafts=3)
each_card = pytest.mark.parametrize("card", ARCHITECTURES.values(), ids=ARCHITECTURES)


class Recorder(Runtime):
    def __init__(self, card):
        super().__init__(META, card, has_all_sms=True)
        self.shared = {}  # the most dynamic shared memory that each kernel is launched with

    def launch(self, kernel, blocks, *arguments, shared=0):
        self.shared[kernel] = max(shared, self.shared.get(kernel, 0))


def as_kept(spec):
    if not (cut := spec.shard):
        return spec
    return MatrixSpec(
        ("",) * len(cut.experts), sum(map(len, cut.rows)), len(cut.columns), spec.role
    )


class HollowLoader(Loader):
    """Weights that have sizes and no values."""

    def __init__(self, weight_format, shape, kernels):
        super().__init__(self, shape, kernels, shape.context, lambda size: None, self.table)
        self._format = weight_format
        self._rotations = lambda rope: torch.empty(shape.context, rope.dims, device=META)

    def _tensor(self, spec):
        dtype = torch.float32 if spec.role != "embedding" else torch.bfloat16
        shape = list(spec.shape)
        shape[spec.axis] = sum(map(len, spec.shard)) or shape[spec.axis]
        return torch.empty(shape, dtype=dtype, device=META)

    def _packs(self, spec):
        specs = list(map(as_kept, spec.matrices))
        first = specs[0]
        form = "bf16" if first.role in ("router", "head") else self._format

        def tiled(count, rows, columns):
            size = count, -(-rows // 32) * 2, columns // 32, PIECE_BYTES[form]
            pieces = torch.empty(size, dtype=torch.uint8, device=META)
            limit = spec.limit if spec.limit < math.inf else None
            return Tiled(form, pieces, None, first.rows if spec.gated else rows, spec.gated, limit)

        if spec.groups:
            whole = Matrix("bf16", torch.empty(1, first.rows, first.columns, device=META))
            return [tiled(*whole.grouped(cut).shape) for cut in spec.groups]
        return [tiled(len(first.modules), sum(each.rows for each in specs), first.columns)]

    def table(self, spec):
        return random_table(0, dataclasses.replace(spec, rows=1))

    def cache_scales(self, attention):
        return 1.0, 1.0


def serve(kernels, shape, weight_format, cache_dtype, oea_baseline=0, layout=ONE):
    """Start-up makes a dry run of every step that can occur."""
    config = WorkerConfig(
        folder=Path(),
        shape=shape,
        device="meta",
        cache_dtype=cache_dtype,
        rows=256,
        pages=640,
        context=shape.context,
        step_tokens=8192 + 256,
        state_pages=state_pages(shape, layout, "bf16"),
        rank=RankInfo(layout),
    )
    share = share_of(msgspec.structs.replace(shape, oea_baseline=oea_baseline), config.rank)
    weights = HollowLoader(weight_format, share, kernels).load(share.weights())
    model = decoder_for(share)(share, weights, 0, kernels, first_alone(layout))
    GpuWorker(config, model, Phases())


@functools.cache
def launches(card):
    runtime = Recorder(card)
    kernels = GpuKernels(runtime)
    for weight_format in FORMATS:
        serve(kernels, SHAPE, weight_format, "bfloat16")
    for head_dim, cache_dtype in itertools.product((64, 128, 256), ("bfloat16", "fp8_e4m3")):
        heads = {"head_dim": head_dim, "num_key_value_heads": 2}  # the most queries for a key
        serve(kernels, shape_of(CONFIG | heads), "fp8", cache_dtype)
    serve(kernels, SHAPE, "fp8", "bfloat16", oea_baseline=3)
    serve(kernels, msgspec.structs.replace(HYBRID, fp8_prompts=True), "fp8", "bfloat16")
    for has_head in False, True:
        drafting = msgspec.structs.replace(HYBRID, uses_draft_head=has_head)
        serve(kernels, drafting.with_rounded_draft_cache(), "bf16", "bfloat16")
    for model, cache_dtype in itertools.product((GLM, DEEPSEEK), ("bfloat16", "fp8_e4m3")):
        serve(kernels, some_layers(random_shape("bf16", model), 4), "bf16", cache_dtype)
    serve(kernels, some_layers(random_shape("bf16", QWEN_FLASH), 4), "bf16", "bfloat16")
    return runtime.shared


def sample(kernels):
    """Few kernels that hold every pair of values that the defines of one source take together."""
    wanted = {
        kernel: {(kernel.source, *pair) for pair in itertools.combinations((0, *kernel.defines), 2)}
        | {kernel.source}
        for kernel in kernels
    }
    chosen = []
    while any(wanted.values()):
        chosen.append(max(wanted, key=lambda kernel: len(wanted[kernel])))
        covered = wanted[chosen[-1]]
        wanted = {kernel: pairs - covered for kernel, pairs in wanted.items()}
    return chosen


@functools.cache
def report(kernel, capability):
    return compile_kernel(kernel, capability)[1]


def faults(card, kernels, launched):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = list(pool.map(report, kernels, itertools.repeat(card.capability)))
    static = {}  # the most of any compiled variant, which then stands for the others too
    for kernel, text in zip(kernels, reports, strict=True):
        size = max(map(int, re.findall(r"(\d+) bytes smem", text)), default=0)
        static[kernel.source] = max(size, static.get(kernel.source, 0))
        registers = int(re.search(r"Used (\d+) registers", text)[1])
        # A thread's registers come in eights, and a warp's from one quarter of the SM.
        if -(-registers // 8) * 8 * -(-kernel.threads // 128) * 128 > REGISTERS:
            yield kernel, f"{registers} registers a thread"
        serialized = re.search("Potential Performance Loss.*", text)
        if serialized and dict(kernel.defines).get("HEAD_DIM", 0) <= 128:
            yield kernel, serialized[0]
    for kernel, dynamic in launched.items():
        if dynamic + static[kernel.source] > card.shared_bytes:
            yield kernel, f"{dynamic} + {static[kernel.source]} bytes of shared memory"


def assert_sound(card, kernels, launched=None):
    lines = [
        f"{kernel}: {fault}" for kernel, fault in faults(card, kernels, launched or launches(card))
    ]
    assert not lines, "\n".join(lines)


@each_card
def test_serving_launches_every_source(card):
    sources = {str(path.relative_to(SOURCES)) for path in SOURCES.rglob("*.cu")}
    # Only several ranks launch these.
    sources -= {"ops/norm/all_reduce.cu", "ops/norm/gather_ranks.cu"}
    sources -= {"ops/sampling/merge_samples.cu"}
    if not card.has_wgmma:
        sources -= {"ops/gemm/wide_gemm.cu", "ops/delta/gate_outputs.cu"}
        sources.remove("ops/mla/masked_attention.cu")
    if card.capability == (12, 1):  # too few SMs for a warp to have only one tile
        sources.remove("ops/moe_single_token/moe_single_token.cu")
    assert {kernel.source for kernel in launches(card)} == sources


@pytest.mark.slow
@each_card
def test_a_sample_of_the_variants_compiles_and_fits_the_card(card):
    """For all but our users' usual card, the sample has one variant of each source."""
    kernels = sample(launches(card))
    if card.capability != (12, 0):
        kernels = list({kernel.source: kernel for kernel in reversed(kernels)}.values())
    assert_sound(card, kernels)


@pytest.mark.parametrize(
    "weight_format", ["bf16", "fp8", "nvfp4", "mxfp4", "fp8_channel", "int4_g128"]
)
def test_the_widest_tiles_spill_no_register(weight_format):
    gemm = GemmShape(weight_format, Output.GATED, 2048, 3072, 8192, 256, 8, 128)
    kernel = Tile(True, 8, 2, 128, 128, 2, 1, 1).build(gemm)
    assert re.findall(r"(\d+) bytes spill stores", report(kernel, H100.capability)) == ["0"]


@pytest.mark.parametrize("tokens", [4, 8, 16])
def test_no_branch_comes_between_the_copies_of_a_stages_tokens(tokens, tmp_path):
    gemm = GemmShape("nvfp4", Output.GATED, 512, 6144, 256, 256, 8, tokens)
    cubin = tmp_path / "gemm.cubin"
    kernel = Tile(False, 4, 1, tokens, 512, 6, 1).build(gemm)
    cubin.write_bytes(compile_kernel(kernel, H100.capability)[0])
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin], text=True)
    order = re.findall(r"\b(LDGSTS|BRA)\b", code)
    assert "LDGSTS" * 2 * tokens in "".join(order)


@pytest.mark.slow
@each_card
def test_what_only_several_ranks_launch_compiles_and_fits_the_card(card):
    runtime, spread = Recorder(card), ParallelConfig(8, dp=4, ep=8, dp_attention=True)
    for model, layouts in {
        GLM: (ParallelConfig(8), ParallelConfig(4), spread),
        DEEPSEEK: (ParallelConfig(4), ParallelConfig(2, ep=2), spread),
        "Qwen3.5-122B-A10B": (ParallelConfig(2), ParallelConfig(8, ep=8)),
    }.items():
        for layout in layouts:
            shape = some_layers(random_shape("nvfp4", model), 4)
            serve(GpuKernels(runtime), shape, "nvfp4", "fp8_e4m3", layout=layout)
    new = sample(runtime.shared.keys() - launches(card).keys())
    assert {"RANKED", "HELD"} <= {name for kernel in new for name, on in kernel.defines if on}
    known = {kernel.source: kernel for kernel in runtime.shared}  # for each source's static bytes
    assert_sound(card, [*new, *known.values()], runtime.shared)


@pytest.mark.slow
@each_card
def test_dense_qwen_27b_compiles_and_fits_the_card_on_up_to_four_ranks(card):
    """It has three value heads to a key head and six query heads to a KV head, unlike the rest."""
    runtime = Recorder(card)
    shape = msgspec.structs.replace(shape_of(QWEN_27B_CONFIG), drafts=3, uses_draft_head=True)
    for ranks, cache_dtype in (1, "bfloat16"), (2, "fp8_e4m3"), (4, "bfloat16"):
        check_layout(shape, layout := ParallelConfig(ranks), on_gpu=True)
        serve(GpuKernels(runtime), shape, "bf16", cache_dtype, layout=layout)
    assert shape.gpu_obstacle is None
    assert_sound(card, sample(runtime.shared), runtime.shared)


@pytest.mark.slow
@each_card
def test_qwen_flash_compiles_and_fits_the_card_on_one_or_two_ranks(card):
    runtime, shape = Recorder(card), some_layers(random_shape("nvfp4", QWEN_FLASH), 4)
    shape = msgspec.structs.replace(shape, drafts=3, uses_draft_head=True)
    for layout, cache_dtype in (
        (ONE, "fp8_e4m3"),
        (ParallelConfig(2), "bfloat16"),
        (ParallelConfig(2, ep=2), "fp8_e4m3"),
    ):
        check_layout(shape, layout, on_gpu=True)
        serve(GpuKernels(runtime), shape, "nvfp4", cache_dtype, layout=layout)
    assert shape.gpu_obstacle is None
    assert_sound(card, sample(runtime.shared), runtime.shared)


@pytest.mark.slow
@each_card
@pytest.mark.parametrize("weight_format", OTHER_FORMATS)
def test_int4_and_per_channel_fp8_compile_and_fit_the_card(card, weight_format):
    runtime = Recorder(card)
    serve(GpuKernels(runtime), SHAPE, weight_format, "bfloat16")
    used = {k: size for k, size in runtime.shared.items() if "FORMAT" in dict(k.defines)}
    assert_sound(card, kernels := sample(used), used)
    for kernel in kernels if card.has_wgmma else ():  # elsewhere a few tiles spill in every format
        assert set(re.findall(r"(\d+) bytes spill", report(kernel, card.capability))) == {"0"}


@pytest.mark.slow
@each_card
def test_what_only_dspark_launches_compiles_and_fits_the_card(card):
    runtime, shape = Recorder(card), some_layers(random_shape("bf16", DEEPSEEK), 4)
    dspark = DSparkSpec(block_size=5, noise_token=0, target_layers=(1, 2, 3), bigram_rank=256)
    draft = msgspec.structs.replace(shape.draft, dspark=dspark)
    shape = msgspec.structs.replace(shape, draft=draft, drafts=8, uses_draft_head=True)
    for ranks, cache_dtype in (1, "bfloat16"), (2, "fp8_e4m3"):
        serve(GpuKernels(runtime), shape, "fp8", cache_dtype, layout=ParallelConfig(ranks))
    used = {k: size for k, size in runtime.shared.items() if ("DRAFT_BLOCK", 5) in k.defines}
    assert len({kernel.source for kernel in used}) == 2
    assert_sound(card, sample(used), used)


@pytest.mark.slow
@each_card
def test_every_variant_compiles_and_fits_the_card(card):
    assert_sound(card, list(launches(card)))
