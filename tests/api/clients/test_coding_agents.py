"""Codex, Claude Code and opencode edit a file through Redline, set up as docs/agents.md says.

REDLINE_CODEX, REDLINE_CLAUDE and REDLINE_OPENCODE name their programs. The model is a script. Each
test runs in a network namespace that has only loopback, with updates and telemetry turned off.
"""

import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.api.agents.test_agents import EOS, TEMPLATE
from tests.api.scripted import ScriptedServer
from tests.text.custom.test_grammars import accepts, matcher_of
from tests.text.replies import written

pytestmark = pytest.mark.slow

ISOLATED = "REDLINE_TEST_IS_ISOLATED"
UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
DOCS = Path(__file__).parents[3] / "docs" / "agents.md"
CONTEXT = 2**18  # in tokens, which are bytes for the tiny model
TASK, BEFORE, AFTER = "Mend the greeting.", 'print("Helo")\n', 'print("Hello, <é>")\n'
THOUGHT, SUMMARY = "A letter is missing.", "So far the greeting was read."
PATCH = f"*** Begin Patch\n*** Update File: hello.py\n@@\n-{BEFORE}+{AFTER}*** End Patch"
EDIT = "exec_command", {"cmd": f"apply_patch <<'EOF'\n{PATCH}\nEOF"}


def isolated(client):
    """Has the test run itself again, in a namespace. It skips where that cannot be done."""

    def decorate(test):
        @functools.wraps(test)
        def outside(**fixtures):
            if os.environ.get(ISOLATED):
                assert [name for _, name in socket.if_nameindex()] == ["lo"]
                return test(**fixtures)
            if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
                pytest.skip("unshare and ip cannot make a network namespace here")
            name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
            command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", "--tb=short", name]
            subprocess.run(
                command, check=True, cwd=DOCS.parents[1], env=os.environ | {ISOLATED: "1"}
            )

        absent = not os.environ.get(f"REDLINE_{client}")
        return pytest.mark.skipif(absent, reason=f"REDLINE_{client} is not set")(outside)

    return decorate


class ScriptedModel(ScriptedServer):
    """`script` takes a prompt's messages and the names of its tools, and returns the reply."""

    def __init__(self, folder, **settings):
        super().__init__(folder, **settings)
        self.play(ending="stop")
        self.script, self.prompts, self.ungrammatical = None, [], []

    def _answer(self, submit):
        text = self.processor.tokenizer.decode(memoryview(submit.prompt).cast("i").tolist())
        prompt, end = json.JSONDecoder().raw_decode(text)
        self.prompts.append(prompt["messages"])
        tools = [tool["function"]["name"] for tool in prompt["tools"] or ()]
        reply = self.script(prompt["messages"], tools)
        reply = reply if isinstance(reply, str) else written("glm47", [reply])
        reply = f"{THOUGHT}</think>" * (text[end:] == "<think>") + reply
        if (grammar := submit.sampling.grammar) and not accepts(matcher_of(grammar), reply):
            self.ungrammatical.append(reply)
        ids = [*self.ids(reply), EOS]
        self.steps = [ids[at : at + 7] for at in range(0, len(ids), 7)]
        super()._answer(submit)


