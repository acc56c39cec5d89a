import builtins
import errno
import json
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from redline.checkpoint import writer
from redline.cli.quantize import main
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.model_config import read_shape
from tests.checkpoint.folders import read_config, read_tensors, rewrite


@pytest.fixture(scope="module")
def source(tiny_model, tmp_path_factory):
    """Has a dense layer and a layer of experts."""
    mlp = "model.layers.0.mlp."
    tensors = {n: t for n, t in read_tensors(tiny_model("qwen3_moe")).items() if mlp not in n}
    tensors |= {n: t for n, t in read_tensors(tiny_model("llama")).items() if mlp in n}
    out = tmp_path_factory.mktemp("source") / "m"
    return rewrite(tiny_model("qwen3_moe"), out, tensors, mlp_only_layers=[0])


def run(source, out, flags):
    assert main([str(source), str(out), *flags.split()]) == 0
    return out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--format fp8", ("fp8", "fp8", "fp8")),
        ("--format fp8 --layers experts", ("bf16", "bf16", "fp8")),
        ("--format nvfp4", ("bf16", "nvfp4", "nvfp4")),
        ("--format NVFP4 --layers all", ("nvfp4", "nvfp4", "nvfp4")),
        ("--format nvfp4 --layout compressed-tensors", ("bf16", "nvfp4", "nvfp4")),
    ],
)
def test_the_config_and_the_tensors_agree_with_the_flags(source, tmp_path, flags, expected):
    out = run(source, tmp_path / "new" / "out", flags)
    shape, tensors = read_shape(out), read_tensors(out)
    assert (shape.attention_format, shape.mlp_format, shape.expert_format) == expected
    dtypes = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "nvfp4": torch.uint8}
    modules = ("0.self_attn.o_proj", "0.mlp.down_proj", "1.mlp.experts.7.gate_proj")
    for module, format in zip(modules, expected, strict=True):
        name = f"model.layers.{module}.weight"
        assert tensors.get(name, tensors.get(f"{name}_packed")).dtype == dtypes[format]
    for name, tensor in read_tensors(source).items():
        if "_proj" not in name:
            assert torch.equal(tensors[name], tensor)


def test_json_describes_what_was_written(source, tmp_path, capsys):
    run(source, tmp_path, "--format nvfp4 --json")
    result = json.loads(capsys.readouterr().out)
    assert (result["layout"], result["quantized_matrices"]) == ("modelopt", 3 + 8 * 3)
    written = sum(tensor.nbytes for tensor in read_tensors(tmp_path).values())
    assert result["weight_bytes"] == written < result["source_bytes"]
    assert result["format_version"] == read_config(tmp_path)["redline"]["format_version"] == 1


def test_the_tokenizer_is_copied_and_the_weights_are_as_readable_as_it(source, tmp_path):
    out = run(source, tmp_path / "out", "--format fp8")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_skipped_tensors_of_any_type_are_copied_as_they_are(tiny_model, tmp_path):
    names = "float64 bool int8 int16 uint16 uint32 uint64 float8_e5m2 complex64"
    values = torch.tensor([[3, 0, -2], [1, 0, 5]])
    extra = {f"mtp.{name}": values.to(getattr(torch, name)) for name in names.split()}
    extra |= {"mtp.flag": torch.tensor(True), "mtp.empty": torch.ones(0, 3).double()}
    folder = tiny_model("qwen3_5_moe")
    source = rewrite(folder, tmp_path / "m", read_tensors(folder) | extra)
    written = read_tensors(run(source, tmp_path / "out", "--format fp8"))
    for name, tensor in extra.items():
        assert (written[name].dtype, written[name].tolist()) == (tensor.dtype, tensor.tolist())

    odd = {"mtp.odd": values.to(torch.float8_e4m3fnuz)}
    source = rewrite(folder, tmp_path / "odd", read_tensors(folder) | odd)
    with pytest.raises(CheckpointError, match=r"mtp\.odd has type F8_E4M3FNUZ"):
        run(source, tmp_path / "none", "--format fp8")
    assert not (tmp_path / "none").exists()


