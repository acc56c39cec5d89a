"""Defaults for requests: from generation_config.json, from flags and from SGLang's variables."""

import json
import logging
import shutil
from functools import partial

import pytest

import redline
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.openai.chat import ChatCall
from redline.engine.frontend.openai.chat_prompt import render_chat
from redline.engine.launch import prepare
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.settings.foreign import read_variables
from tests.api.prompts import HI, reasons
from tests.api.scripted import ScriptedServer

RECOMMENDED = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25}
RECOMMENDED |= {"repetition_penalty": 1.5}
BODIES = {
    "/v1/chat/completions": lambda **given: {"messages": HI, **given},
    "/v1/messages": lambda **given: {"messages": HI, **given},
    "/v1/completions": lambda **given: {"prompt": "Hi", **given},
    "/generate": lambda **given: {"text": "Hi", "sampling_params": given},
}


@pytest.fixture
def model(tiny_model, tmp_path):
    def with_config(**generation):
        folder = shutil.copytree(tiny_model("llama"), tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(generation))
        return folder

    return with_config


@pytest.fixture(scope="module")
def deepseek(tiny_model, tmp_path_factory):
    """Like the published checkpoint, it has no chat template."""
    left_out = shutil.ignore_patterns("chat_template.*", "tokenizer_config.json")
    folder = tmp_path_factory.mktemp("deepseek") / "model"
    return shutil.copytree(tiny_model("deepseek_v4"), folder, ignore=left_out)


@pytest.fixture
def serve(request):
    def serve(folder, **settings):
        server = ScriptedServer(folder, **settings)
        request.addfinalizer(server.close)
        server.play("a")
        return server

    return serve


def sampling_of(server, route, names, **given):
    server.post(route, **BODIES[route](**given))
    sampling = server.submitted().sampling
    return {name: getattr(sampling, name) for name in names}


def test_top_k_of_one_in_the_checkpoint_gives_three_chats_one_answer(model, caplog):
    with (
        caplog.at_level(logging.INFO, "redline"),
        redline.Engine(model(top_k=1), device="cpu") as engine,
    ):

        def answers(**given):
            body = {"messages": HI, "max_tokens": 8, "ignore_eos": True, "n": 3, **given}
            call = ChatCall(body, engine._processor, engine._launch.settings)
            engine._run(engine._core.complete(call.sequences))
            return {tuple(sequence.tokens) for sequence in call.sequences}

        assert (len(answers()), len(answers(top_k=-1, temperature=9))) == (1, 3)
        assert engine.get_server_info()["default_chat_sampling_params"]["top_k"] == 1
    assert (
        "Request defaults: chat and /v1/messages: temperature=1.0 top_p=1.0 top_k=1" in caplog.text
    )


def test_the_checkpoints_defaults_hold_on_the_routes_where_sglang_applies_them(model, serve):
    server = serve(model(**RECOMMENDED, max_new_tokens=3, do_sample=False))
    seen = partial(sampling_of, server, names=RECOMMENDED)
    plain = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    for route in "/v1/chat/completions", "/v1/messages":
        assert seen(route, top_p=None) == RECOMMENDED
        assert seen(route, **plain) == plain
    assert seen("/v1/completions") == seen("/generate") == plain
    for route in "/server_info", "/model_info":
        assert server.http.get(route).json()["default_chat_sampling_params"] == RECOMMENDED
    assert (
        sampling_of(serve(model(top_k="?"), sampling_defaults="openai"), "/v1/messages", plain)
        == plain
    )


def test_preferred_parameters_fill_what_a_request_leaves_out_in_any_spelling(model, serve):
    preferred = {"top_k": 3, "max_new_tokens": 10**6, "sampling_seed": 5}
    server = serve(model(top_k=20), preferred_sampling_params=preferred, context_length=200)
    names = "top_k", "seed", "max_new_tokens"
    for route in BODIES:
        top_k, seed, most = sampling_of(server, route, names).values()
        assert (top_k, seed) == (3, 5) and 128 < most < 200  # a default limit shrinks to fit
        own = sampling_of(server, route, names, top_k=4, seed=0, max_tokens=2)
        assert [*own.values()] == [4, 0, 2]
    assert server.http.get("/model_info").json()["preferred_sampling_params"] == preferred


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"preferred_sampling_params": {"top_p": 2}}, "--preferred-sampling-params: top_p: must"),
        ({"preferred_sampling_params": {"temprature": 1}}, "temprature: cannot be a default"),
        ({"default_chat_template_kwargs": {"thinking": "no"}}, "kwargs: thinking: must be true"),
        ({"default_chat_template_kwargs": {"reasoning_effort": "?"}}, "reasoning_effort: must"),
        (read_variables({"SGLANG_DEFAULT_THINKING": "maybe"}), "must be 1 or 0"),
        (read_variables({"SGLANG_MAX_NEW_TOKENS_LIMIT": "9"}), "is not supported"),
    ],
)
def test_a_bad_default_stops_the_launch(tiny_model, settings, complaint):
    with pytest.raises(SettingError, match=complaint):
        InputProcessor(prepare({"model": tiny_model("llama"), "device": "cpu", **settings}))


def test_a_bad_generation_config_is_named_with_a_way_around_it(model):
    with pytest.raises(
        CheckpointError, match=r"generation_config.json: top_p.*--sampling-defaults"
    ):
        InputProcessor(prepare({"model": model(top_p=95), "device": "cpu"}))


@pytest.mark.parametrize(
    ("variables", "kwargs", "thinks", "effort"),
    [
        ({"SGLANG_DEFAULT_THINKING": "1"}, None, True, "Absolute"),
        ({"SGLANG_DEFAULT_THINKING": "false"}, None, False, "Absolute"),
        ({"SGLANG_DEFAULT_THINKING": "1"}, {"thinking": False}, False, "Absolute"),
        ({"SGLANG_DSV4_REASONING_EFFORT": "max"}, None, True, "Beyond"),
        ({}, {"enable_thinking": False, "reasoning_effort": "max"}, False, "Beyond"),
    ],
)
def test_a_request_overrides_the_servers_reasoning(deepseek, variables, kwargs, thinks, effort):
    asked = {"model": deepseek, "default_chat_template_kwargs": kwargs}
    launch = prepare(asked | read_variables(variables) | {"device": "cpu"})
    processor = InputProcessor(launch)

    def prompt(**body):
        return render_chat(Fields({"messages": HI, **body}), processor).text

    assert reasons(prompt()) == thinks
    assert f"Effort: {effort}" in prompt(thinking={"type": "enabled"})
    assert reasons(prompt(reasoning_effort="low")) and not reasons(prompt(reasoning_effort="none"))
    overruled = any("SGLANG_" in line for line in launch.settings.differences())
    assert overruled == bool(variables and kwargs)
