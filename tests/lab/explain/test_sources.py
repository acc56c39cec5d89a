import json
import random
import shlex
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from redline.cli.main import main
from redline.lab.explain.shell import read_commands
from redline.spec.errors import SettingError
from tests.api.served import Served
from tests.lab.log_lines import QWEN, arguments, start_up

SCRIPT = """#!/bin/bash
# It's from a run with max_total_num_tokens=5: python -m sglang.launch_server --tp 1
MODEL="${{1:-owner/model}}"
export HF_TOKEN=hunter2-hunter2
KEY=$(touch {mark}); `touch {mark}`
touch {mark}
cat > notes <<'END'
don't run redline serve
END
ARGS=(--tp 4  # all of them
      --mem-frac=0.9)
ARGS+=(--api-key "hunter2 again")
NCCL_P2P_DISABLE=1 nohup python3 -m sglang.launch_server --model "$MODEL" "${{ARGS[@]}}" \\
    --port $(touch {mark}) --chat-template $HF_TOKEN "$@" > log 2>&1 &
echo started sglang serve
"""
UNIT = """[Service]
Environment="NCCL_P2P_DISABLE=1" RANKS=4 "HF_TOKEN=hunter2 hunter2"
ExecStartPre=/usr/bin/touch {mark}
ExecStart=/bin/false
ExecStart=
ExecStart=-/bin/bash -c 'touch {mark}; exec /opt/bin/sglang serve --model-path owner/model \\
# a comment
    --tp-size ${{RANKS}} --mem-fraction-static 0.9 --api-key=hunter2'
"""
DOCKER = """docker run --gpus all -e HF_TOKEN=hunter2 -e NCCL_P2P_DISABLE=1 --name sglang image \\
  bash -c "touch {mark} && python -m sglang.launch_server --model owner/model \\
  --tensor-parallel-size 4 --mem-fraction-static .9 --api-key hunter2"
"""


def names(changes):
    return [change["name"] for change in changes]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [SCRIPT, UNIT, DOCKER], ids=["script", "unit", "docker"])
def test_a_file_is_read_but_never_run_and_its_keys_are_hidden(
    printed, saved, tmp_path, text, encoding
):
    text = text.format(mark=tmp_path / "ran").replace("\n", "\n" if encoding == "utf-8" else "\r\n")
    words = "explain", saved(text.encode(encoding), "launch"), "--gpu", "h100", "--all"
    shown = printed(*words, "--json")
    explanation = json.loads(shown)
    given = {n: one["requested"] for n, one in explanation["settings"].items() if one["requested"]}
    wanted = {"model_path": "owner/model", "tp_size": 4, "mem_fraction_static": 0.9}
    assert given.items() >= (wanted | {"api_key": "[hidden]"}).items()
    assert explanation["environment"]["NCCL_P2P_DISABLE"] == "1"
    assert "hunter2" not in shown + printed(*words) and not (tmp_path / "ran").exists()


def test_words_are_those_that_bash_would_pass():
    rng = random.Random(0)
    pieces = ["a", "'b c'", '"d $X"', "$X.", "${X}", '"${L[@]}"', "${U:-e}", "\\ ", '"\\""', "''"]
    pieces += ["${X:+f}", "--g=", " ", " ", " \\\n ", "${E}", "${U:-$X}", "'$X'", '"#"']
    lines = ["X='1 2'; E=; L=(p 'q r')"]
    lines += [f"show z {''.join(rng.choices(pieces, k=6))} z" for _ in range(200)]
    script = "\n".join(lines)
    show = "show() { printf '<%s>' \"$@\"; echo; }\n"
    said = subprocess.check_output(["bash", "-c", show + script], text=True, env={})
    read = ["".join(f"<{word}>" for word in one.words[1:]) for one in read_commands(script)]
    assert read == said.splitlines()


def test_any_text_is_read_or_refused_with_a_cause():
    rng, read = random.Random(1), 0
    pieces = [*"$(){}'\"`\\;&|<>#= \n", "<<", "A", "A=", "${A:-", "export ", "A+=("]
    for _ in range(3000):
        try:
            read += len(list(read_commands("".join(rng.choices(pieces, k=8)))))
        except SettingError as error:
            assert "never closed" in str(error)
    assert read > 500


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Dear diary,\n", "neither a server's log nor a script"),
        ("\nredline serve 'model\n", "the ' on line 2 is never closed"),
        ("A=sglang\n" + "A=$A$A\n" * 40, "expand to more than 4 MiB"),
        (("x" * 1000 + "\n") * 1100, "limit is 1 MiB"),
        ("Decode batch. #running-req: 1\n", "lacks the lines of start-up"),
    ],
    ids=range(5),
)
def test_a_file_without_settings_is_refused_with_the_cause(printed, saved, content, cause):
    assert cause in printed("explain", saved(content), status=2)


