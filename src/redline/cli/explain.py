"""`redline explain`: show each setting's requested value, its value in effect, and the reason."""

from redline.cli.parser import CommandParser
from redline.cli.source_flags import SOURCE_HELP, assumptions, parse_with_source_flags
from redline.lab.explain.sources import read_source
from redline.lab.explain.wording import explanation_sections
from redline.lab.io.tables import print_result


def main(argv: list[str]) -> int:
    parser = CommandParser(
        "explain",
        "Show each setting of Redline or SGLang as requested and as in effect, with "
        "the reason. Nothing in the source is run. Exits with 1 if the server would refuse it.",
    )
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    args = parse_with_source_flags(parser, argv, "one SOURCE")
    explanation = read_source(args.source, assumptions(args))
    print_result(args.json, explanation.document(), explanation_sections(explanation, args.all))
    return int(any(finding.code == "refused" for finding in explanation.findings))
