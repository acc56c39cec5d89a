import json
from functools import partial

import pytest

from redline.cli import selftest_links
from redline.cli.main import main
from redline.engine.executor.messages import Stage
from redline.engine.selftest import ranks
from redline.engine.selftest.machine import advise, read_slot
from redline.lab.plan.machine import named_card, with_named_link
from tests.parallel.conftest import shared_zygote, zygote  # noqa: F401
from tests.parallel.test_gpu_ranks import damage_mailboxes, emulate
from tests.parallel.test_start import die, fail_in, stall

GIB = 2**30


def slot(root, gpu, port, peers=(), **files):
    address = f"0000:0{gpu}:00.0"
    folder = root / "sys/devices/pci0000:00" / port / address
    usual = {"current_link_width": 16, "max_link_width": 16, "numa_node": 0, "type": "identity"}
    (folder / "iommu_group").mkdir(parents=True)
    for name, value in (usual | files).items():
        (folder / ("iommu_group/type" if name == "type" else name)).write_text(f"{value}\n")
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / address).symlink_to(folder)
    return read_slot(gpu, address, list(peers), root)


@pytest.mark.parametrize(
    ("second", "shm", "words"),
    [
        ({}, GIB, None),
        ({"numa_node": -1, "type": "DMA-FQ"}, GIB, None),
        ({}, 64 << 20, "--shm-size"),
        ({"current_link_width": 8}, GIB, "GPU 1 has 8 of its 16 lanes"),
        ({"type": "DMA-FQ", "peers": [0]}, GIB, "iommu=pt"),
        ({"numa_node": 1}, GIB, "NCCL_MIN_NCHANNELS=8"),
    ],
)
def test_each_fault_of_a_machine_gets_its_own_advice(tmp_path, second, shm, words):
    slots = [slot(tmp_path, 0, "0000:00:01.1"), slot(tmp_path, 1, "0000:00:03.1", **second)]
    assert [one.root_port for one in slots] == ["0000:00:01.1", "0000:00:03.1"]
    assert [words in line for line in advise(slots, shm)] == [True] * bool(words)


def test_a_virtual_machine_that_hides_its_wiring_gets_no_advice(tmp_path):
    assert not list(advise([read_slot(n, f"0000:0{n}:00.0", [1], tmp_path) for n in (0, 1)], GIB))


@pytest.fixture
def check(zygote, capsys, tmp_path):  # noqa: F811
    def check(prepare=None, status=0):
        zygote.prepare = prepare
        line = f"selftest --gpus 2 --device cpu --json -o {tmp_path / 'link.json'}"
        assert main(line.split()) == status
        for rank in zygote.ranks:
            rank.wait(10)
        return json.loads(capsys.readouterr().out)

    return check


@pytest.mark.slow
def test_the_plan_takes_the_file_that_it_writes(check, tmp_path):
    found = check()
    link = with_named_link(named_card("rtx-pro-6000"), str(tmp_path / "link.json")).link
    assert (link.name, link.bytes_per_s) == ("gloo among 2", 1e9 * found["link_gb_s"])


@pytest.mark.slow
def test_a_rank_that_dies_fails_the_check_and_no_file_is_written(check, tmp_path):
    found = check(partial(fail_in, Stage.JOIN, die), status=1)
    assert found["failure"] == "rank 1 (TP1) exited with status 7"
    assert not (tmp_path / "link.json").exists()


@pytest.mark.slow
def test_peer_access_that_hangs_is_told_with_its_remedy(check, monkeypatch, tmp_path):
    slots = [slot(tmp_path, n, "0000:00:01.1", [1 - n]) for n in (0, 1)]
    monkeypatch.setattr(selftest_links, "_devices", lambda args: (["cpu"] * 2, slots))
    monkeypatch.setattr(ranks, "_DEADLINES", ranks._DEADLINES._replace(connecting=10))
    found = check(partial(fail_in, Stage.EXCHANGE, stall, "NCCL_P2P_DISABLE"), status=1)
    assert "rank 1 (TP1) is still in the first exchange" in found["failure"]
    assert "NCCL_P2P_DISABLE=1" in found["advice"][0] and found["link_gb_s"] > 0


def emulate_with(cache, fault):
    emulate(cache, 640_000)
    if fault:
        damage_mailboxes(fault)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "damaged", "did not arrive"])
def test_on_the_emulator_host_memory_is_checked(check, pytestconfig, monkeypatch, fault):
    monkeypatch.setattr(selftest_links, "_HIDDEN", 64)
    found = check(partial(emulate_with, pytestconfig.cache.mkdir("emulator"), fault), bool(fault))
    gloo, peer, host = found["backends"]
    assert peer["problem"] == "the ranks have no GPUs of their own"
    if fault:
        assert fault in found["failure"] and found["backend"] == "gloo"
    else:
        assert host["microseconds"].keys() == gloo["microseconds"].keys() >= {"1", "32"}


@pytest.mark.parametrize(
    ("line", "words"),
    [("--gpus 1", "from 2 to"), ("-o x", "need --gpus"), ("--gpus 2 --short", "--short is for")],
)
def test_flags_that_do_not_fit_are_refused(capsys, line, words):
    assert main(["selftest", *line.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.gpu
def test_two_ranks_on_one_card_pass(capsys):
    assert main(["selftest", "--gpus", "2", "--gpu-id-step", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["backends"][-1]["problem"] is None