def test_a_number_chooses_among_starts_and_launches(result, saved):
    log = saved([*start_up(8), *start_up(16)])
    script = saved([f"sglang serve m --max-running-requests {n} &" for n in (8, 16)], "both.sh")
    for path in log, script:
        (change,) = result("diff", f"{path}#1", path, "--gpu", "h100")["asked"]
        assert (change["name"], change["a"], change["b"]) == ("max_running_requests", 8, 16)


def test_our_log_gives_the_servers_own_reasons(result, saved):
    lines = [
        "[2026-03-01 00:00:00] server_args={'oea_baseline': 0, 'max_running_requests': 9}",
        "[2026-03-01 00:00:00] --max-running-requests is 9, not 32: state: too little",
        "[2026-03-01 00:00:00] --attention-backend fa3 has no effect: there is one kernel",
    ]
    settings = result("explain", saved(lines))["settings"]
    assert [tuple(one.values())[:4] for one in settings.values() if not one["inferred"]] == [
        (9, 32, "limited", "state: too little"),
        (None, "fa3", "ignored", "there is one kernel"),
        (0, None, "default", ""),
    ]


def test_our_own_command_is_resolved_as_the_plan_is(configs, result):
    flags = [str(configs["qwen"]), "--max-running", "4096", "--page-size", "1"]
    explained = result("explain", shlex.join(["redline", "serve", *flags]), "--gpu", "h200")
    for name, planned in result("plan", *flags, "--gpu", "h200")["settings"].items():
        assert explained["settings"][name].items() >= planned.items()
    assert [one["code"] for one in explained["findings"]] == ["limited", "no-effect"]


@pytest.fixture
def log_of(configs, result, saved):
    """Makes the log that a server with these flags would start with."""

    def write(model, flags, file="server.log"):
        planned = result("plan", configs[model], *flags.split())["settings"]
        return saved([arguments(**{name: one["value"] for name, one in planned.items()})], file)

    return write


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("qwen", "--gpu h200 --tp 4 --attn-dp-size 2", "tp_size"),
        ("qwen", "--gpu h200 --tp 2 --dp 2", "tp_size dp_size"),
        ("qwen", "--gpu h200 --hicache-storage-backend file", "hicache_storage_backend"),
        ("small", "--device cpu --schedule-policy priority", "schedule_policy"),
    ],
)
def test_our_log_credits_the_user_only_with_what_was_given(result, log_of, model, flags, expected):
    logged = result("explain", log_of(model, flags))["settings"]
    given = {name for name, one in logged.items() if one["source"] == "user"}
    assert given == {"model_path", *expected.split()}


def test_the_sizes_of_the_lower_tiers_follow_from_what_was_asked(result, log_of):
    flags = "--device cpu --max-total-tokens 4096"
    with_disk = log_of("small", f"{flags} --hicache-storage-backend file", "disk.log")
    changes = result("diff", log_of("small", flags), with_disk)
    assert names(changes["asked"]) == ["hicache_storage_backend"]
    assert {"hicache_size", "hicache_storage_size"} <= set(names(changes["followed"]))


@pytest.mark.parametrize(
    ("flags", "cause"), [("--tp 3", "cannot divide"), ("--bogus", "unknown flag"), ("", "not fit")]
)
def test_a_command_that_we_would_refuse_is_a_finding(configs, printed, flags, cause):
    command = f"redline serve {configs['qwen']} {flags}"
    assert cause in printed("explain", command, "--gpu", "rtx-5090", status=1)


@pytest.mark.parametrize("model", ["qwen", "absent"])
def test_what_we_would_ignore_or_refuse_is_known_without_the_model(configs, result, printed, model):
    serve = f"redline serve {configs.get(model, '/no/model')} --num-continuous-decode-steps 16"
    variables = "SGLANG_ENABLE_JIT_DEEPGEMM=1 SGLANG_ENABLE_SPEC_V2=1 SGLANG_TORCH_PROFILER_DIR=/p"
    explained = result("explain", f"{variables} {serve}", "--gpu", "h200")
    assert explained["settings"]["profile_dir"]["value"] == "/p"
    assert [one["message"].partition(" has no effect")[0] for one in explained["findings"]] == [
        "SGLANG_ENABLE_JIT_DEEPGEMM",
        "--num-continuous-decode-steps 16",
    ]
    forced = f"SGLANG_SIMULATE_ACC_LEN=3 {serve}"
    assert "never forced" in printed("explain", forced, "--gpu", "h200", status=1)


