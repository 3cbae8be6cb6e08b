"""Measure aioloader's start-up, its memory and what each feature costs.

Exits non-zero if a row could not be measured.
"""

import sys

from .. import lines
from . import counters, gil, interrupt, memory, objects, randomness, startup

ROWS: lines.Rows = {
    "first-batch": startup.first_batch,
    "billion": startup.billion,
    "scale": memory.scale,
    "paths": memory.paths,
    "rng-jpeg": randomness.jpeg,
    "rng-idle": randomness.idle,
    "statistics": counters.counters,
    "gil": gil.images,
    "ctrl-c": interrupt.ctrl_c,
    "objects": objects.object_folder,
}

if __name__ == "__main__":
    sys.exit(lines.main("costs", __doc__, ROWS, ("torchvision", "simplejpeg", "obstore")))
