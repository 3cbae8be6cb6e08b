"""Runs chunks of a stage on an executor, with the draws that threads would give."""

import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Protocol

from aioloader._compat import thread_state
from aioloader._rng import torch_draws
from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._workers import routing, setup

Done = tuple[list[Any], BaseException | None, float]
"""The results up to the first failure, that failure, and the seconds spent computing."""


class Remote(Protocol):
    def submit(
        self, transform: Any, samples: list[Any], key: int, positions: Sequence[int]
    ) -> Future[Any]: ...

    def unpack(self, result: Any) -> Done: ...


class RemoteTraceback(Exception):
    """The cause of an exception that left its traceback in another interpreter or process."""


def with_remote_traceback(error: BaseException | None, text: str) -> BaseException | None:
    if error is not None and error.__traceback__ is None:
        error.__cause__ = RemoteTraceback("\n" + text)
    return error


class OnExecutor:
    def __init__(self, executor: Executor, routed: bool) -> None:
        self._executor = executor
        self._routed = routed

    def submit(
        self, transform: Any, samples: list[Any], key: int, positions: Sequence[int]
    ) -> Future[Any]:
        return self._executor.submit(_Chunk(transform, samples, key, positions, self._routed))

    def unpack(self, result: Any) -> Done:
        values, error, text, seconds = result.fields
        return values, with_remote_traceback(error, text), seconds


class _Result:
    def __init__(self, *fields: Any) -> None:
        self.fields = fields


class _Chunk:
    """One opaque callable, because Dask looks inside, and rewrites, lists and tuples."""

    def __init__(
        self,
        transform: Callable[[Any], Any],
        samples: list[Any],
        key: int,
        positions: Sequence[int],
        routed: bool,
    ) -> None:
        self.transform, self.samples = transform, samples
        self.key, self.positions, self.routed = key, positions, routed

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.routed:
            setup.install(route_draws=True)
            routing.route_function(self.transform)

    def __call__(self) -> _Result:
        values: list[Any] = []
        began = time.perf_counter()
        token = RNG_CONTEXT.set(None)
        try:
            with torch_draws.switched_on(self.routed), thread_state.single_threaded():
                for sample, position in zip(self.samples, self.positions, strict=True):
                    RNG_CONTEXT.set(RngContext(self.key, position, routed=self.routed))
                    values.append(self.transform(sample))
        except Exception as error:
            return _Result(values, error, traceback.format_exc(), time.perf_counter() - began)
        finally:
            RNG_CONTEXT.reset(token)
        return _Result(values, None, "", time.perf_counter() - began)