def test_named_chat_templates_are_copied(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    template = "additional_chat_templates/tool_use.jinja"
    (folder / template).parent.mkdir()
    (folder / template).write_text("{{ messages }}")
    out = run(folder, tmp_path / "out", "--format fp8")
    assert (out / template).read_text() == "{{ messages }}"


def test_projections_that_engines_fuse_share_a_global_scale(source, tmp_path):
    tensors = read_tensors(run(source, tmp_path, "--format nvfp4 --layers all"))

    def scales(*modules):
        return {float(tensors[f"model.layers.1.{m}_proj.weight_scale_2"]) for m in modules}

    assert len(scales("self_attn.q", "self_attn.k", "self_attn.v")) == 1
    assert len(scales("mlp.experts.0.gate", "mlp.experts.0.up")) == 1
    assert len(scales(*(f"mlp.experts.{expert}.gate" for expert in range(8)))) > 1


def test_modelopt_derives_our_config_entry_from_our_quant_config(source, tmp_path):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    out = run(source, tmp_path, "--format nvfp4")
    derived = convert_hf_quant_config_format(json.loads((out / "hf_quant_config.json").read_text()))
    assert derived == read_config(out)["quantization_config"]


def test_transformers_loads_the_compressed_tensors_layout(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    from tests.checkpoint.libraries import decode_modules

    out = run(tiny_model("llama"), tmp_path, "--format nvfp4 --layout compressed-tensors")
    unpacked = CompressedTensorsConfig(run_compressed=False)
    model = AutoModelForCausalLM.from_pretrained(out, quantization_config=unpacked)
    for name, expected in decode_modules(read_tensors(out)).items():
        torch.testing.assert_close(model.get_parameter(name).float(), expected, rtol=0.01, atol=0)


def test_nothing_is_overwritten(source, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", source):
        with pytest.raises(CheckpointError, match=r"not empty|Not a directory"):
            run(source, out, "--format fp8")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), CheckpointError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_run_leaves_nothing(source, tmp_path, monkeypatch, fault, raised):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        assert not list(tmp_path.rglob("config.json"))  # as a killed run would leave it
        raise fault

    monkeypatch.setattr(writer, "save_file", fail)
    with pytest.raises(raised):
        run(source, tmp_path / "out", "--format fp8")
    assert not list(tmp_path.iterdir())


def test_ctrl_c_that_an_import_swallows_still_stops_the_run(source, tmp_path, monkeypatch):
    def importing(name, *arguments, real=builtins.__import__, **options):
        if name == "redline.checkpoint.quantize":
            with suppress(KeyboardInterrupt):  # as torch does while it imports NumPy
                signal.raise_signal(signal.SIGINT)
        return real(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", importing)
    with pytest.raises(KeyboardInterrupt):
        run(source, tmp_path / "out", "--format fp8")
    assert not list(tmp_path.iterdir())


STALLED = """
import sys, time
from redline.checkpoint import writer
from redline.cli.main import main
def stall(tensors, path, metadata, save=writer.save_file):
    save(tensors, path, metadata)
    print("writing", flush=True)
    time.sleep(600)
writer.save_file = stall
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 130), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow)],
)
def test_a_run_blocks_another_only_while_it_lives(source, tmp_path, number, status):
    out = tmp_path / "out"
    command = [sys.executable, "-c", STALLED, "quantize", source, out, "--format", "fp8"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"writing\n"
            with pytest.raises(CheckpointError, match="another `redline quantize` is writing"):
                run(source, out, "--format fp8")
            assert (out / "incomplete" / "shard-0").exists()
        finally:
            first.send_signal(number)
        assert (first.stdout.read(), first.wait()) == (b"", status)
    assert out.exists() == (number == signal.SIGKILL)
    assert read_shape(run(source, out, "--format fp8")).expert_format == "fp8"
    assert not (out / "incomplete").exists()


def test_weights_that_are_not_finite_are_named(source, tmp_path):
    tensors = read_tensors(source)
    tensors["model.layers.1.mlp.experts.3.up_proj.weight"][5, 5] = torch.nan
    with pytest.raises(CheckpointError, match=r"experts\.3\.up_proj"):
        run(rewrite(source, tmp_path / "bad", tensors), tmp_path / "out", "--format nvfp4")


def test_impossible_requests_are_refused(source, tiny_model, tmp_path):
    with pytest.raises(SettingError, match="--layout"):
        run(source, tmp_path / "out", "--format fp8 --layout modelopt")
    with pytest.raises(CheckpointError, match="has no experts"):
        run(tiny_model("llama"), tmp_path / "out", "--format fp8 --layers experts")
    with pytest.raises(CheckpointError, match="already quantized"):
        run(run(source, tmp_path / "fp8", "--format fp8"), tmp_path / "out", "--format nvfp4")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("format", "limit"), [("fp8", 0.05), ("nvfp4", 0.5)])
def test_real_smollm_keeps_its_predictions(smollm, tmp_path, format, limit):
    from tokenizers import Tokenizer

    from tests.models.scoring import logprobs

    text = "The tide came in slowly, and by noon the boats in the harbour were afloat again."
    prompt = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids
    exact = logprobs(smollm, prompt)
    rounded = logprobs(run(smollm, tmp_path, f"--format {format} --layers all"), prompt)
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < limit


def test_a_tokenizer_that_is_a_git_lfs_pointer_is_not_copied(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is a Git LFS pointer"):
        main([str(folder), str(tmp_path / "out"), "--format", "fp8"])
    assert not (tmp_path / "out").exists()
