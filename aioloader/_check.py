"""Finds races by reading the same samples concurrently and serially."""

import contextlib
import copy
import itertools
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from aioloader._loader import AioLoader
from aioloader._options import Auto, check_int
from aioloader._rng import generators
from aioloader._shape import is_stream
from aioloader._stages.chain import OrderedStage, Stage
from aioloader._util.tree import fingerprints
from aioloader._workers import parts

_SAMPLES = 512
_WORKERS = 8
_ROUNDS = 3

Prints = dict[str, bytes]
Reading = list[tuple[Any, Prints]]


@dataclass(frozen=True, slots=True)
class CheckReport:
    """True if the readings agree. Otherwise it names the first sample that differed."""

    verdict: Literal["agree", "race", "unstable"]
    compared: int
    index: Any = None
    """The dataset index, the item's number in a stream, or under `"collate"` the batch's number."""
    field: str | None = None
    stage: str | None = None
    suggestion: str | None = None
    observations: tuple[str, ...] = ()
    """What the reads were seen to do that threads cannot share, and what the loader does then."""

    @property
    def ok(self) -> bool:
        return self.verdict == "agree"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([self._summary(), *(f"seen: {each}" for each in self.observations)])

    def _summary(self) -> str:
        if self.ok:
            return f"ok: concurrent and serial reads agree on {self.compared} samples"
        what = "batch" if self.stage == "collate" else "index"
        place = f"{what} {self.index!r}, field {self.field or '(the whole sample)'}"
        if self.verdict == "race":
            return (
                f"race in {self.stage}: {place} differs when read concurrently. {self.suggestion}"
            )
        return (
            f"unstable {self.stage}: {place} differs even between serial reads. {self.suggestion}"
        )


_ADVICE = {
    ("race", "fetch"): "Threads share something that the loader cannot see, such as a "
    "descriptor or a native library's state. Pass isolation='serial', or keep it on the dataset "
    "and open it on first use.",
    ("race", "transform"): "Threads share state that is not copied for each. Keep it on the "
    "transform object with isolation='auto', or pass num_workers=1.",
    ("race", "collate"): "Threads share state that is not copied for each. Keep it on a collate "
    "object with isolation='auto', or pass num_workers=1.",
}
_ASYNC_ADVICE = (
    "Fetches share state across an await. Keep it in local variables, or pass concurrency=1."
)
_UNSTABLE_ADVICE = (
    "This is not a race: the source changes, a read changes stored data in place, or it draws "
    "randomness that is not routed to the sample. Change only copies, and draw from "
    "aioloader.rng(), with isolate_rng=True."
)


