"""Sends the schemas of JSONSchemaBench through chat's request reader, and counts what goes wrong.

    python -m tests.text.real_schemas PATH/maskbench/data [--every 8] [--tokenizer MODEL]

Each schema is sent as a `response_format`, and as a tool that is not strict, with `tool_choice:
"required"`. Its valid instances are then written as calls, which the grammar must allow token by
token. Its invalid instances show how much is enforced; a mode such as `qwen:strict` sends a strict
tool. The data is at https://github.com/guidance-ai/jsonschemabench.
"""

import argparse
import asyncio
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness.shapes import write_config
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.grammar_checker import GrammarChecker
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.openai.chat_prompt import read_chat
from redline.engine.launch import prepare
from redline.spec.errors import RequestError
from redline.text.chat_template import ChatTemplate
from redline.text.matcher import GrammarError, Matcher, read_vocabulary
from tests.text.replies import SYNTAXES, dumps, written

# The folder also holds other collections.
COLLECTIONS = "Github Glaiveai2K JsonSchemaStore Kubernetes Snowplow WashingtonPost"
FORMATS = "response_format", "strict"


class Bench:
    def __init__(self, tokenizer):
        with tempfile.TemporaryDirectory() as folder:
            write_config(Path(folder), "fp8", layers=1)
            settings = {"model": folder, "tokenizer_path": tokenizer, "load_format": "dummy"}
            self.processor = InputProcessor(prepare(settings | {"device": "cpu"}))
        self.processor.template = ChatTemplate("{{ messages[0].content }}", {})
        self.processor.reasoning_parser = None
        self.tokenizer = self.processor.tokenizer
        size = max(self.tokenizer.special_ids) + 64
        size = max(size, self.tokenizer._backend.get_vocab_size())
        self.vocabulary = read_vocabulary(self.tokenizer, size, [self.tokenizer.eos_id])
        self.counts = Counter()

    async def run(self, paths, modes):
        checker = GrammarChecker()
        for path in paths:
            case = json.loads(path.read_bytes())
            for mode in modes:
                self.counts[mode, "schemas"] += 1
                body, texts = request_and_replies(case, mode)
                self.processor.tool_call_parser = None if mode in FORMATS else mode.split(":")[0]
                try:
                    ids, params, _ = read_chat(Fields(body), self.processor)
                    [sequence] = self.processor.sequences(["id"], 0, "messages", ids, params)
                    built = sequence.sampling.grammar_key
                    await checker.check([sequence])
                    matcher = Matcher(self.vocabulary, sequence.sampling.grammar)
                except (RequestError, GrammarError) as error:
                    self.note(mode, "refused", path, error)
                    continue
                if sequence.sampling.grammar_key != built:
                    self.note(mode, "loosened", path, checker._verdicts[built].fault)
                for valid, text in texts:
                    self.counts[mode, "valid" if valid else "invalid"] += 1
                    obstacle = self.obstacle(matcher.copy(), text)
                    if valid == bool(obstacle):
                        self.note(mode, "blocked" if valid else "allowed", path, obstacle)

    def obstacle(self, matcher, text):
        tokens = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_id]
        for at, token in enumerate(tokens):
            try:
                allowed = matcher.prepare()[token // 32] >> token % 32 & 1
            except GrammarError as error:
                return str(error)
            # Where the grammar forces text, its mask may allow only another spelling of it.
            if not (allowed or matcher._matcher.validate_tokens([token])):
                sides = tokens[max(at - 20, 0) : at], tokens[at : at + 8]
                return ascii([self.tokenizer.decode(side) for side in sides])
            matcher.advance([token])
        return ""

    def note(self, mode, what, path, detail):
        self.counts[mode, what] += 1
        print(mode, what, path.name, detail, file=sys.stderr, flush=True)


def plainly(text):
    """A grammar allows an integer only without a fraction, so 6000.0 is written as 6000."""
    return int(number) if (number := float(text)).is_integer() else number


def request_and_replies(case, mode):
    schema, tests = case["schema"], [(t["valid"], t["data"]) for t in case.get("tests", [])]
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    if mode in FORMATS:
        wanted = {"name": "f", "schema": schema, "strict": mode == "strict"}
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return body, [(False, dumps(data)) for valid, data in tests if not valid]
    tests = json.loads(json.dumps(tests), parse_float=plainly)
    syntax, _, strict = mode.partition(":")
    # A call's arguments are always an object, so any other value is wrapped in one.
    if not all(isinstance(data, dict) for valid, data in tests if valid):
        moved = re.sub(r'"\$ref": "#(?=["/])', '"$ref": "#/properties/value', json.dumps(schema))
        schema = {"properties": {"value": json.loads(moved)}, "required": ["value"]}
        tests = [(valid, {"value": data}) for valid, data in tests]
    function = {"name": "f", "parameters": schema, "strict": bool(strict)}
    body |= {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    return body, [
        (valid, written(syntax, [("f", data)]).removeprefix("<|python_tag|>"))
        for valid, data in tests
        if isinstance(data, dict) and valid != bool(strict)
    ]


def main():
    arguments = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    arguments.add_argument("folder", type=Path)
    arguments.add_argument("--every", type=int, default=8, help="take one file in this many")
    arguments.add_argument("--first", type=int, default=0)
    arguments.add_argument("--collections", nargs="+", default=COLLECTIONS.split())
    arguments.add_argument("--modes", nargs="+", default=[*FORMATS, *SYNTAXES[:4]])
    arguments.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    options = arguments.parse_args()
    paths = sorted(p for name in options.collections for p in options.folder.glob(f"{name}*"))
    bench = Bench(options.tokenizer)
    asyncio.run(bench.run(paths[options.first :: options.every], options.modes))
    columns = "schemas", "refused", "loosened", "valid", "blocked", "invalid", "allowed"
    print("| Sent as |", " | ".join(columns), "|\n" + "|---" * 8 + "|")
    for mode in options.modes:
        print(f"| {mode} |", " | ".join(f"{bench.counts[mode, each]:,}" for each in columns), "|")


if __name__ == "__main__":
    main()
