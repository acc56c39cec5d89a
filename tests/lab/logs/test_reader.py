import gzip
import json
import random
import re
import signal
import subprocess
import sys
import tracemalloc
from statistics import median_low

import pytest

from redline.lab.logs.arguments import parse_arguments
from redline.lab.logs.reader import LogReader
from tests.lab.log_lines import arguments, decode, stamp, start_up

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be, no bom": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "truncated in use": lambda text: b"\0" * 300000 + text.encode(),
}
WRAPPED_BY = {
    "journald": lambda line: f"Mar  1 00:00:00 host python[812]: {line}",
    "compose": lambda line: f"\x1b[36mserver-1  |\x1b[0m 2026-03-01T00:00:00.12Z {line}",
    "colour": lambda line: re.sub(r"(?<=: )(\d+)", "\x1b[1m\\1#033[0m", line),
    "docker": lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}),
    "journal json": lambda line: json.dumps({"MESSAGE": list(line.encode())}),
    "progress bar": lambda line: f"Loading:  50%|###  | 1/2\r{line}",
}
BUSY = [*start_up(20), *(decode(n, 10 + n, queued=5 * (n == 20)) for n in (1, 3, 3, 20, 20))]
CRASH = [
    f"{stamp(50, 'TP0')} Scheduler hit an exception: Traceback (most recent call last):",
    '  File "scheduler.py", line 1, in run',
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
    f"{stamp(51)} SIGQUIT received. It usually means one child failed.",
]


def codes(document):
    return [finding["code"] for finding in document["findings"]]


@pytest.mark.parametrize(
    ("name", "engine", "lines", "peak", "tokens"),
    [
        ("sglang-0.5.16-spec-swa", "sglang", 56, 4, 185897),
        ("sglang-2025-02-multirank-startup", "sglang", 0, 0, 712400),
        ("sglang-2025-05-notebook", "sglang", 35, 1, 225647),
        ("sglang-2026-qwen3.5-hybrid-excerpt", "sglang", 2, 1, None),
        ("vllm-0.25.1-qwen-moe-nvfp4-spec", "vllm", 48, 4, 3366051),
    ],
)
def test_real_logs_read_alike_however_saved(
    shared_configs, result, saved, name, engine, lines, peak, tokens
):
    data = (shared_configs.parent / "logs" / f"{name}.log").read_bytes()
    log = result("logs", saved(data))
    assert (log["engine"], log["decode_lines"], log["peak_running"]) == (engine, lines, peak)
    assert (log["restarts"], log["crashes"], log["starts"][0]["max_total_tokens"]) == (0, 0, tokens)
    for encode in SAVED_AS.values():
        assert result("logs", saved(encode(data.decode()))) == log


def test_a_busy_log_gives_its_figures_and_remedies(result, saved):
    log = result("logs", saved(BUSY))
    names = "peak_running", "usual_running", "decode_lines", "eager_lines", "peak_queue"
    assert [log[name] for name in names] == [20, 3, 5, 2, 5]
    assert [(b["size"], b["lines"]) for b in log["graph_buckets"] if b["lines"]] == [(1, 1), (4, 2)]
    queueing, eager = log["findings"]
    assert "limit of 20" in queueing["message"] and "--max-running-requests" in queueing["remedy"]
    assert eager["remedy"] == "Set --cuda-graph-max-bs to at least 20."


@pytest.mark.parametrize("form", [*SAVED_AS, *WRAPPED_BY])
def test_encodings_and_collectors_change_nothing(result, saved, form):
    lines = [*BUSY, *CRASH]
    plain = result("logs", saved(lines), status=1)
    text = "\n".join(map(WRAPPED_BY.get(form, str), lines)) + "\n"
    changed = result("logs", saved(SAVED_AS.get(form, str)(text)), status=1)
    if form == "progress bar":  # before the first line feed, a bare CR could be a line's end
        assert (changed["timeline"], codes(changed)) == (plain["timeline"], codes(plain))
    else:
        assert changed == plain


def test_starts_are_told_apart_with_how_each_ended(result, saved):
    stop = [f"{stamp(60)} SIGTERM received. Draining", *CRASH[-1:]]
    failure = [arguments(model_path="m"), "Traceback (most recent call last):", "ValueError: no"]
    log = result("logs", saved([*BUSY, *CRASH, *BUSY, *stop, *BUSY, *failure]), status=1)
    assert [start["ending"] for start in log["starts"]] == ["crashed", "stopped", None, "crashed"]
    assert (log["restarts"], log["crashes"], log["decode_lines"]) == (3, 2, 15)
    assert log["starts"][0]["crash"].startswith("torch.OutOfMemoryError: CUDA out of memory")
    assert "restart" in codes(log)


