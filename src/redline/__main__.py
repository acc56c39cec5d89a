import sys

from redline.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
