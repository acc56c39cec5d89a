"""The one-launch sum. Ranks are processes on the emulator, or streams on one GPU."""

import mmap
import multiprocessing
import random
import threading
import time
from dataclasses import replace

import pytest
import torch

from benchmarks.harness.one_card_ranks import StreamRanks
from benchmarks.harness.shapes import (
    DEEPSEEK,
    GLM,
    GLM_FLASH,
    HYBRID,
    QWEN_FLASH,
    SMALL,
    random_shape,
)
from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu import GpuKernels
from redline.kernels.mailbox import MOST_TOKENS, Mailbox, inbox_bytes
from redline.kernels.ops.norm.gpu import add_norm, gather_ranks, sum_block_output
from redline.parallel.probe import Trial, choose
from redline.spec.parallel import ParallelConfig
from redline.worker.trial import some_layers
from tests.kernels import emulator
from tests.kernels import test_gpu_builds as builds
from tests.kernels.cards import RTX_PRO

CPU = torch.device("cpu")


@pytest.fixture
def runtime(pytestconfig):
    return emulator.Emulator(emulator.WORKSTATION, pytestconfig.cache.mkdir("emulator"))


def mailboxes(ranks, hidden, inboxes, first_round=0):
    memory = [
        torch.frombuffer(mmap.mmap(-1, inbox_bytes(ranks, hidden)), dtype=torch.uint8)
        for _ in range(inboxes)
    ]
    addresses = [each.data_ptr() for each in memory]
    boxes = [Mailbox(rank, ranks, hidden, addresses, CPU, memory) for rank in range(ranks)]
    for box in boxes:
        box.rounds += first_round
    return boxes


def in_rank_order(parts):
    total = torch.zeros(parts.shape[1:], device=parts.device)
    for part in parts:
        total += part
    return total.bfloat16()


def run_ranks(work, boxes):
    forks = [multiprocessing.get_context("fork").Process(target=work, args=[b]) for b in boxes]
    try:
        for fork in forks:
            fork.start()
        for fork in forks:
            fork.join(240)
        assert [fork.exitcode for fork in forks] == [0] * len(boxes)
    finally:
        for fork in forks:
            fork.kill()


@pytest.mark.parametrize(
    ("ranks", "inboxes", "hidden", "sums"),
    [
        (4, 1, 72, 150),
        pytest.param(2, 2, 264, 1000, marks=pytest.mark.slow),
        pytest.param(4, 4, 72, 1000, marks=pytest.mark.slow),
        pytest.param(8, 1, 72, 1000, marks=pytest.mark.slow),
        pytest.param(3, 1, 7168, 20, marks=pytest.mark.slow),
    ],
)
def test_sums_of_mixed_sizes_under_random_delays_equal_torchs(
    runtime, ranks, inboxes, hidden, sums
):
    """The rounds' numbers wrap around meanwhile, and the padding is left alone."""

    def work(box):
        torch.set_num_threads(1)
        sizes, delays, values = random.Random(0), random.Random(box.rank), torch.Generator()
        for _ in range(sums):
            tokens = sizes.choice([1, 1, 1, 2, 4, 4, MOST_TOKENS if hidden < 100 else 2])
            real = sizes.randint(0, tokens)
            parts = torch.randn(ranks, tokens, hidden, generator=values).bfloat16()
            time.sleep(0.002 * (delays.random() < 0.05))
            branch = BlockOutput(parts[box.rank], mailbox=box)
            found = sum_block_output(runtime, branch, torch.tensor([real], dtype=torch.int32))
            assert torch.equal(found[:real], in_rank_order(parts)[:real])
            if sizes.random() < 0.2:  # a gather uses other lines than the sums do, and any bits
                size = ranks, 4 * sizes.randint(1, hidden // 4)
                words = torch.randint(-(2**31), 2**31, size, generator=values, dtype=torch.int32)
                assert torch.equal(gather_ranks(runtime, words[box.rank], box), words)

    run_ranks(work, mailboxes(ranks, hidden, inboxes, first_round=-8))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "hidden"), [(2, 264), (3, 7168)])
def test_experts_summed_in_one_launch_give_the_bits_of_the_gathered_way(runtime, ranks, hidden):
    """The wider row takes several blocks, and some of its warps two lines."""
    random, tokens = torch.Generator().manual_seed(0), 3
    count, gain = torch.tensor([tokens], dtype=torch.int32), torch.rand(hidden, generator=random)
    outputs = [
        BlockOutput(
            torch.randn(tokens * 4, hidden, generator=random).bfloat16(),
            torch.rand(tokens, 4, generator=random),
            torch.randn(tokens, hidden, generator=random).bfloat16(),
        )
        for _ in range(ranks)
    ]

    def normed(branch):
        residual = torch.ones(tokens, hidden)
        return add_norm(runtime, residual, branch, 0.7, gain, 1e-6, count), residual

    parts = torch.cat([sum_block_output(runtime, each, count) for each in outputs])
    expected = normed(BlockOutput(parts, ranks=ranks))

    def work(box):
        for _ in range(5):
            assert all(map(torch.equal, normed(outputs[box.rank]._replace(mailbox=box)), expected))

    run_ranks(work, mailboxes(ranks, hidden, 1))