def test_an_exception_that_the_server_outlives_is_no_crash(result, saved):
    error = ["ERROR: Traceback (most recent call last):", "KeyError: 'x'"]
    request = 'INFO: 127.0.0.1:5 - "GET /Segmentation fault HTTP/1.1" 404'
    log = result("logs", saved([*start_up(), *error, request, decode(1)]))
    assert codes(log) == ["exceptions"]


def test_tensor_ranks_count_once_and_data_ranks_add_up(result, saved):
    lines = start_up()
    for ranks in "DP0 TP0", "DP0 TP1", "DP1 TP2", "DP1 TP3":
        lines.append(
            decode(4, usage=0.99, ranks=ranks, extra="accept len: 1.10, accept rate: 0.03, ")
        )
        lines.append(f"{stamp(11, ranks)} Decode out of memory happened. #retracted_reqs: 3, #new")
    log = result("logs", saved([*lines, *lines[-8:]]))
    assert (log["decode_lines"], log["retractions"], log["retracted_requests"]) == (4, 4, 12)
    assert [(span["tokens_per_s"], span["running"]) for span in log["timeline"]] == [(200, 8)]
    assert codes(log) == ["retractions", "cache-pressure", "low-acceptance"]


def test_text_on_which_redline_does_not_draft_is_no_finding(result, saved):
    lines = [decode(1, 10 + n, extra="accept len: 1.01, accept rate: 0.03, ") for n in range(4)]
    assert codes(result("logs", saved([*start_up(), *lines]))) == ["low-acceptance"]
    assert not codes(result("logs", saved([*start_up(oea_baseline=0), *lines])))


def test_older_vllm_and_its_preemptions(result, saved):
    status = (
        "INFO 12-31 23:59:59 metrics.py:1] Avg prompt throughput: 0.0 tokens/s, Avg generation "
        "throughput: 50.0 tokens/s, Running: 7 reqs, Swapped: 0 reqs, Pending: 2 reqs, "
        "GPU KV cache usage: 99.5%, CPU KV cache usage: 0.0%."
    )
    preempted = (
        "Sequence group 0 is preempted by PreemptionMode.X total_num_cumulative_preemption=51"
    )
    log = result("logs", saved([status, preempted, status.replace("12-31 23:59", "01-01 00:00")]))
    assert (log["peak_running"], log["peak_queue"], log["retracted_requests"]) == (7, 2, 51)
    assert [span["offset"] for span in log["timeline"]] == [0, 60]
    assert "--gpu-memory-utilization" in log["findings"][0]["remedy"]


@pytest.mark.parametrize("seed", range(5))
def test_random_traffic_adds_up_as_a_plain_count_does(result, saved, seed):
    rng = random.Random(seed)
    batches, lines = [], start_up()
    for second in range(0, 3000, 5):
        batches.append(rng.randint(1, 40))
        line = decode(batches[-1], second)
        line = line.replace("batch,", rng.choice(["batch,", "batch.", "batch [7],"]))
        lines += [line + rng.choice(["", ", "]), rng.randbytes(20).hex(" ")]
    log = result("logs", saved(lines))
    assert (log["peak_running"], log["usual_running"]) == (max(batches), median_low(batches))
    assert (log["decode_lines"], log["eager_lines"]) == (600, sum(n > 16 for n in batches))
    assert len(log["timeline"]) <= 240 and {s["tokens_per_s"] for s in log["timeline"]} == {100}


@pytest.mark.parametrize("seed", range(3))
def test_damaged_lines_never_raise(printed, saved, seed):
    rng, lines = random.Random(seed), []
    pieces = [*"0123456789[](){}'\":,.=- \\", "\x1b", "99999999999999", "nan", "True", "\u0663"]
    for _ in range(600):
        line = list(rng.choice([*BUSY, *CRASH[1:3]]))
        for _ in range(3):
            line[rng.randrange(len(line))] = rng.choice(pieces)
        lines.append("".join(line))
    assert "Traffic" in printed("logs", saved([*lines, decode(1)]))


def test_printed_arguments_are_read_as_data():
    text = (
        "a='x, y)', b=C(d=[1, 2]), e=<Mode.ON: 3>, f=__import__('os').abort(), g={'h': 1}, cut='a"
    )
    assert parse_arguments(text) == {
        "a": "x, y)", "b": "C(d=[1, 2])", "e": "<Mode.ON: 3>", "f": "__import__('os').abort()",
        "g": {"h": 1},
    }  # fmt: skip


