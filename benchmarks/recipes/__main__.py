"""Measure whole-example packing, tokenised text from a store, and saving a large window's state.

Exits non-zero if a row could not be measured.
"""

import sys

from .. import lines, publish
from . import packing, saving, text

ROWS: lines.Rows = {
    "packing": packing.whole_examples,
    "packing-bare": packing.against_bare_loop,
    "tokenised": text.tokenised,
    "state": saving.state,
}

_PACKAGES = ("grain", "pyarrow", "datasets", "tokenizers")
_PAGE = publish.ROOT / "benchmarks" / "README.md"

if __name__ == "__main__":
    sys.exit(lines.main("recipes", __doc__, ROWS, _PACKAGES, _PAGE))
