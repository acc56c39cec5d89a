"""SGLang's launch lines, variables and config files."""

import random
import re

import pytest

from redline.bench_serving import _with_defaults
from redline.cli.flags import parse_settings
from redline.spec.errors import SettingError
from redline.spec.hardware import Hardware
from redline.spec.model_config import read_shape
from redline.spec.settings.declaration import flag
from redline.spec.settings.foreign import FLAGS, VARIABLES, read_variables
from redline.spec.settings.resolve import resolve
from redline.spec.settings.spellings import NAMES
from redline.spec.settings.table import TABLE

OLDER = """--tp 1 --ep 1 --trust-remote-code --mem-fraction-static 0.8 --attention-backend fa3
    --nsa-decode-backend trtllm --cuda-graph-max-bs 8 --cuda-graph-bs 1 2 4 --disable-cuda-graph
    --speculative-algo EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 3 --mamba-scheduler-strategy extra_buffer
    --reasoning-parser qwen3 --tool-call-parser qwen25 --num-continuous-decode-steps 4
    --schedule-policy fcfs"""
NEWER = """--attn-dp-size 1 --dsa-decode-backend trtllm --cuda-graph-max-bs-decode 8
    --cuda-graph-max-bs-prefill 64 --disable-decode-cuda-graph --disable-prefill-cuda-graph
    --mamba-radix-cache-strategy extra_buffer --flashinfer-allreduce-fusion-backend auto"""
CONFIG = "model-path: a/b\nport: 8\nserved_model_name: 1.10\ndisable-radix-cache: true\n"
CONFIGURED = {
    "model_path": "a/b",
    "port": 8,
    "served_model_name": "1.10",
    "disable_radix_cache": True,
}


def parse(line, *more):
    return parse_settings([*line.split(), *map(str, more)], "redline serve")


@pytest.fixture
def settle(tiny_model):
    shape = read_shape(tiny_model("qwen3_5_moe"))
    return lambda line, **variables: resolve(
        read_variables(variables) | parse(line), shape, Hardware(2**34, ())
    )[0]


def ignored(settings):
    return {name for name, entry in settings.explain().items() if entry["source"] == "ignored"}


def test_a_line_for_each_release_starts_and_says_what_has_no_effect(settle):
    older, newer = settle(OLDER), settle(NEWER)
    assert (older.speculative_algorithm, older.tool_call_parser) == ("NEXTN", "qwen")
    assert ignored(older) == {
        *("trust_remote_code", "attention_backend", "nsa_decode_backend", "cuda_graph_max_bs"),
        *("cuda_graph_bs", "mamba_scheduler_strategy", "num_continuous_decode_steps"),
    }
    assert any(
        "--num-continuous-decode-steps 4 has no effect: scheduling already overlaps" in line
        for line in older.differences()
    )
    assert newer.disable_cuda_graph and len(newer.differences()) == 5


def test_every_flag_and_variable_of_the_protocol_is_known(shared_configs):
    text = (shared_configs.parent / "protocol.md").read_text()
    section = text[text.index("| Flag, aliases") : text.index("## d.")]
    names = {name.replace("-", "_") for name in re.findall(r"`--([a-z0-9-]+)`", section)}
    variables = set(re.findall(r"SGLANG_\w+", section))
    assert len(names) > 70 and names <= set(NAMES) and variables <= set(VARIABLES)


def test_each_of_the_other_engines_flags_is_reported_or_stops_the_launch(settle):
    assert not set(FLAGS) & {alias for name in TABLE for alias in (name, *TABLE[name].aliases)}
    lines = {
        name: flag(name, not entry.in_effect) if entry.takes == "nothing" else f"{flag(name)} 7"
        for name, entry in FLAGS.items()
    }
    for name in filter(lambda name: FLAGS[name].stops, FLAGS):
        with pytest.raises(SettingError, match=f"{lines[name].split()[0]}.* is not supported: ."):
            parse(lines.pop(name))
    assert ignored(settle(" ".join(lines.values()))) == set(lines)


def test_a_prefix_means_its_flag_or_is_refused_as_ambiguous():
    rng = random.Random(0)
    switches = [
        name for name, entry in FLAGS.items() if entry.takes == "nothing" and not entry.stops
    ]
    for name in rng.sample(switches, 20):
        start = name[: rng.randint(len(name) - 3, len(name))]
        if len({main for alias, main in NAMES.items() if alias.startswith(start)}) == 1:
            assert parse(flag(start))[name] is True
    assert parse("--cuda-graph 8 --tensor 1") == {"cuda_graph_max_bs": 8, "tp_size": 1}
    with pytest.raises(SettingError, match=r"--hicache is ambiguous: .*--hicache-ratio, "):
        parse("--hicache=1")
    with pytest.raises(SettingError, match=r"did you mean --attention-backend\?"):
        parse("--atention-backend fa3")


