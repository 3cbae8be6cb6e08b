"""Measure Shards on a loopback store with latency and a cap on each connection's bandwidth.

Exits non-zero if a row could not be measured.
"""

import sys

from .. import lines, publish
from . import costs, parquet, tables, tar

ROWS: lines.Rows = {
    "jpegs": tar.jpegs,
    "bytes": tar.plain,
    "parquet": parquet.text,
    "table": tables.numbers,
    "table-text": tables.with_text,
    "share": costs.share,
    "resume": costs.resume,
    "start": costs.start,
    "memory": costs.memory,
}

_PACKAGES = ("obstore", "pyarrow", "webdataset", "datasets", "torchvision", "simplejpeg")
_PAGE = publish.ROOT / "benchmarks" / "README.md"

if __name__ == "__main__":
    sys.exit(lines.main("shards", __doc__, ROWS, _PACKAGES, _PAGE))
