import json
import subprocess
import sys

import pytest

from redline.lab.errors import FileError
from redline.lab.plan.machine import named_card, with_named_link

MEASURED = {
    "format_version": 1,
    "link_gb_s": 21.5,
    "link_latency_us": 30,
    "ranks": 8,
    "backend": "nccl",
}


def link_of(path):
    return with_named_link(named_card("rtx-pro-6000"), str(path)).link


@pytest.mark.slow
def test_the_plan_takes_what_the_benchmark_writes(tmp_path, pytestconfig):
    path, line = tmp_path / "link.json", "--device cpu --ranks 2 --hidden 64 --tokens 1 8"
    command = [sys.executable, "-m", "benchmarks.collectives", *line.split(), "--output", path]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    written = json.loads(path.read_text())
    assert link_of(path).bytes_per_s == 1e9 * written["link_gb_s"]
    assert [row["bytes"] for row in written["sums"]] == [256, 2048]


def test_a_measured_link_is_called_so(tmp_path):
    path = tmp_path / "link.json"
    path.write_text(json.dumps(MEASURED, indent=1), "utf-8-sig", newline="\r\n")
    assert link_of(path)[:5] == (
        "nccl among 8",
        21.5e9,
        pytest.approx(30e-6),
        "measured",
        "measured",
    )


@pytest.mark.parametrize("change", [{"link_gb_s": 0}, {"ranks": 1}, {"link_latency_us": None}])
def test_a_bad_link_is_refused_by_its_key(tmp_path, change):
    (tmp_path / "link.json").write_text(json.dumps(MEASURED | change))
    with pytest.raises(FileError, match=next(iter(change))):
        link_of(tmp_path / "link.json")
