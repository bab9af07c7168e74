"""`python -m flows` is the `grpoflow` command, for a source tree that is on the path and not installed."""

import sys

from flows.cli import main

if __name__ == "__main__":
    sys.exit(main())