@pytest.mark.parametrize(
    ("line", "steps", "unheeded"),
    [
        ("NGRAM --speculative-num-draft-tokens 5", 4, set()),
        (
            "NEXTN --speculative-num-steps 2 --speculative-num-draft-tokens 8",
            2,
            {"speculative_num_draft_tokens"},
        ),
        ("EAGLE3", 8, {"speculative_algorithm"}),
        ("none --speculative-num-steps 2", 0, {"speculative_num_steps"}),
    ],
)
def test_speculations_flags_agree(settle, line, steps, unheeded):
    settings = settle(f"--speculative-algorithm {line}")
    assert (settings.speculative_num_steps, ignored(settings)) == (steps, unheeded)


def test_variables_are_reported_without_their_secrets(settle):
    variables = {"SGLANG_ENABLE_SPEC_V2": "True", "SGLANG_SET_CPU_AFFINITY": "1", "HOME": "/"}
    settings = settle("", **variables, SGLANG_KEY="sesame", SGLANG_TORCH_PROFILER_DIR="traces")
    assert ignored(settings) == {"SGLANG_SET_CPU_AFFINITY", "SGLANG_KEY"}
    assert settings.profile_dir == "traces" and "sesame" not in str(settings.explain())
    with pytest.raises(SettingError, match="SGLANG_SIMULATE_ACC_LEN other than -1"):
        settle("", SGLANG_SIMULATE_ACC_LEN="3")


def test_no_message_repeats_the_key(settle, tmp_path):
    settings = settle("--api-key sesame")
    assert "sesame" not in f"{settings} {settings.explain()}"
    (tmp_path / "broken").write_text('api-key: "sesame\n')
    for line in "--api-key sesameé", "--api-kye=sesame", f"--config {tmp_path}/broken":
        with pytest.raises(SettingError) as refusal:
            parse(line)
        assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    path = tmp_path / "server.yaml"
    path.write_text(f"---\n# é\n{CONFIG}revision:\n", encoding, newline="\r\n")
    assert parse("--config", path) == CONFIGURED
    assert parse("c/d --port 9 --conf", path) == CONFIGURED | {"model_path": "c/d", "port": 9}


def test_a_config_file_takes_lists_mappings_and_quoted_numbers(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text(
        "tp-size: '1'\ncuda-graph-bs: [1, 2]\njson-model-override-args: {a: [1]}\nenable-lora: no"
    )
    assert parse("--config", path) == {
        "tp_size": 1,
        "cuda_graph_bs": "1 2",
        "json_model_override_args": '{"a": [1]}',
        "enable_lora": False,
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("port: 1\nprot: 2", "line 2: unknown setting 'prot'; did you mean port"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("port: many", "line 1: --port must be an integer"),
        ("mem-fraction-static: NaN", "line 1: --mem-fraction-static must be a number"),
        ("sleep-on-idle: perhaps", "line 1: --sleep-on-idle must be True or False"),
        ("--port 1", "lines like"),
        ("port: 1\n\thost: a", "line 2: not valid YAML"),
        ("lora-paths: [a]", "LoRA"),
        ("a: " + "[" * 5000, "nested"),
        ("a: &a [1]\nb: [*a, *a]", "single value"),
        ('port: 1\njson-model-override-args: {a: !!int ""}', "line 2: .* its YAML tag"),
        ("json-model-override-args: {a: !!bool perhaps}", "line 1: .* its YAML tag"),
        ("port: \0", "not text"),
        ("#" * 2**21, "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_config_file_is_named_with_its_line(tmp_path, text, cause):
    if text:
        (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(SettingError, match=f"--config .*bad.yaml: .*{cause}"):
        parse("--config", tmp_path / "bad.yaml")


def test_bench_serving_keeps_sglangs_defaults_and_back_ends():
    words = " ".join(_with_defaults(["--backend", "redline-oai", "--num-prompts", "4"]))
    assert "--random-range-ratio 0" in words and words.endswith(
        "--num-prompts 4 --backend sglang-oai"
    )
    assert "--random-range-ratio" not in _with_defaults(["--dataset-path", "chats.json"])


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--api-key a m", "a"),
        ("--api-key=a m --api-key b", "ab"),
        ("m --api-key a b --port 1", "ab"),
        ("--api-key=a b --api-key c --model-path m", "abc"),
    ],
)
def test_the_words_after_a_key_are_keys_unless_one_must_be_the_model(line, keys):
    given = parse(line)
    assert (given["model_path"], given["api_key"]) == ("m", tuple(keys))


def test_a_stray_word_beside_keys_is_not_repeated():
    with pytest.raises(SettingError, match="unexpected argument") as refusal:
        parse("m --api-key a --port 1 sesame")
    assert "sesame" not in str(refusal.value)
