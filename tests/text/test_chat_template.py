import json
import shutil

import pytest
import transformers

from redline.engine.frontend.openai.conversation import read_messages
from redline.spec.errors import CheckpointError, RequestError, SettingError
from redline.text.chat_template import ChatTemplate, load_chat_template
from redline.text.template_traits import Traits
from redline.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Héllo <b> 🙂"}]
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  Two lines\nof text "},
    {"role": "assistant", "content": "Yes."},
    *HELLO,
]
PREFILL = [*HELLO, {"role": "assistant", "content": "The answer is "}]
TOOLS = [{"type": "function", "function": {"name": "z<é>", "parameters": {"b": 1, "a": 2}}}]
CALLS = [
    {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": "é", "b": [1]}}},
    {"id": "2", "type": "function", "function": {"name": "g", "arguments": {}}},
]
LOOP = [
    *TALK,
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in CALLS),
]
CASES = [
    (LOOP, {"tools": TOOLS}),
    ([*LOOP, {"role": "assistant", "content": "Done."}, *HELLO], {"tools": TOOLS}),
    (HELLO, {}),
    (TALK, {}),
    (TALK, {"enable_thinking": False}),
    (TALK, {"tools": TOOLS}),
    (PREFILL, {"continue_final_message": True}),
]
PUBLISHED = ["GLM-5", "Qwen3-30B-A3B", "Qwen3.5-122B-A10B", "Qwen3.5-35B-A3B"]

EVERY_FEATURE = """\
{{ eos_token }}{{ strftime_now('%Y') | length }}
{% if tools is not none %}{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }}
{% endif %}
{% for message in messages %}
    {% if message.content == 'Yes.' %}{% continue %}{% endif %}
    {% if loop.index > 9 %}{% break %}{% endif %}
    {% generation %}[{{ message.role }}] {{ message.content | trim }}{% endgeneration %}</end>
{% endfor %}
{% if add_generation_prompt %}[assistant]{{ '!' if enable_thinking is false }}{% endif %}
"""


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model("llama"))


@pytest.fixture
def folder(tiny_model, tmp_path):
    shutil.copy(tiny_model("llama") / "tokenizer.json", tmp_path)
    return tmp_path


def assert_renders_alike(template, oracle, source=None):
    for messages, options in CASES:
        variables = dict(options)
        continued = variables.pop("continue_final_message", False)
        ours = template.render(messages, continue_final_message=continued, variables=variables)
        assert ours == oracle.apply_chat_template(
            messages,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=not continued,
            **options,
        )


def load(folder, choice=None, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_chat_template(folder, Tokenizer(folder), choice and str(choice))


def test_every_feature_of_the_dialect_renders_as_in_transformers(oracle):
    template = ChatTemplate(EVERY_FEATURE, {"eos_token": oracle.eos_token})
    assert_renders_alike(template, oracle, EVERY_FEATURE)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_render_as_in_transformers(shared_configs, oracle, name):
    source = (shared_configs / name / "chat_template.jinja").read_text()
    assert_renders_alike(ChatTemplate(source, {}), oracle, source)


@pytest.mark.parametrize("model", ["granite", "smollm"])
@pytest.mark.hub
def test_real_models_get_the_prompts_that_transformers_makes(request, model):
    folder = request.getfixturevalue(model)
    oracle, tokenizer = transformers.AutoTokenizer.from_pretrained(folder), Tokenizer(folder)
    template = load_chat_template(folder, tokenizer)
    assert_renders_alike(template, oracle)
    ids = tokenizer.encode(template.render(TALK), add_special_tokens=False)
    assert ids == oracle.apply_chat_template(TALK, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_null_content_and_null_arguments_render_as_empty(shared_configs, oracle, name):
    def history(content, arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        reply = {"role": "assistant", "content": content, "tool_calls": [call]}
        return [*HELLO, reply, {"role": "tool", "tool_call_id": "1", "content": "done"}]

    source = (shared_configs / name / "chat_template.jinja").read_text()
    assert ChatTemplate(source, {}).render(
        read_messages(history(None, "null"), Traits(variables=frozenset()))
    ) == oracle.apply_chat_template(
        history("", {}), chat_template=source, tokenize=False, add_generation_prompt=True
    )


def test_the_jinja_file_wins_over_the_config(folder):
    assert load(folder) is None
    (folder / "chat_template.json").write_text('{"chat_template": "older"}')
    assert load(folder).render(HELLO) == "older"
    assert load(folder, chat_template="config").render(HELLO) == "config"
    (folder / "chat_template.jinja").write_text("file")
    assert load(folder, chat_template="config").render(HELLO) == "file"


def test_a_named_list_gives_its_default_or_the_chosen_one(folder):
    named = [
        {"name": "rag", "template": "rag {{ messages | length }}"},
        {"name": "default", "template": "plain"},
    ]
    assert load(folder, chat_template=named).render(HELLO) == "plain"
    assert load(folder, "rag", chat_template=named).render(HELLO) == "rag 1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_renders_the_same(folder, encoding):
    path = folder / "mine.jinja"
    path.write_bytes(EVERY_FEATURE.replace("\n", "\r\n").encode(encoding))
    assert load(folder, path).render(TALK) == ChatTemplate(EVERY_FEATURE, {}).render(TALK)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        (b"", "never uses `messages`"),
        (b"ok\n{% for m in messages %}", "not valid Jinja .line 2"),
        pytest.param(b"{{ " + b"(" * 5000, "nested too deeply", id="brackets"),
        pytest.param(b"{% for m in a %}" * 30 + b"{% endfor %}" * 30, "too deeply", id="loops"),
        pytest.param(b"{{ " + b"9" * 5000 + b" }}", "not valid Jinja", id="digits"),
        ("{{ messages }} é".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_template_file_is_refused_at_start_up(folder, content, complaint):
    path = folder / "mine.jinja"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SettingError, match=complaint):
        load(folder, path)


def test_a_checkpoints_bad_template_points_to_the_flag(folder):
    with pytest.raises(CheckpointError, match="--chat-template"):
        load(folder, chat_template="{% if %}")
    with pytest.raises(CheckpointError, match="not a string"):
        load(folder, chat_template={"default": 5})


def test_a_git_lfs_pointer_is_no_template(folder):
    (folder / "chat_template.jinja").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is a Git LFS pointer"):
        load(folder)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_blames_the_request(source, complaint):
    with pytest.raises(RequestError, match=f"messages: .*{complaint}"):
        ChatTemplate(source, {}).render(HELLO)


def test_developer_becomes_system_unless_the_template_knows_it():
    messages = [{"role": "developer", "content": ""}]
    assert ChatTemplate("{{ messages[0].role }}", {}).render(messages) == "system"
    assert ChatTemplate("{{ messages[0].role == 'developer' }}", {}).render(messages) == "True"
