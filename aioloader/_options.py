"""The loader's settings, validated and frozen for one pass."""

import inspect
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import MISSING, dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, Self

import torch

from aioloader._util.errors import BUGS, on_wrong_loop

Catch = type[BaseException] | tuple[type[BaseException], ...]


class Auto(int):
    """Stands for an argument left at `None`, in an attribute that frameworks read as an int.

    A loader that is rebuilt from such an attribute is still tuned while running.
    """

    def __repr__(self) -> str:
        return f"auto({int(self)})"

    __str__ = int.__repr__


@dataclass(frozen=True, slots=True)
class Options:
    num_workers: int | None
    prefetch_factor: int | None
    persistent_workers: bool
    in_order: bool
    timeout: float
    pin_memory: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    generator: torch.Generator | None
    transform: Any
    executor: Literal["thread", "interpreter"] | Executor
    concurrency: int | None
    event_loop: str
    max_buffer_bytes: int
    isolation: str
    seed: int | None
    isolate_rng: bool
    shard: tuple[int, int] | bool | None
    retries: int
    sample_timeout: float | None
    hedge: bool
    on_error: str
    catch: Catch | None
    max_errors: int | None
    device: torch.device | str | int | None
    progress: bool | str
    rate: float | None
    budget: Any
    max_wait: float | None
    steps: int | None
    even: bool
    snapshot_every_n_steps: int | None
    group_by: Callable[[Any], Any] | None
    overlap_copies: bool = True
    """Batches go to the device on a stream of their own. Only adapters switch this off."""
    patched: bool = False
    """It serves a DataLoader, which can save no state and so asks for none."""
    imitates: bool = False
    """Workers do exactly what DataLoader's processes would, with the same batches and draws."""

    @classmethod
    def of(cls, loader: object) -> Self:
        """Read the settings from `loader`'s attributes, which may have been changed."""
        values = {f.name: getattr(loader, f.name) for f in fields(cls) if f.default is MISSING}
        values["overlap_copies"] = getattr(loader, "_overlap_copies", True)
        values["patched"], values["imitates"] = getattr(loader, "_served_as", (False, False))
        for name, value in values.items():
            if isinstance(value, Auto):
                values[name] = None
            elif isinstance(value, Integral) and not isinstance(value, int):
                values[name] = int(value)
            elif isinstance(value, list | set) and name in ("catch", "shard"):
                values[name] = tuple(value)
        return cls(**values)

    def __post_init__(self) -> None:
        check_int("num_workers", self.num_workers, least=0, optional=True)
        check_int("prefetch_factor", self.prefetch_factor, least=1, optional=True)
        check_int("concurrency", self.concurrency, least=1, optional=True)
        check_int("seed", self.seed, least=None, optional=True)
        check_int("max_buffer_bytes", self.max_buffer_bytes, least=1)
        check_int("retries", self.retries, least=0)
        check_int("max_errors", self.max_errors, least=0, optional=True)
        check_int("steps", self.steps, least=1, optional=True)
        check_int("snapshot_every_n_steps", self.snapshot_every_n_steps, least=0, optional=True)
        check_positive("rate", self.rate, "starts a second")
        check_positive("max_wait", self.max_wait, "seconds")
        check_positive("sample_timeout", self.sample_timeout, "seconds")
        _check_choice("event_loop", self.event_loop, ("auto", "private"))
        _check_choice("isolation", self.isolation, ("auto", "copy", "shared", "serial"))
        _check_choice("on_error", self.on_error, ("raise", "drop", "replace"))
        for name in ("isolate_rng", "hedge", "even"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.progress, bool | str):
            raise TypeError(f"progress must be True, False or a name, not {self.progress!r}")
        for name in ("collate_fn", "worker_init_fn"):
            _check_function(name, getattr(self, name))
        self._check_group_by()
        if self.generator is not None and not isinstance(self.generator, torch.Generator):
            raise TypeError(
                f"generator must be a torch.Generator, not {self.generator!r}; "
                "to give a number, use seed="
            )
        check_executor(self.executor)
        self._check_shard()
        self._check_catch()
        self._check_device()

    @property
    def guarded(self) -> bool:
        """Whether a fetch may be given up on while it runs."""
        return self.hedge or self.sample_timeout is not None

    def catches(self, error: BaseException) -> bool:
        """Whether `retries` and `on_error` apply to `error`."""
        if self.catch is not None:
            return isinstance(error, self.catch)
        return isinstance(error, Exception) and not (
            isinstance(error, BUGS) or on_wrong_loop(error)
        )

    def _check_group_by(self) -> None:
        if self.group_by is not None and (not callable(self.group_by) or _is_async(self.group_by)):
            raise TypeError(
                "group_by must be a plain function of one sample, as in "
                f"group_by=lambda sample: sample['image'].shape, not {self.group_by!r}"
            )

    def _check_shard(self) -> None:
        if self.shard is None or isinstance(self.shard, bool):
            return
        if not isinstance(self.shard, tuple) or len(self.shard) != 2:
            raise TypeError(f"shard must be (rank, world_size) or True, not {self.shard!r}")
        rank, world = self.shard
        check_int("shard's world_size", world, least=1)
        check_int("shard's rank", rank, least=0)
        if rank >= world:
            raise ValueError(f"shard=(rank, world_size) needs rank < world_size, not {self.shard}")

    def _check_catch(self) -> None:
        if self.catch is not None:
            kinds = self.catch if isinstance(self.catch, tuple) else (self.catch,)
            if not all(isinstance(k, type) and issubclass(k, Exception) for k in kinds):
                raise TypeError(
                    f"catch must be an Exception subclass or a tuple of them, not {self.catch!r}"
                )

    def _check_device(self) -> None:
        if self.device is None:
            return
        try:
            kind = torch.device(self.device).type
        except RuntimeError as error:
            raise ValueError(f"device={self.device!r} is not usable: {error}") from None
        backend = getattr(torch, kind, None)
        if hasattr(backend, "is_available") and not backend.is_available():  # type: ignore[union-attr]
            raise ValueError(f"device={self.device!r}, but torch finds no {kind} device here")


def check_int(name: str, value: object, *, least: int | None, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int{' or None' * optional}, not {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def check_positive(name: str, value: object, unit: str) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {unit} or None, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, or None for no limit: {value}")


def check_executor(executor: object) -> None:
    if executor not in ("thread", "interpreter") and not isinstance(executor, Executor):
        raise (ValueError if isinstance(executor, str) else TypeError)(
            "executor must be 'thread', 'interpreter' or a concurrent.futures.Executor, "
            f"not {executor!r}"
        )
    if executor == "interpreter" and sys.version_info < (3, 14):
        raise ValueError(
            "executor='interpreter' needs Python 3.14 or later, and this is "
            f"{sys.version.split()[0]}; use executor='thread' or pass an Executor"
        )


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _check_function(name: str, value: object) -> None:
    if value is None:
        return
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")
    if _is_async(value):
        raise TypeError(
            f"{name} runs on a worker thread, so it cannot be async; "
            "await I/O in the dataset's `async def __getitem__`, or in transform="
        )
