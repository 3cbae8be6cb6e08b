"""A worker's own values of globals and process settings, put in place for its serial calls."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from aioloader._workers import disposal, kinds, parts, process
from aioloader._workers.copies import Copy, fresh_cache
from aioloader._workers.inspection import Finding
from aioloader._workers.precautions import Precautions
from aioloader._workers.variables import Variable


class OwnGlobals:
    def __init__(self, copy: Copy, precautions: Precautions) -> None:
        self._copy, self._precautions = copy, precautions
        self.settings = process.Settings()
        self._values: dict[Hashable, Any] = {}
        self._displaced: list[tuple[Variable, Any]] | None = None
        """While the worker's values are in place, those that they took the place of."""
        self._copying = False

    @property
    def in_use(self) -> bool:
        return self._displaced is not None or self._copying

    def take_over(self, findings: list[Finding]) -> None:
        """Keep the changed variables for this worker, and give the trainer its own back."""
        changed = {finding.variable: False for finding in findings}
        changed |= {finding.variable: True for finding in findings if finding.rebinds}
        for variable, is_new in changed.items():
            value = variable.get()
            self._values[variable.identity] = value if is_new else self._own_value(value)
            self._precautions.swap(variable.identity, variable)
            if type(value) is kinds.CACHE:
                value.cache_clear()
        for finding in reversed(findings):
            if finding.rebinds or not changed[finding.variable]:
                finding.undo()
        for variable in changed if self._displaced is not None else ():
            self._swap_in(variable)

    def _own_value(self, value: Any) -> Any:
        if type(value) is kinds.CACHE:
            return fresh_cache(value, value.__wrapped__)
        try:
            self._copying = True
            return value if value is parts.ABSENT else self._copy.of(value)
        finally:
            self._copying = False

    def _swap_in(self, variable: Variable) -> None:
        assert self._displaced is not None
        theirs = variable.get()
        if variable.identity not in self._values:
            self._values[variable.identity] = self._own_value(theirs)
        self._displaced.append((variable, theirs))
        variable.set(self._values[variable.identity])

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the worker's own settings and values in place. The caller must hold the turn."""
        displaced: list[tuple[Variable, Any]] = []
        self._displaced = displaced
        try:
            self.settings.enter()
            for variable in self._precautions.swapped.values():
                self._swap_in(variable)
            yield
        finally:
            self._displaced = None
            for variable, theirs in reversed(displaced):
                self._values[variable.identity] = variable.get()
                variable.set(theirs)
            self.settings.leave()

    def dispose(self) -> None:
        disposal.dispose([self._values])
        self._values.clear()