def test_a_kernel_says_whom_it_waits_for_and_the_host_can_end_the_wait(runtime):
    first, _, third, _ = mailboxes(4, 72, 1)
    part, count = torch.ones(1, 72).bfloat16(), torch.ones(1, dtype=torch.int32)
    third.give_up()  # so it sends its part, and returns without the others'
    sum_block_output(runtime, BlockOutput(part, mailbox=third), count)
    arguments = runtime, BlockOutput(part, mailbox=first), count
    waiting = threading.Thread(target=sum_block_output, args=arguments, daemon=True)
    waiting.start()
    while not first.awaited and waiting.is_alive():
        time.sleep(0.01)
    assert first.awaited == [1, 3] and waiting.is_alive()
    first.give_up()
    waiting.join()


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMALL, HYBRID, QWEN_FLASH, GLM, GLM_FLASH, DEEPSEEK])
def test_every_familys_small_sums_go_through_the_mailbox(monkeypatch, model):
    """Whichever kernel adds a family's residual, the parts must be exchanged before it."""
    shape, alone = some_layers(random_shape("nvfp4", model), 4), builds.first_alone
    mailbox, runtime = Mailbox(0, 2, shape.hidden, [0], builds.META, None), builds.Recorder(RTX_PRO)
    monkeypatch.setattr(
        builds, "first_alone", lambda layout: replace(alone(layout), mailbox=mailbox)
    )
    builds.serve(GpuKernels(runtime), shape, "nvfp4", "fp8_e4m3", layout=ParallelConfig(2))
    defines = [dict(kernel.defines) for kernel in runtime.shared]
    assert {each["HIDDEN"] for each in defines if "RANKS" in each} == {shape.hidden}


def trials(host=(5, 9, 40), peer=(4, 30, 20)):
    times = {"nccl": (20, 25, 30), "symmetric": peer, "host": host}
    return [
        Trial(
            name,
            dict(zip((1, 2, 4), each, strict=True)),
            (name != "nccl" and mailboxes(2, 8, 1)[0]) or None,
        )
        if each
        else Trial(name, {}, problem="it is broken")
        for name, each in times.items()
    ]


@pytest.mark.parametrize(
    ("given", "forced", "backend", "tokens"),
    [
        ({}, False, "symmetric", 1),
        ({"peer": None}, False, "host", 2),
        ({"peer": None, "host": (21, 22, 23)}, False, "nccl", None),
        ({"peer": None, "host": (21, 32, 43)}, True, "host", 4),
        ({"peer": None, "host": None}, True, "nccl", None),
    ],
)
def test_a_mailbox_is_chosen_only_for_the_sizes_where_it_wins(given, forced, backend, tokens):
    choice = choose(trials(**given), forced)
    assert (choice.backend, choice.mailbox and choice.mailbox.tokens) == (backend, tokens)
    assert ("since it is broken" in choice.reason) == bool(given)


def check_sums_on_one_card(runtime, ranks, sums):
    """Every rank pauses at random between its exchanges, and each replay has new values."""
    device, hidden, sizes = runtime.device, 6144, [1] * 16 + [2, 4, 1, 3]
    sizes, team = 25 * sizes, StreamRanks(runtime, ranks, hidden)
    parts = torch.empty(ranks, sum(sizes), hidden, dtype=torch.bfloat16, device=device)
    counts = {
        size: torch.tensor([size], dtype=torch.int32, device=device)
        for size in {*sizes, sum(sizes)}
    }
    delays = random.Random(0)

    gain = torch.rand(hidden, device=device)

    def normed(residual, branch):
        return add_norm(runtime, residual, branch, 1.0, gain, 1e-6, counts[len(residual)])

    def launch(box):
        residuals, results = torch.zeros(sum(sizes), hidden, device=device), []
        for residual, x in zip(residuals.split(sizes), parts[box.rank].split(sizes), strict=True):
            if delays.random() < 0.1 / ranks:
                torch.cuda._sleep(delays.randrange(20_000))
            results.append(normed(residual, BlockOutput(x, mailbox=box)))
        gathered = gather_ranks(runtime, x, box).flatten(0, 1)
        return torch.cat([residuals.bfloat16(), *results, gathered])

    def reference():
        total = in_rank_order(parts)
        last = parts[:, -sizes[-1] :].flatten(0, 1)
        return torch.cat([total, normed(total.float(), None), last])

    # Loading a kernel waits for the GPU, so none may be loaded while the ranks wait for each other.
    torch.cuda._sleep(1)
    results = team.capture(launch)
    for _ in range(sums // len(sizes)):
        parts.normal_()
        with team.deadline(0.5):
            team.replay(0)
        assert (torch.stack(results) == reference()).all()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_million_sums_of_ranks_that_share_one_card(ranks):
    check_sums_on_one_card(Runtime.open(torch.device("cuda:0")), ranks, 10**6)
