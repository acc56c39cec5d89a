"""Two builds or configurations, live or saved."""

import json

import pytest

from redline.lab.verify.judging.standard import arithmetic
from tests.lab.verify.engine import Design, Engine

BRIEF = "--max-concurrency", 1


def renames(engine, row, word):
    return " was" if word == " is" else word


def test_a_saved_reference_finds_a_build_that_is_steadily_wrong(verify, tmp_path):
    saved = tmp_path / "good.json"
    with Engine(Design(exact=True)) as good, Engine(Design(exact=True, token=renames)) as bad:
        assert verify(good, *BRIEF, "--save-reference", saved)["against"] is None
        document = json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True)
        saved.write_text(f"\n{document}\n\n", encoding="utf-8-sig", newline="\r\n")
        same = verify(good, *BRIEF, "--against", saved, "--seed", 2)
        other = verify(bad, *BRIEF, "--against", saved)
        [finding] = other["findings"]
        again, repaired = (
            verify(each, *BRIEF, "--replay", finding["file"]) for each in (bad, good)
        )
    assert same["verdict"] == "clean" and "--conversations has no effect" in same["notes"]
    assert same["against"]["identical"] == same["against"]["compared"] > 10
    assert other["corrupted"] == other["against"]["corrupted"] > 0
    assert finding["across"] and "' was', not ' is'" in finding["message"]
    assert (again["verdict"], repaired["verdict"]) == ("corrupt", "clean")


@pytest.mark.parametrize(
    ("info", "standard", "cause"),
    [
        ({"dense_format": "stored"}, "exact", "equal arithmetic"),
        ({"default_chat_template_kwargs": {"thinking": True}}, "margins", "template_kwargs"),
        ({"kv_cache_dtype": "fp8", "dense_format": "fp8"}, "margins", "kv_cache_dtype, dense_form"),
    ],
)
def test_exact_servers_owe_equal_bits_only_under_equal_settings(verify, info, standard, cause):
    with Engine(Design(exact=True)) as one, Engine(Design(info, exact=True)) as other:
        result = verify(one, *BRIEF, "--against", other.url)
    against = result["against"]
    assert (result["verdict"], result["standard"], against["standard"]) == (
        "clean",
        "exact",
        standard,
    )
    assert cause in against["standard_reason"] and other.peak == 1


@pytest.mark.parametrize(("card", "standard"), [("H200", "exact"), ("RTX PRO 6000", "margins")])
def test_two_types_of_gpu_do_not_owe_each_other_equal_bits(verify, card, standard):
    def on(name):
        info = {"device": "cuda", "settings": {"device": {"reason": f"found NVIDIA {name}"}}}
        return Engine(Design(info, exact=True))

    with on("H200") as one, on(card) as other:
        assert verify(one, *BRIEF, "--against", other.url)["against"]["standard"] == standard


@pytest.mark.parametrize("backend", ["openai-chat", "sglang"])
def test_probes_switch_off_the_penalties_that_a_server_may_have_by_default(verify, backend):
    with Engine(Design(exact=True)) as engine:
        verify(engine, *BRIEF, "--backend", backend)
    sampling = engine.bodies[-1].get("sampling_params", engine.bodies[-1])
    names = "temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"
    assert [sampling[name] for name in names] == [0, 1, 0, 0]


def test_attention_groups_change_the_bits_and_replicas_do_not():
    def of(**layout):
        return arithmetic({"tp_size": 4} | layout, "1")

    grouped = {"enable_dp_attention": True}
    assert of(dp_size=2, **grouped) != of(dp_size=4, **grouped)
    assert of(attn_dp_size=2) != of(attn_dp_size=4)
    assert of(dp_size=2, attn_dp_size=1) == of(dp_size=4) == of()


def test_without_logprobs_a_build_that_loses_many_facts_is_found(verify):
    forgetful = Design(logprobs=False, forgets=lambda prompt: True)
    with Engine(forgetful) as bad, Engine(Design(logprobs=False)) as good:
        result = verify(bad, "--max-concurrency", 1, "--conversations", 4, "--against", good.url)
    assert result["against"]["standard"] == "content" and result["kinds"]["lost-fact"]["across"]
