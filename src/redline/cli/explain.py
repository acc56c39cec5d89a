"""`redline explain`: show each setting's requested value, its value in effect, and the reason."""

from redline.cli.flags import OneLineParser
from redline.cli.source_flags import SOURCE_HELP, add_source_flags, assumptions
from redline.lab.explain.sources import read_source
from redline.lab.explain.wording import explanation_sections
from redline.lab.io.tables import print_json, print_sections


def main(argv: list[str]) -> int:
    parser = OneLineParser(
        prog="redline explain",
        description="Show each setting of Redline or SGLang as requested and as in effect, with "
        "the reason. Nothing in the source is run. Exits with 1 if the server would refuse it.",
        allow_abbrev=False,
    )
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    add_source_flags(parser)
    args, extra = parser.parse_known_args(argv)
    if extra:  # the error does not quote them, because one may be an API key
        parser.error("give one SOURCE and the flags in --help; put a launch command in quotes")
    explanation = read_source(args.source, assumptions(args))
    if args.json:
        print_json(explanation.document())
    else:
        print_sections(explanation_sections(explanation, args.all))
    return int(any(finding.code == "refused" for finding in explanation.findings))