def test_keys_and_control_codes_do_not_reach_the_terminal(printed, saved):
    error = "ValueError: \x07 key topsecret99, HF_TOKEN=abcdef, --api-key other-key, sk-" + "x" * 20
    text = printed("logs", saved([*start_up(api_key="topsecret99"), CRASH[0], error]), status=1)
    assert "\\x07 key [hidden], HF_TOKEN=[hidden], --api-key [hidden], [hidden]" in text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not a server's log: it is empty"),
        (b"Dear diary,\n", "is not a server's log"),
        (random.Random(0).randbytes(5000), "is not a server's log"),
        (b'{"completed": 5}\n', "`redline report` reads"),
        (b"PK\x03\x04....", "is a zip file"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_log_is_called_so(printed, saved, content, cause):
    assert cause in printed("logs", saved(content), status=2)


def test_a_cut_gzip_is_read_as_far_as_it_goes(result, saved):
    data = gzip.compress("\n".join(decode(1, n) for n in range(2000)).encode())
    log = result("logs", saved(data[: len(data) // 2]))
    assert 500 < log["decode_lines"] < 2000 and codes(log) == ["damaged-file"]


def test_neither_lines_nor_restarts_take_memory():
    log, held = LogReader(), []
    tracemalloc.start()
    for second in range(2400):
        for line in [*start_up()[:1] * (second % 10 == 0), decode(second % 10, 20 * second)]:
            log.feed(line)
        held += [tracemalloc.get_traced_memory()[0]] * (second % 1200 == 1199)
    tracemalloc.stop()
    assert log.traffic.decode_lines == 2400 and held[1] < 1.3 * held[0]


def test_following_outlasts_a_rotation_and_ends_with_the_summary(saved):
    path = saved([*start_up(), decode(2)])
    command = [sys.executable, "-m", "redline", "logs", str(path), "--follow", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as tail:
        try:
            assert "2 running" in tail.stderr.readline()
            path.rename(path.with_suffix(".1"))
            saved([decode(7)])
            assert "7 running" in tail.stderr.readline()
        finally:
            tail.send_signal(signal.SIGTERM)
        assert json.load(tail.stdout)["decode_lines"] == 2


def test_a_reader_that_leaves_early_causes_no_traceback(saved):
    command = [sys.executable, "-m", "redline", "logs", str(saved(BUSY))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as logs:
        logs.stdout.close()
        assert (logs.stderr.read(), logs.wait()) == (b"", 0)


@pytest.mark.slow
def test_a_gigabyte_on_standard_input_takes_constant_memory():
    code = (
        "import re, sys; from redline.cli.main import main; main(['logs', '-', '--json']); "
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1], file=sys.stderr)"
    )
    block = "".join(f"{decode(1 + n % 300, n, rate=n)}\n" for n in range(8000)).encode()

    def peak_kib(blocks):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", code], **pipes) as reader:
            for index in range(blocks):
                reader.stdin.write(block.replace(b"[2026", b"[%d" % (2026 + index)))
            reader.stdin.write(b"x" * 100_000 * blocks)  # a line without an end
            out, peak = reader.communicate()
        assert json.loads(out)["decode_lines"] == 8000 * blocks
        return int(peak)

    small, large = peak_kib(1), peak_kib(10**9 // len(block) + 1)
    print(f"peak KiB: {small} for 1 MB, {large} for 1 GB")
    assert large < small + 10_000


def test_every_key_of_a_printed_list_is_hidden_in_a_later_error(printed, saved):
    lines = [
        "[00:00:00] server_args=ServerArgs(api_key=['alice-key', 'bobby-key'], tp_size=1)",
        "[00:00:01] Watchdog timeout while serving alice-key and bobby-key",
    ]
    shown = printed("logs", saved(lines), status=1) + printed("explain", saved(lines), "--all")
    assert "serving [hidden] and [hidden]" in shown
    assert "alice" not in shown and "bobby" not in shown


@pytest.mark.parametrize(("ranks", "sizes"), [(1, [64, 128]), (2, [64, 72, 80, 90, 100])])
def test_redlines_buckets_are_finer_under_tensor_parallelism(result, saved, ranks, sizes):
    lines = [arguments(oea_baseline=0, tp_size=ranks, cuda_graph_max_bs=96), decode(1)]
    buckets = result("logs", saved(lines))["graph_buckets"]
    assert [bucket["size"] for bucket in buckets] == [1, 2, 4, 8, 16, 32, *sizes]
