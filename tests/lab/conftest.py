import json

import pytest

from redline.cli.main import main
from tests.spec.families.test_qwen3_5 import NVFP4, TEXT
from tests.spec.families.test_sparse import DEEPSEEK, GLM

CONFIGS = {
    "glm": GLM | {"quantization_config": NVFP4 | {"ignore": ["*self_attn*", "*.78.*"]}},
    "qwen": {"model_type": "qwen3_5_moe", "text_config": TEXT, "quantization_config": NVFP4},
    "deepseek": DEEPSEEK,
    "small": {
        "model_type": "granitemoe", "vocab_size": 515, "hidden_size": 128, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048,
        "intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 2,
        "tie_word_embeddings": True,
    },
}  # fmt: skip


@pytest.fixture(scope="session")
def configs(tmp_path_factory):
    """Folders that hold only a config.json."""
    folders = {name: tmp_path_factory.mktemp("model") for name in CONFIGS}
    for name, folder in folders.items():
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folders


@pytest.fixture
def printed(capsys):
    """All that a command prints."""

    def printed(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return printed


@pytest.fixture
def result(printed):
    return lambda *words, status=0: json.loads(printed(*words, "--json", status=status))


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="server.log"):
        text = content if isinstance(content, str | bytes) else "\n".join(content) + "\n"
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return saved
