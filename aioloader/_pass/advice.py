"""What `stats()` suggests for each bottleneck, in settings that this loader would accept."""

import itertools
import sys
from typing import Any

from torch.utils.data import Dataset

from aioloader._pass.spec import Spec
from aioloader._shape import leaves_of
from aioloader._stages.chain import Function, Ordered
from aioloader._stats.meters import Advice, StageInfo
from aioloader._workers.kinds import package_of
from aioloader._workers.parts import parts_of

_LEAVES = 64
"""A concatenation may have very many, and a hint needs only a look at some."""
_CONVERSIONS = {"ToTensor", "PILToTensor", "ToImage"}
_GEOMETRY = {"RandomResizedCrop", "Resize", "RandomCrop", "CenterCrop"}
_FAST = "aioloader.vision.fast({}) runs these torchvision steps faster, with the same crops."


def advice_for(spec: Spec, serial: bool, ordered_readers: bool) -> Advice:
    options = spec.options
    stages = {"fetch": StageInfo(_for_fetch(spec, ordered_readers), options.rate)}
    stages |= {stage.name: _for_stage(stage, spec) for stage in spec.stages}
    if spec.sampling.layout:
        what = "Budget's size function cheaper" if options.budget else "batches larger"
        stages["batch"] = StageInfo(f"Grouping samples takes the most time, so make {what}.")
    stages["collate"] = StageInfo(
        "Make collate_fn cheaper, or move its per-sample work to transform=."
    )
    inline = spec.shape.sync and options.num_workers == 0
    remedies = [] if spec.shape.stream or serial or inline else ["hedge=True"]
    one_by_one = inline or serial or (spec.shape.stream and (options.num_workers or 1) == 1)
    remedies += ["in_order=False"] if options.in_order and not one_by_one else []
    tail = f"A few slow fetches hold up the rest, so try {' or '.join(remedies)}."
    version = "" if sys.version_info >= (3, 14) else ", on Python 3.14 or later,"
    gil = (
        f"Python code holds the GIL, so use free-threaded Python, pass it{version} as a plain "
        "function in transform= with executor='interpreter', or rewrite it with numpy or torch."
    )
    for name, hint in _image_hints(spec).items():
        stages[name] = StageInfo(f"{hint} {stages[name].advice}", stages[name].rate)
        gil = f"{hint} {gil}"
    return Advice(stages, tail if remedies else "", gil)


def _image_hints(spec: Spec) -> dict[str, str]:
    """By stage, where `vision.fast` would help."""
    hints = {
        function.name: _FAST.format("compose")
        for function in spec.functions
        if function.settings.rate is None and _works_on_pillow(function.settings.fn, False)
    }
    leaves = itertools.islice(leaves_of(spec.dataset), _LEAVES)
    for leaf in leaves if spec.options.rate is None else ():
        if isinstance(leaf, Dataset):
            stock = any(_torchvision_name(kind) for kind in type(leaf).__mro__)
            if any(_works_on_pillow(part, stock) for part in parts_of(leaf).values()):
                return {**hints, "fetch": _FAST.format("dataset")}
    return hints


def _works_on_pillow(transform: Any, given_pillow: bool) -> bool:
    """Goes by names, to import nothing. Only a Pillow image is cropped, then converted."""
    composed = _torchvision_name(type(transform)) == "Compose"
    for step in transform.transforms if composed else [transform]:
        name = _torchvision_name(type(step))
        if name in _CONVERSIONS:
            return given_pillow
        given_pillow = given_pillow or name in _GEOMETRY
    return False


def _torchvision_name(kind: type) -> str | None:
    return kind.__name__ if package_of(kind) == "torchvision" else None


def _for_fetch(spec: Spec, ordered_readers: bool) -> str:
    if spec.options.rate is not None:
        return f"Fetches are paced at rate={spec.options.rate}; raise it if the source allows."
    if spec.shape.sharded:
        leaves = itertools.islice(spec.dataset.leaves, _LEAVES)
        own = [each for leaf in leaves for each in getattr(leaf, "_remedies", list)()]
        remedies = dict.fromkeys([*own, "make the data closer or cheaper to parse"])
        return f"One thread reads the files, so {', or '.join(remedies)}."
    if spec.shape.stream:
        split = (
            "" if spec.shape.awaited else ", or split it by get_worker_info() and set num_workers"
        )
        return f"A stream is read one item at a time, so move its slow work to transform={split}."
    if ordered_readers:
        return (
            "The dataset has a state_dict(), so each worker reads whole batches in order. Set "
            "num_workers, or if reading does not change that state, pass isolation='copy'."
        )
    limits = "concurrency" if spec.shape.awaited else "num_workers"
    return (
        f"Make the dataset's read cheaper or closer, or lift any limit on {limits} or the "
        "client's connections."
    )


def _for_stage(stage: Function | Ordered, spec: Spec) -> StageInfo:
    if isinstance(stage, Ordered):
        return StageInfo(
            f"The {stage.name} stage runs on your thread; give it fewer, larger samples."
        )
    own, workers = stage.settings, None if spec.shape.sharded else spec.options.num_workers
    what = "the transform" if stage.name == "transform" else f"the {stage.name} stage"
    if own.rate is not None:
        advice = f"The {stage.name} stage is paced at rate={own.rate}; raise it if that is allowed."
    elif workers is not None and not stage.awaits and (own.concurrency or workers) >= workers:
        advice = f"Make {what} cheaper, or raise num_workers, now {workers}, or leave it unset."
    elif own.concurrency is not None:
        advice = f"Make {what} cheaper, or raise its concurrency, now {own.concurrency}."
    elif stage.awaits:
        advice = f"Make {what} wait less, or lift any limit on concurrency or its connections."
    else:
        advice = f"Make {what} cheaper, give it more cores, or move it to the GPU."
    return StageInfo(advice, own.rate)
