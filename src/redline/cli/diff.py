"""`redline diff`: show how two servers' requested settings differ, and what changes as a result."""

from redline.cli.parser import CommandParser
from redline.cli.source_flags import SOURCE_HELP, assumptions, parse_with_source_flags
from redline.lab.explain.changes import changes_document, find_changes
from redline.lab.explain.sources import read_source
from redline.lab.explain.wording import change_sections
from redline.lab.io.tables import print_result


def main(argv: list[str]) -> int:
    parser = CommandParser(
        "diff",
        "Show what two sources ask for differently, and what else changed as a result. "
        "Nothing in them is run.",
    )
    parser.add_argument("a", metavar="A", help=SOURCE_HELP)
    parser.add_argument("b", metavar="B", help="the same")
    args = parse_with_source_flags(parser, argv, "A, B")
    if all(source.partition("#")[0] == "-" for source in (args.a, args.b)):
        parser.error("only one side can be standard input")
    assumed = assumptions(args)
    a, b = read_source(args.a, assumed), read_source(args.b, assumed)
    changes = find_changes(a, b)
    sections = change_sections(a, b, changes, args.all)
    print_result(args.json, changes_document(a, b, changes), sections)
    return 0
