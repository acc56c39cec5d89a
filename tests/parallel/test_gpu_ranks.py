"""Ranks on the GPU's kernels: on the emulator, sharing one card, and on as many as there are.

On a machine with several GPUs, `make test-gpus` runs the last kind.
"""

import itertools
import os
import signal
import threading
from functools import partial

import msgspec
import pytest
import torch
import torch.distributed as dist

import redline
from redline.engine.executor import multiproc, rank_links, worker_process
from redline.engine.ipc.listener import listen
from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu import GpuKernels
from redline.kernels.mailbox import Mailbox
from redline.parallel import mailboxes, probe
from redline.parallel.all_reduce import AllReduce
from redline.parallel.group import Group
from redline.parallel.ranks import open_store
from redline.parallel.two_batch_overlap import ExchangeStream
from redline.spec.cost import collectives
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig
from redline.spec.sharding import layout_problems
from redline.worker import start as worker_start
from redline.worker.gpu.worker import GpuWorker
from tests.engine.front import Front, submit
from tests.engine.test_exactness import CROWD, assert_same_bits, generate, graphed, request  # noqa: F401
from tests.engine.test_gpu_speculation import FEW, HOT
from tests.kernels import emulator
from tests.models.scoring import PROMPT, reference_logprobs
from tests.parallel.test_faults import last_words, start  # noqa: F401
from tests.parallel.test_layouts import (
    DEEPSEEK,
    FAMILIES,
    GLM,
    GLM_FLASH,
    HYBRID,
    QWEN,
    QWEN_FLASH,
    speculation,
)
from tests.worker.gpu.nan_cache import NanCacheWorker
from tests.worker.gpu.test_worker import BF16_LOGPROB_ERROR

pytestmark = pytest.mark.usefixtures("full_depth")

SMALL = {"context_length": 256, "max_total_tokens": 32768, "chunked_prefill_size": 64}
PROBES = [request(length, 9, HOT | FEW, length) for length in (3, 20, 5)]
OF_TWO = [
    ParallelConfig(tp=2),
    ParallelConfig(tp=2, ep=2),
    ParallelConfig(pp=2),
    ParallelConfig(2, dp=2, ep=2, dp_attention=True),
]
OF_FOUR = [
    ParallelConfig(tp=2, pp=2),
    ParallelConfig(4, dp=2, ep=4, dp_attention=True),
    ParallelConfig(tp=2, dp=2),
]


def emulate(cache, latency_bytes):
    worker_start._open_device = lambda _: (
        GpuKernels(emulator.Emulator(emulator.HOPPER, cache)),
        NanCacheWorker,
    )
    collectives._LATENCY_BYTES = latency_bytes
    rank_links._has_gpu_kernels = lambda _: True
    rank_links._open_runtime = lambda _: emulator.Emulator(emulator.HOPPER, cache)


def damage_mailboxes(fault):
    """Rank 1 has an inbox that no peer shares, or sends other values than its part."""
    mapped, norm = mailboxes.in_host_memory, probe.add_norm
    probe._DEADLINE_SECONDS = 2 if fault == "did not arrive" else 60

    def apart(group, hidden, device):
        box, own = mapped(group, hidden, device), torch.zeros(2**20)
        return Mailbox(1, box.ranks, hidden, [own.data_ptr()], device, own) if group.rank else box

    def altered(runtime, residual, branch, *rest):
        is_faulty = branch.mailbox and branch.mailbox.rank
        return norm(
            runtime,
            residual,
            branch._replace(values=-branch.values) if is_faulty else branch,
            *rest,
        )

    if fault == "did not arrive":
        mailboxes.in_host_memory = apart
    else:
        probe.add_norm = altered


def through_host_memory(cache, then=None):
    """No setting gives CPU ranks a mailbox, so this asks for one."""
    emulate(cache, 640_000)
    load = worker_process._load

    def asking(local, order, *rest):
        return load(local, msgspec.structs.replace(order, backend="host"), *rest)

    worker_process._load = asking
    if then:
        then()


