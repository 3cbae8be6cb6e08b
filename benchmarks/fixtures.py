"""What the workloads share: the stores, the JPEGs and two calibrations. Each is made once."""

import importlib.util
import os
import resource
import tempfile
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch

from . import store
from .isolate import in_child
from .spin import spin

SAMPLE_SECONDS = 0.003
STEP_SECONDS = 0.025
THUMBNAIL = 64

# The colour photographs inside scikit-image's wheel. Its others would be downloaded.
_PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)


class Fixtures(ExitStack):
    """Read the properties in the parent, so that every child gets the same ones."""

    def __enter__(self) -> Self:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        # Children are killed, so they leave their temporary files behind.
        self.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = str(self.folder)
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = store.HOST
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return self

    @cached_property
    def port(self) -> int:
        return self.enter_context(store.serve())

    @cached_property
    def thumbnail_port(self) -> int:
        """A store whose every object is a JPEG of THUMBNAIL pixels a side."""
        path = self.folder / "thumbnail.jpg"
        in_child(partial(_write_jpeg, _PHOTOGRAPHS[0], (THUMBNAIL, THUMBNAIL), path))
        return self.enter_context(store.serve(path))

    def jpegs(self, size: tuple[int, int] = (500, 375)) -> Path:
        root = self.folder / "jpegs-{}x{}".format(*size)
        if not root.exists():
            in_child(partial(_write_jpegs, root, size))
        return root

    @cached_property
    def turns(self) -> int:
        """Turns of the pure-Python loop that take SAMPLE_SECONDS."""
        return in_child(partial(_calibrate, partial(spin, index=0), 50_000, SAMPLE_SECONDS))

    @cached_property
    def step(self) -> Callable[[], None]:
        """A training step: as many small torch ops as take STEP_SECONDS when undisturbed."""
        return partial(_train, in_child(partial(_calibrate, _train, 200, STEP_SECONDS)))


def _train(ops: int) -> None:
    weights = torch.ones(24_000)
    for _ in range(ops):
        weights.cumsum(0)  # Tens of microseconds, on one thread, with the GIL released.


def _calibrate(work: Callable[[int], object], trial: int, seconds: float) -> int:
    taken = min(timeit.repeat(partial(work, trial), number=1, repeat=150))
    return round(trial * seconds / taken)


def _write_jpegs(root: Path, size: tuple[int, int]) -> None:
    for name in _PHOTOGRAPHS:
        folder = root / Path(name).stem
        folder.mkdir(parents=True)
        _write_jpeg(name, size, folder / "photograph.jpg")


def _write_jpeg(name: str, size: tuple[int, int], path: Path) -> None:
    from PIL import Image

    source = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    Image.open(source / name).convert("RGB").resize(size).save(path, quality=90)
