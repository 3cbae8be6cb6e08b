"""`Stage`, and the checked list of stages that `transform=` stands for."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from aioloader._engine.protocols import Window
from aioloader._options import Options, check_executor, check_int, check_positive

_RESERVED = ("fetch", "collate", "batch", "consumer", "gil", "wait")
_MOST_STAGES = 256


@dataclass(frozen=True)
class Stage:
    """A function in `transform=[...]` with settings of its own.

    Args:
        fn: A plain, `async def` or generator function of one sample.
        name: What errors, `stats()` and the trace call it. By default, the function's name.
        concurrency: How many calls run at once. By default it is tuned.
        rate: Calls started a second, evenly paced, retries included.
        executor: Where a plain function runs, in place of the loader's `executor`.
        retries: Further attempts after an error that the loader's `catch` covers.
        batch: Call `fn` with lists of up to this many samples. It returns as many results.
    """

    fn: Callable[[Any], Any]
    _: KW_ONLY
    name: str | None = None
    concurrency: int | None = None
    rate: float | None = None
    executor: Literal["thread", "interpreter"] | Executor | None = None
    retries: int = 0
    batch: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"Stage needs a function of one sample, not {self.fn!r}")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise TypeError(f"a Stage's name must be some text, not {self.name!r}")
        if self.name in _RESERVED:
            raise ValueError(f"the loader uses the name {self.name!r} itself; choose another")
        check_int("a Stage's concurrency", self.concurrency, least=1, optional=True)
        check_positive("a Stage's rate", self.rate, "starts a second")
        check_int("a Stage's retries", self.retries, least=0)
        check_int("a Stage's batch", self.batch, least=1, optional=True)
        if self.batch is not None and _kind_of(self.fn)[1]:
            raise ValueError(
                f"with batch=, a function returns a list of results, and {_name_of(self.fn)} is a "
                "generator; return a list, and filter or split the results in the next stage"
            )
        if self.executor is not None:
            check_executor(self.executor)
        if self.executor not in (None, "thread") and any(_kind_of(self.fn)):
            raise ValueError(
                f"executor= runs plain functions only, and {_name_of(self.fn)} is async or a "
                "generator; move its CPU work to a plain stage of its own"
            )


class OrderedStage(ABC):
    """A stage that sees the samples one at a time and in order, and may hold some back."""

    keeps_count: ClassVar[bool] = False
    """Whether the stage gives exactly one output for each input."""

    @abstractmethod
    def open(self, seed: int) -> Window:
        """Return an empty window for one pass. A checkpoint is matched by the stage's `repr`."""

    def untouched(self, snapshot: Any) -> Any:
        """The part of a window's `snapshot` that names inputs of which nothing has come out yet."""
        return snapshot


class Function(NamedTuple):
    name: str
    number: int
    """The function's place among the functions, which keys its draws."""
    settings: Stage
    awaits: bool
    yields: bool
    executor: Literal["thread", "interpreter"] | Executor

    @property
    def ordinary(self) -> bool:
        """Whether the function has no settings of its own, so that it can share a job."""
        own = self.settings
        return (own.concurrency, own.rate, own.retries, self.executor) == (None, None, 0, "thread")


class Ordered(NamedTuple):
    name: str
    stage: OrderedStage


Chain = tuple[Function | Ordered, ...]


def parse(options: Options) -> Chain:
    transform = options.transform
    if callable(transform) and not _is_stage_class(transform):
        # A lone generator function makes a generator of each sample.
        awaits, yields = _kind_of(transform)
        awaits &= not yields
        executor = "thread" if awaits else options.executor
        return (Function("transform", 0, Stage(transform), awaits, False, executor),)
    listed = isinstance(transform, list | tuple)
    entries = list(transform) if listed else [] if transform is None else [transform]
    if len(entries) > _MOST_STAGES:
        raise ValueError(f"transform= has {len(entries)} stages, and the limit is {_MOST_STAGES}")
    stages = [
        _checked(entry, f"transform[{n}]" if listed else "transform")
        for n, entry in enumerate(entries)
    ]
    names = _names(stages)
    chain: list[Function | Ordered] = []
    for name, stage in zip(names, stages, strict=True):
        if isinstance(stage, OrderedStage):
            chain.append(Ordered(name, stage))
            continue
        awaits, yields = _kind_of(stage.fn)
        executor = stage.executor or ("thread" if awaits or yields else options.executor)
        chain.append(Function(name, len(functions_in(chain)), stage, awaits, yields, executor))
    return tuple(chain)


def functions_in(chain: Chain | list[Function | Ordered]) -> list[Function]:
    return [stage for stage in chain if isinstance(stage, Function)]


def is_generator_function(function: Any) -> bool:
    return callable(function) and _kind_of(function)[1]


def _checked(entry: Any, where: str) -> Stage | OrderedStage:
    if isinstance(entry, Stage | OrderedStage):
        return entry
    if _is_stage_class(entry):
        raise TypeError(f"{where} is the class {entry.__name__}; write {entry.__name__}(...)")
    if callable(entry):
        return Stage(entry)
    hint = "use a function, Stage, Shuffle or Pack, or one flat list of them"
    if inspect.iscoroutine(entry) or inspect.isgenerator(entry) or inspect.isasyncgen(entry):
        hint = "pass the function itself, without calling it"
    elif type(entry).__name__ == "Budget":
        hint = "pass it as budget="
    raise TypeError(f"{where} must be callable or a stage, not {entry!r:.100}; {hint}")


def _is_stage_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Stage | OrderedStage)


def _names(stages: list[Stage | OrderedStage]) -> list[str]:
    given = [stage.name for stage in stages if isinstance(stage, Stage) and stage.name]
    for name in given:
        if given.count(name) > 1:
            raise ValueError(f"two stages have name={name!r}; give each its own")
    taken, names = {*given, *_RESERVED}, []
    for stage in stages:
        if isinstance(stage, Stage) and stage.name:
            names.append(stage.name)
            continue
        name = base = _name_of(stage.fn if isinstance(stage, Stage) else stage)
        number = 1
        while name in taken:
            name = f"{base}#{(number := number + 1)}"
        taken.add(name)
        names.append(name)
    return names


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def _kind_of(function: Any) -> tuple[bool, bool]:
    """Whether a call must be awaited, and whether it yields."""
    while isinstance(function, functools.partial):
        function = function.func
    forms = (function, type(function).__call__)
    if any(map(inspect.isasyncgenfunction, forms)):
        return True, True
    return any(map(inspect.iscoroutinefunction, forms)), any(
        map(inspect.isgeneratorfunction, forms)
    )
