"""`redline quality`: say how far server B's predictions are from server A's."""

from typing import Any

import msgspec

from redline.cli import load_flags
from redline.cli.live import read_servers
from redline.cli.parser import CommandParser
from redline.cli.values import user_path
from redline.lab.client.workload import Workload, check_ranges
from redline.lab.compare.comparison import letter
from redline.lab.compare.live.sides import name_sides
from redline.lab.io.output import check_writable, write_whole
from redline.lab.io.tables import print_json, print_note, print_sections
from redline.lab.quality.divergence import section, summarize
from redline.lab.quality.scores import Passage, Reference, load_reference, read_texts, score, take
from redline.spec.errors import SettingError

_TOKENS, _MOST_TOKENS = 8192, 2**17


def _parser() -> CommandParser:
    about = "Score one text on each side, and give the KL divergence of each from the first."
    parser = CommandParser("quality", about)
    parser.set_defaults(backend=None, tokenizer=None, gpu=None, served_model_name=None)
    add = parser.add_argument
    add("sides", nargs="+", metavar="SIDE", help="a URL, a quoted launch command or a reference")
    add(
        "--text",
        type=user_path,
        metavar="FILE",
        help="default: a built-in one of 13,000 characters",
    )
    add("--tokens", type=int, metavar="N", help=f"the most to score (default: {_TOKENS})")
    add("--passage-chars", type=int, metavar="N", help="of text in one request (default: 1000)")
    add("--save-reference", type=user_path, metavar="FILE", help="A's scores, to be a side later")
    load_flags.add_server_flags(add)
    load_flags.add_launch_flags(add)
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    check_ranges(args, {"tokens": (2, _MOST_TOKENS), "passage_chars": (16, 2**19)})
    named, saved = name_sides(args.sides), args.save_reference
    files = {one: load_reference(user_path(one)) for one in named if isinstance(one, str)}
    if saved:
        check_writable(saved, args.text, args.server_log, *files)
    elif len(named) < 2:
        raise SettingError("name a second side, or give --save-reference")
    limit = min([args.tokens or (_MOST_TOKENS if files else _TOKENS), *map(len, files.values())])
    if files:
        load_flags.note_unused(args, ("text", "passage_chars"), ": the reference has the text")
    stored = [passage.text for one in list(files.values())[:1] for passage in one.passages]
    texts = stored or read_texts(args.text, args.passage_chars or 1000)
    servers = read_servers(args, named)
    live = iter(servers.prepare([one for one in named if not isinstance(one, str)], Workload()))
    sides: list[Any] = [files[one] if isinstance(one, str) else next(live) for one in named]

    def scored(index: int) -> list[Passage]:
        if isinstance(side := sides[index], Reference):
            return take(side.passages, limit)
        with side.open() as target, servers.progress(letter(index)) as report:
            return take(score(target, texts, report), limit)

    first = Reference(1, "quality", sides[0].label, scored(0))
    if len(first) < (args.tokens or 0):
        print_note(f"The text has only {len(first):,} tokens to score; --text takes a longer one.")
    if saved:
        write_whole(saved, msgspec.json.encode(first).decode())
        print_note(f"Saved the scores of {len(first):,} tokens to {saved}.")
    results = [
        {"side": letter(i), "label": sides[i].label, **summarize(first.passages, scored(i))}
        for i in range(1, len(sides))
    ]
    if args.json:
        about = {"format_version": 1, "kl_from": "top_logprobs", "a": first.label}
        print_json(about | {"tokens": len(first), "sides": results})
    elif results:
        print_sections([section(first, results)])
    return 0
