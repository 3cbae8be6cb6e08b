"""Daemon threads that can be given up on, and pools of them."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

GRACE_SECONDS = 0.6
"""How long closing or exiting waits for work that is under way."""


class Thread(threading.Thread):
    def __init__(self, name: str, target: Callable[[], object], owner: object = None) -> None:
        context = contextvars.Context()  # free-threaded Python would pass on the starter's
        super().__init__(name=f"aioloader-{name}", target=context.run, args=(target,), daemon=True)
        self.given_up = False
        self.owner = owner

    def start(self) -> None:
        """Ctrl-C in here can come out as an error of the lock that `threading` waits on."""
        try:
            super().start()
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise

    def give_up(self) -> None:
        """Nobody waits for it again."""
        self.given_up = True


def running() -> list[Thread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, Thread)]


def is_current(thread: Thread) -> bool:
    return thread.ident == threading.get_ident() and thread.is_alive()


def awaited(threads: Iterable[Thread]) -> list[Thread]:
    return [t for t in threads if t.is_alive() and not t.given_up and not is_current(t)]


def join(threads: Iterable[Thread], seconds: float = GRACE_SECONDS) -> None:
    """Wait for `threads`. Nobody waits again for one that is still there after `seconds`."""
    deadline = time.monotonic() + seconds
    for thread in awaited(threads):
        thread.join(max(0.0, deadline - time.monotonic()))
        if thread.is_alive():
            thread.give_up()


class PoolThread:
    """A thread that runs one task after another, and keeps its `state` between them."""

    def __init__(self, id: int, owner: object) -> None:
        self.id = id
        self.state: Any = None
        self.tasks: SimpleQueue[Callable[[PoolThread], None] | None] = SimpleQueue()
        self.thread = Thread(f"worker-{id}", self._work, owner)

    def keep(self, state: Any) -> Any:
        self.state = state
        return state

    def _work(self) -> None:
        try:
            while (task := self.tasks.get()) is not None:
                task(self)
                del task
        finally:
            state, self.state = self.state, None
            if state is not None:
                state.dispose()


class ThreadPool:
    """The worker threads of one pass or, with `persistent_workers`, of one pass after another."""

    def __init__(self, owner: object) -> None:
        self.workers: dict[int, PoolThread] = {}
        self._owner = owner
        self._dismissed = False
        self._lock = threading.Lock()

    def assign(self, id: int, task: Callable[[PoolThread], None]) -> None:
        with self._lock:
            new = id not in self.workers
            if new:
                self.workers[id] = PoolThread(id, self._owner)
            worker = self.workers[id]
        worker.tasks.put(task)
        if self._dismissed:
            worker.tasks.put(None)
        if new:
            try:
                worker.thread.start()
            except BaseException:
                del self.workers[id]
                worker.tasks.put(None)  # After Ctrl-C, the thread may have started even so.
                raise

    def abandoned(self) -> int:
        """How many of the owner's threads, from this pass or earlier ones, are still stuck."""
        return sum(thread.given_up and thread.owner is self._owner for thread in running())

    def abandon(self, id: int) -> None:
        """Let go of a stuck worker. The next task with its id gets a new thread."""
        with self._lock:
            worker = self.workers.pop(id)
        worker.thread.give_up()
        worker.tasks.put(None)

    def dismiss(self) -> None:
        """Have each thread end after its task. Takes no lock, so a finaliser may call it."""
        self._dismissed = True
        for worker in self.workers.copy().values():
            worker.tasks.put(None)
