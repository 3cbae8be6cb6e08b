"""Makes `get_worker_info()` and `current_process()` answer for the calling worker."""

import contextlib
import copy
import dataclasses
import multiprocessing.process
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data._utils import worker

from aioloader._compat.patching import redirect


class Identity:
    """Who the running worker is, and whether any code has asked."""

    def __init__(
        self,
        id: int,
        num_workers: int,
        seed: int,
        dataset: Any,
        precautions: Any,
        copy: Any,
    ) -> None:
        fields: dict[str, Any] = {"id": id, "num_workers": num_workers, "seed": seed}
        if dataclasses.is_dataclass(worker.WorkerInfo) and hasattr(
            worker.WorkerInfo, "worker_method"
        ):
            fields["worker_method"] = "thread"
        self.info = worker.WorkerInfo(**fields, dataset=dataset)
        self.asked = False
        self.precautions, self.copy = precautions, copy
        self.on_exit = contextlib.ExitStack()
        self.environment: dict[str, str | None] = {}
        """What it has set in `os.environ`."""
        self._handlers: dict[int, Any] = {}

    def set_handler(self, signal: int, handler: Any, inherited: Any) -> Any:
        """Return the handler that this worker believes it had."""
        before, self._handlers[signal] = self._handlers.get(signal, inherited), handler
        return before


IDENTITY: ContextVar[Identity | None] = ContextVar("aioloader.identity", default=None)


def install() -> None:
    redirect(worker.get_worker_info, _get_worker_info)
    redirect(multiprocessing.process.current_process, _current_process)
    redirect(torch.UntypedStorage._new_shared.__func__, _new_shared)  # type: ignore[attr-defined]


def _get_worker_info(original: Any) -> Any:
    identity = IDENTITY.get()
    if identity is None:
        return original()  # set in DataLoader's own worker processes
    identity.asked = True
    return identity.info


def _current_process(original: Any) -> Any:
    """Libraries tell a worker from the trainer by the process's name, and workers by its number."""
    if (identity := IDENTITY.get()) is None:
        return original()
    process, number = copy.copy(original()), identity.info.id + 1
    process._identity, process._name = (*process._identity, number), f"Process-{number}"
    return process


def _new_shared(original: Any, cls: Any, size: int, *, device: Any = "cpu") -> Any:
    """Collate functions that see worker info allocate shared memory, to save a copy."""
    if IDENTITY.get() is None:
        return original(cls, size, device=device)
    return cls(size, device=device)