class Session:
    """A project with one file, a server, and a home folder that has nothing else in it."""

    def __init__(self, model, project, home):
        self.model, self.project, self.home = model, project, home
        self.file = project / "hello.py"
        self.file.write_text(BEFORE)

    def documented(self, language):
        block = re.search(rf"```{language}\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
        return block.replace("30000", str(self.model.address[1]))

    def run(self, client, *arguments, **variables):
        done = subprocess.run(
            [os.environ[f"REDLINE_{client}"], *arguments],
            cwd=self.project,
            env={"HOME": str(self.home), "PATH": os.environ["PATH"], **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        print(done.stdout, done.stderr)
        return done

    def codex(self, *arguments):
        quiet = "[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
        quiet += '[otel]\nmetrics_exporter = "none"\n'
        config = f"check_for_update_on_startup = false\n{self.documented('toml')}{quiet}"
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex" / "config.toml").write_text(config)
        flags = "exec --skip-git-repo-check --sandbox workspace-write"
        return self.run("CODEX", *flags.split(), *arguments)

    def claude(self, *arguments):
        variables = dict(re.findall(r"(\w+)=(\S+)", self.documented("sh")))
        quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_AUTOUPDATER DISABLE_TELEMETRY"
        variables |= dict.fromkeys([*quiet.split(), "DISABLE_ERROR_REPORTING"], "1")
        return self.run("CLAUDE", "--permission-mode", "acceptEdits", "-p", *arguments, **variables)

    def opencode(self, package, context=131072):
        config = json.loads(self.documented("json").replace("131072", str(context)))
        if (provider := config["provider"]["redline"])["npm"] != package:
            provider["npm"], provider["options"]["apiKey"] = package, "none"
        config |= {"autoupdate": False, "share": "disabled"}
        (self.project / "opencode.json").write_text(json.dumps(config))
        quiet = "AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"
        variables = {f"OPENCODE_DISABLE_{name}": "1" for name in quiet}
        return self.run("OPENCODE", "run", "--pure", TASK, npm_config_offline="true", **variables)

    def check_edit(self, done):
        assert done.returncode == 0 and "Mended." in done.stdout
        assert self.file.read_text() == AFTER and not self.model.ungrammatical

    def refusals(self):
        metrics = self.model.http.get("/metrics").text
        return float(re.search(r'http_errors_total{.*status="400"} (.+)', metrics)[1])


@pytest.fixture
def session(tiny_model, tmp_path, pytestconfig):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "project").mkdir()
    model = ScriptedModel(folder, context_length=CONTEXT, max_total_tokens=CONTEXT)
    # Codex wants its home outside the system's temporary folder.
    with tempfile.TemporaryDirectory(dir=pytestconfig.cache.mkdir("homes")) as home:
        yield Session(model, tmp_path / "project", Path(home))
    model.close()


def in_turn(*calls):
    """Makes these calls, and then answers. A prompt without tools asks for a title or a summary."""
    waiting = [*calls]
    return lambda messages, tools: (
        SUMMARY if not tools else waiting.pop(0) if waiting else "Mended."
    )


def last_turn(session):
    """The assistant's last message in the last prompt that had one."""
    said = [each for messages in session.model.prompts for each in messages]
    return [each for each in said if each["role"] == "assistant"][-1]


@pytest.mark.parametrize(
    ("model", "call"),
    [
        ("redline", EDIT),
        # Under the names of OpenAI's models, Codex offers custom tools with grammars.
        ("gpt-5.5", ("apply_patch", {"input": PATCH})),
        (
            "gpt-6.1-sol",
            ("functions.exec", {"input": f"await tools.apply_patch({json.dumps(PATCH)})"}),
        ),
    ],
    ids=["function", "custom", "code"],
)
@isolated("CODEX")
def test_codex_edits_a_file(session, model, call):
    session.model.script = in_turn(call)
    session.check_edit(session.codex("--model", model, TASK))
    turn = last_turn(session)
    assert turn["tool_calls"][0]["function"] == {"name": call[0], "arguments": call[1]}
    assert (turn["reasoning_content"], session.refusals()) == (THOUGHT, 0)


@isolated("CODEX")
def test_codex_goes_on_after_an_unreadable_call(session):
    session.model.script = in_turn(
        "<tool_call>exec_command<arg_key>cmd</arg_key><arg_value>ls", EDIT
    )
    session.check_edit(session.codex(TASK))


@isolated("CODEX")
def test_codex_compacts_when_its_window_fills(session):
    session.model.script = in_turn(("exec_command", {"cmd": "cat hello.py"}), EDIT)
    session.check_edit(session.codex("-c", "model_auto_compact_token_limit=30000", TASK))
    assert SUMMARY in json.dumps(session.model.prompts[-1]) and not session.refusals()


@isolated("CLAUDE")
def test_claude_code_edits_a_file(session):
    path = {"file_path": str(session.file)}
    edit = path | {"old_string": BEFORE, "new_string": AFTER}
    session.model.script = in_turn(("Read", path), ("Edit", edit))
    session.check_edit(session.claude(TASK))
    assert (last_turn(session)["reasoning_content"], session.refusals()) == (THOUGHT, 0)


each_api = pytest.mark.parametrize(
    "package", ["@ai-sdk/openai-compatible", "@ai-sdk/openai"], ids=["chat", "responses"]
)


def opencode_calls(session):
    path = {"filePath": str(session.file)}
    return ("read", path), ("edit", path | {"oldString": BEFORE, "newString": AFTER})


@each_api
@isolated("OPENCODE")
def test_opencode_edits_a_file(session, package):
    session.model.script = in_turn(*opencode_calls(session))
    session.check_edit(session.opencode(package))
    assert (last_turn(session)["reasoning_content"], session.refusals()) == (THOUGHT, 0)


@each_api
@isolated("OPENCODE")
def test_opencode_compacts_after_an_overflow(session, package):
    """It is told of a larger context than there is, so only the server's error can stop it."""
    log = session.project / "log.txt"
    log.write_text(("word " * 20 + "\n") * 400)
    reads = [("read", {"filePath": str(log), "offset": 1 + at}) for at in range(6)]
    session.model.script = in_turn(*reads, *opencode_calls(session))
    done = session.opencode(package, context=4 * CONTEXT)
    assert session.file.read_text() == AFTER and "Mended." in done.stdout
    assert session.refusals() == 1 and SUMMARY in json.dumps(session.model.prompts[-1])
