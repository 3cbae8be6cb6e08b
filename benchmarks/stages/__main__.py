"""Measure pipelines of stages against their peers, Budget's padding, and what a stage costs.

Exits non-zero if a row could not be measured.
"""

import sys

from .. import lines
from . import cost, padding, text, urls

ROWS: lines.Rows = {
    "urls": urls.urls,
    "text": text.text,
    "padding": padding.padding,
    "stage-cost": cost.stage_cost,
}

_PACKAGES = ("spdl", "aiohttp", "uvloop", "pillow", "datasets", "transformers", "tokenizers")

if __name__ == "__main__":
    sys.exit(lines.main("stages", __doc__, ROWS, _PACKAGES))
