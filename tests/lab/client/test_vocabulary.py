import json

import pytest

from redline.lab.client.server_facts import ServerFacts
from redline.lab.client.target import Target
from redline.lab.client.vocabulary import find_vocabulary


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"vocab_size": 1000}, 1000),
        ({"text_config": {"vocab_size": 248320}}, 248320),
        ({"vocab_size": 1000, "text_config": {}}, 1000),
        ({"vocab_size": "many", "text_config": 1}, 256),
    ],
)
def test_without_a_tokenizer_ids_come_from_the_configs_whole_vocabulary(tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    facts = ServerFacts(None, {}, model_path=str(tmp_path))
    assert find_vocabulary(Target("127.0.0.1:1"), facts).id_pool == range(size)
