"""Rate against core count and, where there is a GPU, ResNet-50's step time and idle share.

It is sized for ten minutes and needs no network. Exits non-zero if something could not be timed.
"""

import argparse
import os
import sys

import torch

from .. import publish
from ..fixtures import Fixtures
from ..isolate import in_child
from . import resnet, scaling


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    available, add = len(os.sched_getaffinity(0)), parser.add_argument
    add("--cores", nargs="+", type=int, help="core counts (default: up to six, from 1 to all)")
    add("--only", nargs="+", choices=scaling.NAMES, default=scaling.NAMES, help="workloads")
    add("--seconds", type=float, default=3, help="length of each timed run (default: 3)")
    add("--device", help="where ResNet-50 trains, such as cpu (default: a GPU, or it is left out)")
    add("--batch-size", type=int, default=128, help="ResNet-50's batch size (default: 128)")
    args = parser.parse_args()
    args.cores = args.cores or scaling.core_counts(available)
    if not all(1 <= count <= available for count in args.cores):
        parser.error(f"--cores must be from 1 to {available}, which this process may use")
    if args.seconds <= 0 or args.batch_size < 2:
        parser.error("--seconds must be positive, and --batch-size at least 2 for batch norm")
    return args


def main() -> int:
    args = parse()
    # CUDA does not survive a fork, so only children may start it.
    device = args.device or in_child(lambda: "cuda" if torch.cuda.is_available() else None)
    with Fixtures() as fixtures:
        text, complete = scaling.table(fixtures, args.only, args.cores, args.seconds)
        print(text, end="\n\n", flush=True)
        if device is None:
            print("There is no GPU, so ResNet-50 was left out. `--device cpu` runs it.", end="\n\n")
        else:
            text, trained = resnet.table(fixtures, device, args.batch_size, args.seconds)
            print(text, end="\n\n")
            complete &= trained
    print(f"{publish.environment('torchvision', 'pillow', 'simplejpeg')}.")
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
