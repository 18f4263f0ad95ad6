"""``python -m robust_sb``, the same as ``robust-sb``."""

import sys

from robust_sb.cli import main

if __name__ == "__main__":
    sys.exit(main())