def check(loader: AioLoader[Any], batches: int | None = None) -> CheckReport:
    """Read `loader`'s first batches concurrently and serially, and report whether they agree.

    By default it reads about 512 samples. The loader's epoch and position do not change.
    """
    if not isinstance(loader, AioLoader):
        raise TypeError(f"check() needs an AioLoader, not {type(loader).__name__}")
    check_int("batches", batches, least=1, optional=True)
    _refuse_one_shot(loader)
    trial = _Trial(loader, batches or max(4, _SAMPLES // (loader.batch_size or 8)))
    return replace(_judge(trial, loader), observations=tuple(trial.observations.values()))


def _judge(trial: "_Trial", loader: AioLoader[Any]) -> CheckReport:
    compared = 0
    for stage in ("fetch", "transform", "collate"):
        if stage == "transform" and loader.transform is None:
            continue
        serial = trial.read(stage, concurrent=False)
        compared = compared or len(serial)
        if difference := _compare(serial, trial.read(stage, concurrent=False)):
            return CheckReport("unstable", compared, *difference, stage, _UNSTABLE_ADVICE)
        for _ in range(_ROUNDS):
            if difference := _compare(serial, trial.read(stage, concurrent=True)):
                awaited = stage == "fetch" and loader._spec().shape.awaited
                advice = _ASYNC_ADVICE if awaited else _ADVICE["race", stage]
                return CheckReport("race", compared, *difference, stage, advice)
    return CheckReport("agree", compared)


class _Trial:
    def __init__(self, loader: AioLoader[Any], batches: int) -> None:
        self._loader, self._batches = loader, batches
        self._stream = is_stream(loader.dataset)
        self._indices: list[Any] = []
        self.observations: dict[object, str] = {}
        if not self._stream:
            with _sampler_unmoved(loader):
                source = loader.batch_sampler or loader.sampler
                self._indices = [copy.copy(unit) for unit in itertools.islice(source, batches)]

    def read(self, stage: str, concurrent: bool) -> Reading:
        with self._twin(stage, concurrent) as twin:
            batches = iter(twin)
            assert twin._resources is not None
            precautions = twin._resources.precautions
            precautions.mute()
            reading = self._take(batches, stage, concurrent)
        self.observations = precautions.observations | self.observations
        return reading

    def _take(self, batches: Iterator[Any], stage: str, concurrent: bool) -> Reading:
        loader, seen = self._loader, 0
        reading: Reading = []
        for number in range(self._batches):
            try:
                batch = next(batches)
            except StopIteration:
                break
            except Exception as error:
                if not concurrent:
                    raise
                return [*reading, (None, {f"(it raised {error!r})": b""})]
            if stage == "collate":
                reading.append((number, _prints(batch)))
                continue
            batching = loader.batch_sampler is not None
            samples = batch if batching and isinstance(batch, list) else [batch]
            indices: Any = range(seen, seen + len(samples))
            if not (self._stream or self._regroups(stage)):
                unit = self._indices[number]
                indices = unit if batching and len(unit) == len(samples) else [unit] * len(samples)
            reading += zip(indices, map(_prints, samples), strict=True)
            seen += len(samples)
        return reading

    def _regroups(self, stage: str) -> bool:
        """Whether samples no longer stand for one index each, and are numbered instead."""
        return stage != "fetch" and bool(self._loader._spec().sampling.layout)

    def _twin(self, stage: str, concurrent: bool) -> AioLoader[Any]:
        loader = self._loader
        workers = _WORKERS if isinstance(loader.num_workers, Auto) else loader.num_workers
        spec = loader._spec()
        transform = None if stage == "fetch" else _stages_to_check(loader.transform, concurrent)
        settings: dict[str, Any] = {"isolation": loader.isolation, "rate": loader.rate}
        if self._stream or self._regroups(stage):
            workers = loader.num_workers if self._stream else workers
            settings |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            if not self._stream:
                batching = loader.batch_sampler is not None
                settings["sampler"] = [i for u in self._indices for i in (u if batching else [u])]
        elif loader.batch_sampler is not None:
            settings["batch_sampler"] = self._indices
        else:
            settings |= {"batch_size": None, "sampler": self._indices}
        if not concurrent:
            # A stream's items depend on the worker count, so its readers take turns instead.
            workers = workers if self._stream else min(workers, 1)
            settings["max_buffer_bytes"] = 1
        awaits = transform and any(f.awaits and not f.settings.concurrency for f in spec.functions)
        if awaits or (spec.shape.awaited and not self._stream):
            settings["concurrency"] = loader.concurrency if concurrent else 1
        return AioLoader(
            loader.dataset,
            num_workers=workers,
            collate_fn=loader.collate_fn if stage == "collate" else _as_it_is,
            worker_init_fn=loader.worker_init_fn,
            timeout=loader.timeout,
            transform=transform,
            executor="thread" if stage == "fetch" else loader.executor,
            seed=loader.seed or 0,
            isolate_rng=loader.isolate_rng,
            retries=loader.retries,
            catch=loader.catch,
            on_error="raise" if self._stream and not transform else loader.on_error,
            max_errors=loader.max_errors,
            **settings,
        )


def _stages_to_check(transform: Any, concurrent: bool) -> Any:
    """A stage that only mixes samples cannot race, and would need room for its window."""
    if transform is None or callable(transform):
        return transform
    stages = transform if isinstance(transform, list | tuple) else [transform]
    return [
        replace(s, concurrency=1)
        if isinstance(s, Stage) and s.concurrency and not concurrent
        else s
        for s in stages
        if not (isinstance(s, OrderedStage) and s.keeps_count)
    ]


@contextlib.contextmanager
def _sampler_unmoved(loader: AioLoader[Any]) -> Iterator[None]:
    """Put back whatever reading the sampler draws from or advances."""
    spec = loader._spec()
    used = [*generators.GLOBALS.values(), *spec.sampling.generators(spec.options)]
    states, own = [generators.dump(g) for g in used], spec.sampling.sampler_state()
    try:
        yield
    finally:
        for generator, state in zip(used, states, strict=True):
            generators.load(generator, state)
        if own is not None:
            spec.sampling.stateful.load_state_dict(own)


def _prints(value: Any) -> Prints:
    return dict(fingerprints(value, addresses=False))


def _refuse_one_shot(loader: AioLoader[Any]) -> None:
    for name in ("dataset", "sampler", "batch_sampler"):
        source = getattr(loader, name)
        if isinstance(source, Iterator | AsyncIterator) and not parts.is_plain(type(source)):
            raise ValueError(
                f"check() reads the {name} several times, and a {type(source).__name__} can be "
                "read only once; use a list, or a class whose __iter__ starts afresh"
            )


def _as_it_is(samples: Any) -> Any:
    return samples


def _compare(serial: Reading, other: Reading) -> tuple[Any, str] | None:
    for (index, ours), (_, theirs) in zip(serial, other, strict=False):
        for path in [*theirs, *ours]:
            if ours.get(path) != theirs.get(path):
                return index, path
    if len(serial) != len(other):
        return max(serial, other, key=len)[min(len(serial), len(other))][0], "(missing)"
    return None
