"""Measure Tokens, and read shards for three minutes from a store that keeps failing.

Exits non-zero if a row could not be measured, a sample is not accounted for, or memory grows.
"""

import sys

from .. import lines, publish
from . import outages, tokens

ROWS: lines.Rows = {"tokens": tokens.from_disk, "outages": outages.soak}

_PACKAGES = ("numpy", "obstore", "aiohttp", "pyarrow")
_PAGE = publish.ROOT / "benchmarks" / "README.md"

if __name__ == "__main__":
    sys.exit(lines.main("stores", __doc__, ROWS, _PACKAGES, _PAGE))