def assert_sound(folder, family, settings, crowd=()):
    """Close to transformers; and the same bits in a batch with drafts as alone without."""
    # It is too short for GLM's indexer, whose close calls bf16 would decide otherwise.
    prompt = PROMPT[:31]
    with redline.Engine(folder, speculative_algorithm="NONE", **settings) as engine:
        [reply] = generate(engine, [(prompt, {"max_new_tokens": 1})], score_prompts=True)
        alone = [generate(engine, [each], score_prompts=False)[0] for each in PROBES]
    found = torch.tensor([entry[0] for entry in reply["input_token_logprobs"][1:]])
    errors = found - reference_logprobs(folder, prompt)[range(len(found)), prompt[1:]]
    assert errors.abs().median() < BF16_LOGPROB_ERROR
    with redline.Engine(folder, **settings, **speculation(family)) as engine:
        together = generate(engine, [*PROBES, *crowd], score_prompts=False)[: len(PROBES)]
    assert_same_bits(together, alone, ["output"])
    assert any(0 < reply["spec_accept_rate"] < 1 for reply in together)
    return alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (QWEN, ParallelConfig(tp=4, ep=4)),
        (HYBRID, ParallelConfig(tp=2, pp=2)),
        (QWEN, ParallelConfig(4, dp=2, ep=4, dp_attention=True)),
        (GLM, ParallelConfig(tp=2, ep=2)),
        (GLM_FLASH, ParallelConfig(tp=2, pp=2)),
        (QWEN_FLASH, ParallelConfig(tp=2, pp=2)),
        (DEEPSEEK, ParallelConfig(2, pp=2, dp=2, ep=2, dp_attention=True)),
    ],
    ids=str,
)
def test_on_the_emulator(divisible, zygote, pytestconfig, family, layout):
    """Sums of more than two tokens go in slices."""
    zygote.prepare = partial(emulate, pytestconfig.cache.mkdir("emulator"), 2000)
    settings = SMALL | layout.settings | {"device": "cpu", "max_running_requests": 4}
    assert_sound(divisible(family), family, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [(DEEPSEEK, ParallelConfig(2, ep=2)), (QWEN, ParallelConfig(4, dp=2, ep=4, dp_attention=True))],
    ids=str,
)
def test_on_the_emulator_host_memory_gives_gloos_bits(
    divisible, zygote, pytestconfig, family, layout
):
    cache, answers = pytestconfig.cache.mkdir("emulator"), {}
    settings = SMALL | layout.settings | {"device": "cpu", "max_running_requests": 4}
    for zygote.prepare in partial(emulate, cache, 640_000), partial(through_host_memory, cache):
        with redline.Engine(divisible(family), **settings, **speculation(family)) as engine:
            backend = engine.get_server_info()["collective_backend"]
            answers[backend] = generate(engine, PROBES, score_prompts=False)
    assert_same_bits(answers["host"], answers["gloo"], ["output"])


def skip_a_sum():
    """Rank 1 hangs in its first step, before a sum and after the embedding's exchange."""
    attention = AllReduce.attention

    def hanging(self, part):
        if self._ranks.info.rank == 1 and int(self._batch.count):
            threading.Event().wait()
        return attention(self, part)

    AllReduce.attention = hanging


@pytest.mark.slow
def test_the_rank_whose_part_of_a_sum_is_missing_is_named(start, pytestconfig, monkeypatch):  # noqa: F811
    monkeypatch.setattr(multiproc, "_STALL_SHARE", 1 / 10)
    prepare = partial(through_host_memory, pytestconfig.cache.mkdir("emulator"), skip_a_sum)
    with start(prepare, tp_size=2, **SMALL, max_running_requests=4) as handle:
        front = Front(handle)
        front.send(submit(0, [1, 2, 3]))
        assert last_words(front).startswith("rank 1 (TP1) has not sent its part of an all-reduce")


@pytest.mark.gpu
def test_two_ranks_on_one_card_get_gloos_bits_through_host_memory_in_graphs(divisible, graphed):  # noqa: F811
    settings, answers = SMALL | {"device": "cuda", "tp_size": 2, "gpu_id_step": 0}, []
    for backend in "gloo", "host":
        graphed.clear()
        with redline.Engine(divisible(QWEN), **settings, collective_backend=backend) as engine:
            assert engine.get_server_info()["collective_backend"] == backend
            answers.append(generate(engine, PROBES, score_prompts=False))
    assert_same_bits(*answers, ["output"])
    assert all(graphed[3:]) and graphed[3:]