def test_a_diff_of_commands_parts_the_asked_from_what_follows(configs, result):
    serve = f"redline serve {configs['qwen']}"
    diff = result("diff", serve, f"{serve} --kv-cache-dtype fp8 --port 1", "--gpu", "h200")
    assert (names(diff["asked"]), names(diff["followed"])) == (
        ["kv_cache_dtype"],
        ["max_total_tokens"],
    )
    assert names(diff["incidental"]) == ["port"]


@pytest.mark.parametrize("cause", [{"mamba_full_memory_ratio": 2.0}, {"mem_fraction_static": 0.9}])
def test_a_diff_of_logs_finds_the_cause(result, saved, cause):
    a = saved(start_up(26, 900000, 132, **QWEN), "a.log")
    b = saved(start_up(34, 700000, 170, **QWEN | cause | {"random_seed": 2}), "b.log")
    diff = result("diff", a, b)
    assert names(diff["asked"]) == list(cause)
    assert names(diff["followed"]) == ["max_running_requests", "max_total_tokens"]


def test_a_log_does_not_differ_from_the_command_that_made_it(result, saved):
    log = saved(start_up(32, tp_size=2, mem_fraction_static=0.8, attention_backend="fa3"))
    command = "sglang serve --model owner/model --tp 2 --mem-fraction-static 0.8 --max-running 32"
    diff = result("diff", command, log, "--gpu", "h100")
    assert diff["asked"] == diff["followed"] == diff["unexplained"] == []


def test_a_live_sglang_is_asked_for_the_limit_in_effect(result):
    state = {"effective_max_running_requests_per_dp": 26}
    info = QWEN | {
        "model_path": "/m",
        "version": "0.5.12",
        "api_key": "k",
        "internal_states": [state],
    }
    pages = {"/get_server_info": info, "/get_model_info": {"model_type": "qwen3_5_moe"}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200 if self.path in pages else 404)
            self.end_headers()
            self.wfile.write(json.dumps(pages.get(self.path)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = result("explain", f"127.0.0.1:{server.server_port}")["settings"]
        server.shutdown()
    running = settings["max_running_requests"]
    assert (running["requested"], running["value"]) == (48, 26) and "slots" in running["reason"]
    assert settings["api_key"]["value"] == "[hidden]"


@pytest.mark.slow
def test_our_server_its_log_and_its_plan_agree(configs, result, saved):
    flags = [configs["small"], "--load-format", "dummy", "--skip-tokenizer-init", "--page-size", 1]
    flags += ["--max-total-tokens", 1000, "--max-running-requests", 48, "--decode-log-interval", 1]
    with Served(*flags) as server:
        sampling = {"max_new_tokens": 9, "ignore_eos": True}
        server.http.post("/generate", json={"input_ids": [1, 2], "sampling_params": sampling})
        live = result("explain", server.url)["settings"]
        assert result("diff", server.url, saved(server.log))["asked"] == []
    server.wait()
    log, plan = saved(server.log), result("plan", *flags)
    for name in "max_total_tokens", "max_running_requests", "context_length", "page_size":
        assert live[name].items() >= plan["settings"][name].items()
        assert result("explain", log)["settings"][name] == live[name]
    summary = result("logs", log)
    assert (summary["engine"], summary["starts"][0]["ending"]) == ("redline", "stopped")
    assert summary["peak_running"] == 1 and summary["decode_lines"] >= 8


@pytest.mark.parametrize("program", ["redline serve", "sglang serve", "vllm serve"])
@pytest.mark.parametrize(
    "keys", ["--api-key $ONE --api-key $TWO", "--api-key $ONE $TWO", "--api $BOTH"]
)
def test_several_keys_are_hidden_also_in_the_variables_that_hold_them(program, keys, saved, capsys):
    variables = 'export ONE=alice-key TWO=bobby-key\nexport BOTH="$ONE $TWO"'
    script = saved(f"#!/bin/sh\n{variables}\n{program} --model-path m {keys}\n", "start.sh")
    main(["explain", str(script), "--gpu", "h100", "--json"])
    shown = "".join(capsys.readouterr())
    assert '"ONE": "[hidden]"' in shown
    assert "alice" not in shown and "bobby" not in shown
