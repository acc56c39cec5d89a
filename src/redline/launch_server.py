"""`python -m redline.launch_server`, as SGLang's launch scripts spell `redline serve`."""

import sys

from redline.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
