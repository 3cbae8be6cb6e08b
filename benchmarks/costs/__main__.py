"""Measure aioloader's start-up, its memory and what each feature costs.

The serial row needs free-threaded Python, and runs only when --only names it.
Exits non-zero if a row could not be measured.
"""

import sys

from .. import lines
from . import (
    counters,
    gil,
    idle,
    interrupt,
    isolation,
    memory,
    objects,
    randomness,
    serial,
    startup,
)

ROWS: lines.Rows = {
    "engine": idle.engine,
    "draws": idle.draws,
    "serial": serial.per_batch,
    "isolation": isolation.first_batch,
    "first-batch": startup.first_batch,
    "billion": startup.billion,
    "scale": memory.scale,
    "paths": memory.paths,
    "rng-jpeg": randomness.jpeg,
    "statistics": counters.counters,
    "gil": gil.images,
    "ctrl-c": interrupt.ctrl_c,
    "objects": objects.object_folder,
}
_PACKAGES = ("torchvision", "simplejpeg", "obstore", "transformers")

if __name__ == "__main__":
    sys.exit(lines.main("costs", __doc__, ROWS, _PACKAGES, on_request=["serial"]))
