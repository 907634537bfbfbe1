"""`python -m numbakern`."""

import sys

from numbakern.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
