import shutil

import pytest

from redline.engine import launch
from redline.engine.launch import prepare
from redline.engine.probe import cgroup_headroom, probe_hardware
from redline.spec.errors import CheckpointError, SettingError


def test_overrides_reach_the_shape_and_the_settings(tiny_model):
    folder = tiny_model("qwen3_moe")
    prepared = prepare(
        {"model": folder, "json_model_override_args": {"max_position_embeddings": 99}}
    )
    assert (prepared.folder, prepared.shape.family) == (folder, "qwen3_moe")
    assert prepared.settings.context_length == 99
    assert prepared.settings.served_model_name == str(folder)


def test_dummy_weights_need_only_the_config(tiny_model, tmp_path):
    shutil.copy(tiny_model("qwen3_moe") / "config.json", tmp_path)
    prepared = prepare({"model": tmp_path, "load_format": "dummy", "quantization": "fp8"})
    assert prepared.shape.expert_format == "fp8"
    with pytest.raises(CheckpointError, match="safetensors"):
        prepare({"model": tmp_path})


def test_a_bad_setting_is_found_before_the_weights_are_fetched(tiny_model, monkeypatch):
    def locate(model, *, weights, revision):
        assert not weights
        return tiny_model("llama")

    monkeypatch.setattr(launch, "locate", locate)
    with pytest.raises(SettingError, match="not quantized"):
        prepare({"model": "some/model", "quantization": "fp8"})


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/service/worker",
            {
                "service/worker/memory.max": "max",
                "service/memory.max": "1000",
                "service/memory.current": "700",
                "service/memory.stat": "anon 500\nactive_file 50\ninactive_file 150",
            },
        ),
        (
            "5:cpu:/\n4:memory:/not/mounted/here",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "700",
                "memory/memory.stat": "total_rss 500\ntotal_inactive_file 200",
            },
        ),
    ],
)
def test_a_container_limit_counts_without_reclaimable_files(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_headroom(tmp_path)) == [500]


def test_the_probe_agrees_with_torch(device):
    import torch

    hardware = probe_hardware(gpus=device == "cuda")
    assert len(hardware.gpus) == (torch.cuda.device_count() if device == "cuda" else 0)
    if device == "cuda":
        assert hardware.gpu_obstacle(0) is None
        free, _ = torch.cuda.mem_get_info(0)
        gpu = probe_hardware(gpus=True).gpus[0]
        assert gpu.name == torch.cuda.get_device_name(0)
        assert gpu.capability == torch.cuda.get_device_capability(0)
        assert gpu.free_memory == pytest.approx(free, abs=2**28)
