"""What the loader's threads take over from the consumer's, as a forked worker would."""

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from aioloader._util import devices

T = TypeVar("T")

_VARIABLES = (("distributed.worker", "_worker_cvar"),)
"""Behind Dask's `get_worker` and `get_client`. A whole context is not copied, since it also says
which event loop, task and sample the consumer is in."""


class Inherited:
    """Made on the thread that is inherited from."""

    def __init__(self) -> None:
        self._device = devices.backend.in_use()
        found = (getattr(sys.modules.get(module), name, None) for module, name in _VARIABLES)
        variables = [each for each in found if isinstance(each, ContextVar)]
        self._values = {v: value for v in variables if (value := v.get(None)) is not None}

    def choose_device(self) -> None:
        """It is never undone: going back to device 0 would make a context on that device."""
        if self._device is not None and self._device != devices.backend.in_use():
            devices.backend.choose(self._device)

    def context(self) -> Context:
        """A new context, for a task."""
        context = Context()
        for variable, value in self._values.items():
            context.run(variable.set, value)
        return context

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` in this thread's own context, which may outlast the call."""
        self.choose_device()
        tokens = [variable.set(value) for variable, value in self._values.items()]
        try:
            return function(*args)
        finally:
            for token in tokens:
                token.var.reset(token)
