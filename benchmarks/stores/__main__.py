"""Measure Tokens, and read shards for three minutes from a store that keeps failing.

Exits non-zero if a row could not be measured, a sample is not accounted for, or memory grows.
"""

import sys
from functools import partial

from .. import lines, publish
from . import outages, tokens

ROWS: lines.Rows = {
    "tokens-8": partial(tokens.from_disk, 8),
    "tokens-64": partial(tokens.from_disk, 64),
    "outages": outages.soak,
}

_PACKAGES = ("numpy", "obstore", "aiohttp", "pyarrow")
_PAGE = publish.ROOT / "benchmarks" / "README.md"

if __name__ == "__main__":
    sys.exit(lines.main("stores", __doc__, ROWS, _PACKAGES, _PAGE))