def fail_between_graphs(fault):
    """Rank 1 fails in place of its third step, while rank 0's graph waits for its part."""
    submit_step, steps = GpuWorker.submit, itertools.count()

    def faulty(self, step):
        if self._model.ranks.info.rank == 1 and next(steps) == 2:
            os.kill(os.getpid(), signal.SIGKILL) if fault == "dies" else threading.Event().wait()
        submit_step(self, step)

    GpuWorker.submit = faulty


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "words"),
    [("dies", "was ended by SIGKILL"), ("stalls", "has not sent its part of an all-reduce")],
)
def test_on_one_card_a_rank_that_fails_in_a_sum_is_named(start, monkeypatch, fault, words):  # noqa: F811
    monkeypatch.setattr(multiproc, "_STALL_SHARE", 1 / 100)
    settings = SMALL | {"device": "cuda", "gpu_id_step": 0, "collective_backend": "host"}
    with start(partial(fail_between_graphs, fault), tp_size=2, **settings) as handle:
        front = Front(handle)
        front.send(submit(0, [1, 2, 3]))
        assert last_words(front).startswith(f"rank 1 (TP1) {words}")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *zip((HYBRID, QWEN, DEEPSEEK, GLM), OF_TWO, strict=True),
        (QWEN_FLASH, OF_TWO[0]),
        (GLM_FLASH, OF_TWO[0]),
    ],
    ids=str,
)
def test_two_ranks_on_one_card_match_one_rank(divisible, family, layout):
    folder, settings = divisible(family), SMALL | {"device": "cuda", "max_running_requests": 8}
    ours = assert_sound(folder, family, settings | layout.settings | {"gpu_id_step": 0}, CROWD[:8])
    with redline.Engine(folder, **settings) as engine:
        single = generate(engine, PROBES, score_prompts=False)
    if layout.tp == 1:
        assert_same_bits(ours, single, ["output"])
    for a, b in zip(ours, single, strict=True):
        firsts = (reply["output_top_logprobs"][0][0][0] for reply in (a, b))
        assert next(firsts) == pytest.approx(next(firsts), abs=BF16_LOGPROB_ERROR)


@pytest.mark.gpu
def test_nccls_calls_capture_in_a_graph_on_the_exchange_stream(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    kernels, listener = GpuKernels(Runtime.open(torch.device("cuda:0"))), listen("127.0.0.1", 0, "")
    store = open_store(*listener.getsockname(), listener.detach())
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    group, x = Group(dist.group.WORLD), torch.zeros(8, 256, dtype=torch.bfloat16, device="cuda")
    count, gain = x.new_full([1], 8, dtype=torch.int32), x.new_ones(256, dtype=torch.float32)

    stream = ExchangeStream(kernels.device)

    def exchange(part):
        own = kernels.sum_block_output(BlockOutput(group.all_to_all(part[None])[0]), count)
        return BlockOutput(group.all_gather(own)[0])

    def run():
        part = kernels.sum_block_output(BlockOutput(x), count)
        wait, residual = stream.start(exchange, part), torch.ones_like(x).float()
        return kernels.add_norm(residual, wait(), 1.0, gain, 1e-6, count)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        replayed = run()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, run()) and replayed.std() > 0.5
    del graph
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", OF_TWO + OF_FOUR, ids=str)
def test_on_several_gpus_every_back_end_gives_the_same_bits(divisible, family, layout):
    if torch.cuda.device_count() < layout.gpus:
        pytest.skip(f"needs {layout.gpus} GPUs")
    for problem in layout_problems(read_shape(divisible(family)), layout, on_gpu=True):
        pytest.skip(problem)
    settings = SMALL | layout.settings | {"device": "cuda", "max_running_requests": 32}
    first, *others = (
        assert_sound(divisible(family), family, settings | {"collective_backend": name}, CROWD[:24])
        for name in ("gloo", "nccl", "symmetric", "host")
    )
    for replies in others:
        assert_same_bits(replies, first, ["output"])
