"""`python -m topsc`."""

import sys

from topsc.cli import main

if __name__ == "__main__":
    sys.exit(main())
