"""The router's fields, as each half of a pair reads them."""

import pytest

from redline.api.bootstrap import pair_up
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.native import NativeCall
from redline.engine.launch import prepare
from redline.spec.errors import RequestError
from redline.spec.messages import Bootstrap

pytest.importorskip("nixl")

PAIRED = {"bootstrap_host": "10.0.0.1", "bootstrap_port": None, "bootstrap_room": 2**63 - 1}
SCORED = {"return_logprob": True, "logprob_start_len": 0}


@pytest.fixture
def read(tiny_model):
    def read(mode, allowed="10.0.0.0/8,a,::1", **fields):
        launch = prepare(
            {
                "model": tiny_model("qwen3_moe"),
                "disaggregation_mode": mode,
                "disaggregation_allowed_hosts": allowed,
            }
        )
        body = {"input_ids": [1, 2, 3], **fields}
        call = NativeCall(body, InputProcessor(launch), incremental=False, max_sequences=8)
        pair_up(call, body, launch.settings)
        return call.sequences

    return read


def test_prefill_scores_the_prompt_and_decode_writes_the_answer(read):
    sampling = {"sampling_params": {"max_new_tokens": 9, "min_new_tokens": 5}}
    (prefill,), (decode,) = (
        read(mode, **PAIRED, **SCORED, **sampling) for mode in ("prefill", "decode")
    )
    assert prefill.bootstrap == decode.bootstrap == Bootstrap("10.0.0.1", 8998, 2**63 - 1)
    assert (prefill.sampling.max_new_tokens, prefill.sampling.prompt_logprobs_from) == (1, 1)
    assert (decode.sampling.max_new_tokens, decode.sampling.prompt_logprobs_from) == (9, None)


@pytest.mark.parametrize(("mode", "fields"), [("null", PAIRED), ("prefill", {}), ("decode", {})])
def test_a_request_that_is_not_half_of_a_pair_is_served_whole(read, mode, fields):
    (whole,) = read(mode, **fields, **SCORED)
    assert not whole.bootstrap
    assert (whole.sampling.max_new_tokens, whole.sampling.prompt_logprobs_from) == (128, 1)


@pytest.mark.parametrize("host", ["192.0.2.7", "prefill.invalid"])
def test_only_a_decode_server_refuses_a_host_that_was_not_allowed(read, host):
    fields = PAIRED | {"bootstrap_host": host, "allowed": None}
    with pytest.raises(RequestError, match=r"^bootstrap_host: .* --disaggregation-allowed-hosts"):
        read("decode", **fields)
    assert read("prefill", **fields)[0].bootstrap.host == host


def test_a_batch_has_a_room_for_each_prompt(read):
    batch = {"input_ids": [[1], [2]], "sampling_params": {"n": 2}}
    lists = {
        "bootstrap_host": ["a", "[::1]"],
        "bootstrap_port": [1, None],
        "bootstrap_room": [5, 6],
    }
    found = [each.bootstrap for each in read("decode", **batch, **lists)]
    assert found == [Bootstrap("a", 1, 5)] * 2 + [Bootstrap("::1", 8998, 6)] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("bootstrap_host", bad)
            for bad in (None, 7, "", "a\nb", "a/b", "x" * 300, [], ["a", "b"])
        ),
        *(("bootstrap_port", bad) for bad in (0, 65536, "80", [[1]])),
        *(("bootstrap_room", bad) for bad in (-1, 2**64, 0.5, True, [None])),
    ],
)
def test_a_bad_field_is_named(read, name, value):
    with pytest.raises(RequestError, match=f"^{name}: "):
        read("decode", **PAIRED | {name: value})
