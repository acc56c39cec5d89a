"""`python -m redline.launch_server`, as SGLang's launch scripts spell `redline serve`."""

import sys

from redline.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    sys.exit(main())
