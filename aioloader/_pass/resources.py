"""What a loader keeps from one pass to the next. None of it is pickled or survives a fork."""

import atexit
import functools
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import Protocol, cast
from weakref import WeakSet

from aioloader._runners import async_contexts, loop, pool
from aioloader._runners.pool import Thread, ThreadPool
from aioloader._tuning.load import Learnt
from aioloader._workers.isolation import Isolation
from aioloader._workers.precautions import Precautions


class Stoppable(Protocol):
    stopped: bool

    def stop(self) -> None: ...

    def busy(self) -> bool: ...


class Resources:
    """Used on consumers' threads. `release` only signals, so a finaliser may call it."""

    def __init__(self, learnt: dict[Hashable, Learnt]) -> None:
        self.pid = os.getpid()
        self.runs: WeakSet[Stoppable] = WeakSet()
        self.holder = async_contexts.Holder()
        self.learnt = learnt
        kept = learnt.setdefault("precautions", Learnt(None, precautions=Precautions()))
        self.precautions = cast(Precautions, kept.precautions)
        self.released = False
        self._private: loop.PrivateLoop | None = None
        self._persistent: tuple[ThreadPool, Isolation, Stoppable] | None = None
        self._interpreters: Executor | None = None
        _register_exit_hook()
        _all.add(self)

    def add(self, run: Stoppable) -> None:
        self.runs.add(run)

    def recall(self, key: Hashable, fresh: Learnt) -> Learnt:
        """What the last pass learnt about the queue `key`, for this pass to add to."""
        learnt = self.learnt[key] = self.learnt.get(key, fresh).handed_on(fresh)
        return learnt

    def private_loop(self) -> loop.PrivateLoop:
        if self._private is None:
            self._private = loop.acquire(self.holder)
        return self._private

    def interpreters(self, size: int) -> Executor:
        from aioloader._runners.interpreters import start_pool  # needs an optional package

        if self._interpreters is None:
            self._interpreters = start_pool(size)
        return self._interpreters

    @property
    def has_idle_workers(self) -> bool:
        """Whether persistent workers wait for the next pass."""
        return self._persistent is not None and self._persistent[2].stopped

    def threads(
        self, run: Stoppable, persistent: bool, isolate: Callable[[], Isolation]
    ) -> tuple[ThreadPool, Isolation, bool]:
        """Return a pool for `run`, its isolation, and whether it outlasts the run."""
        if not persistent or (self._persistent is not None and not self.has_idle_workers):
            return ThreadPool(self.holder), isolate(), False
        threads, isolation = (
            self._persistent[:2] if self._persistent else (ThreadPool(self.holder), isolate())
        )
        self._persistent = threads, isolation, run
        return threads, isolation, True

    def await_earlier_passes(self) -> None:
        """A stream that was broken off is closed by its worker, and that may change it."""
        if all(run.stopped for run in self.runs):
            pool.join(thread for thread in pool.running() if thread.owner is self.holder)

    def forget_threads(self) -> None:
        persistent, self._persistent = self._persistent, None
        if persistent is not None:
            persistent[0].dismiss()
            persistent[1].release()

    def release(self) -> None:
        if self.released or self.pid != os.getpid():
            return
        self.released = True
        for run in list(self.runs):
            run.stop()
        self.forget_threads()
        self.holder.release()
        if self._interpreters is not None:
            self._interpreters.shutdown(wait=False, cancel_futures=True)
        if (private := self._private) is not None:
            # The loop must outlast the datasets' __aexit__.
            for shared in self.holder.contexts:
                if shared.loop is private.loop and not shared.holders:
                    shared.left.add_done_callback(private.extend())
            private.release(self.holder)

    def leaving(self) -> list[async_contexts.SharedAsyncContext]:
        """After `release`, the contexts that have yet to end."""
        return [
            s
            for s in self.holder.contexts
            if not (s.holders or s.left.done()) and s.loop.is_running()
        ]

    def ending(self) -> list[Thread]:
        """After `release` and once nothing is `leaving`, the threads that have yet to end."""
        private = self._private
        loop_thread = [private.thread] if private is not None and private.abandoned else []
        return pool.awaited([t for t in pool.running() if t.owner is self.holder] + loop_thread)


_all: WeakSet[Resources] = WeakSet()


@functools.cache
def _register_exit_hook() -> None:
    atexit.register(_at_exit)


def _at_exit() -> None:
    """A daemon thread that is inside native code when Python finalises can abort the process."""
    for resources in list(_all):
        resources.release()
    pool.join(pool.running())
