"""Stand-ins for large arrays and tensors, which keep a worker's writes from the original.

Reading a small part lends the worker a copy of that part. At the first write, to the array or to a
part that was lent, the worker gets a private copy of the whole.
"""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from aioloader._workers import memory
from aioloader._workers.kinds import StandIn
from aioloader._workers.views import Owner

_RECENT = 2
_WRITING = frozenset({"fill", "sort", "put", "partition", "copyto", "place", "putmask", "at"})
_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_IN_PLACE = frozenset({"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)})


class Lender:
    """One worker's access to one large block of memory."""

    def __init__(self, array: Any, owner: Owner, blocks: memory.PrivateBlocks) -> None:
        self._block, self._owner, self._blocks = memory.bytes_of(array), owner, blocks
        self._low, self._high = memory.bounds(array)
        self.private: Any = None
        self.held: list[tuple[Any, Any]] = []
        """The stand-ins that are in the worker's objects, each with the array that it is for."""
        self._loans: list[list[Any]] = []
        """Each has a part of the original, its copy, and the values that the copy was left with."""
        self.lent = 0
        """How many results it has looked at, which is what a guard costs."""

    @property
    def is_private(self) -> bool:
        return self.private is not None

    def lent_blocks(self) -> list[int]:
        """The addresses of the copies that this job has been lent."""
        return [memory.bounds(lent)[0] for _, lent, _ in self._loans if lent.nbytes]

    def guard(self, array: Any) -> Any:
        if self.private is not None:
            return self.current(array)
        if isinstance(array, torch.Tensor):
            guard: Any = torch.Tensor._make_subclass(GuardedTensor, array)
        else:
            guard = (array := read_only(array)).view(GuardedArray)
        guard._lender, guard._array = self, array
        return guard

    def hold(self, array: Any, trusted: bool = False) -> Any:
        self.held.append((guard := read_only(array) if trusted else self.guard(array), array))
        return guard

    def current(self, array: Any) -> Any:
        """`array` as the worker's writes have left it."""
        for loan in self._loans[-_RECENT:]:
            self._write_back(loan)
        return array if self.private is None else memory.rebased(array, self._low, self.private)

    def own(self, array: Any) -> Any:
        """`array`, in the worker's private copy of the block."""
        if self.private is None:
            self.private = self._blocks.copy(self._block)
            for guard, held in self.held:
                self._owner.replace(guard, memory.rebased(held, self._low, self.private))
        return memory.rebased(array, self._low, self.private)

    def unguard(self, trusted: bool) -> None:
        """Give the worker the array itself if it is `trusted` not to write, and else its own."""
        held, self.held = self.held, []
        for stand_in, array in held:
            direct = read_only(array) if trusted and self.private is None else self.own(array)
            self._owner.replace(stand_in, direct)
            self.held += [(direct, array)] * (self.private is None)

    def lend(self, part: Any) -> Any:
        """Return what the worker may have of a result that it has computed from the array."""
        self.lent += 1
        if type(part) in (tuple, list):
            return type(part)(map(self.lend, part))
        if not (memory.is_array(part) and self._low <= memory.address_of(part) < self._high):
            return part
        if part.nbytes > memory.SMALL_BYTES:
            return self.guard(part)
        if not self._loans:
            self._owner.settle_later(self._settle)
        self._loans.append([part, lent := memory.duplicate(part), part])
        return lent

    def _write_back(self, loan: list[Any]) -> None:
        part, lent, before = loan
        if lent.shape == before.shape and not memory.is_same(lent, before):
            loan[2] = memory.duplicate(lent)
            memory.overwrite(self.own(part), lent)

    def _settle(self) -> None:
        loans, self._loans = self._loans, []
        for loan in loans:
            self._write_back(loan)


def read_only(array: Any) -> Any:
    """A view that numpy refuses to write to. A tensor has no such flag, but counts its writes."""
    if isinstance(array, np.ndarray):
        array = array.view(np.ndarray)
        array.flags.writeable = False
        return array
    return array.detach()


@functools.cache
def spend_torchs_warning() -> None:
    """torch warns once a process of a read-only array, which here would not be the user's doing."""
    with warnings.catch_warnings(action="ignore"):
        torch.from_numpy(read_only(np.zeros(1)))


def _call(function: Any, name: str, args: Any, kwargs: Any, writes: bool) -> Any:
    """Call a numpy or torch function with the arrays that its guarded arguments stand for."""
    lenders: list[Lender] = []

    def unguarded(value: Any, written: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(unguarded(part, written) for part in value)
        if type(value) not in (GuardedArray, GuardedTensor):
            return value
        lenders.append(lender := value._lender)
        current = lender.current(value._array)
        return lender.own(value._array) if written else current

    first = unguarded(args[:1], writes or name in _IN_PLACE)
    named = {key: unguarded(value, key == "out") for key, value in kwargs.items()}
    result = function(*first, *unguarded(args[1:], False), **named)
    return functools.reduce(lambda part, lender: lender.lend(part), lenders, result)


class GuardedArray(StandIn, np.ndarray[Any, Any]):
    _lender: Lender
    _array: Any

    def _real(self) -> Any:
        return self._lender.own(self._array)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or "_lender" not in object.__getattribute__(self, "__dict__"):
            return object.__getattribute__(self, name)
        found = getattr(self._lender.current(self._array), name)
        if not callable(found):
            return self._lender.lend(found) if name != "base" else found
        method = getattr(np.ndarray, name)
        return lambda *args, **kwargs: _call(method, name, (self, *args), kwargs, name in _WRITING)

    def __getitem__(self, key: Any) -> Any:
        if "_lender" not in self.__dict__:  # Native code has made this one from a guarded array.
            return self.view(np.ndarray)[key]
        return self._lender.lend(self._lender.current(self._array)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        _call(np.ndarray.__setitem__, "__setitem__", _plain((self, key, value)), {}, True)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call(getattr(ufunc, method), "", _plain(args), _plain(kwargs), method == "at")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        writes = name in _WRITING and name not in ("sort", "partition")
        return _call(function._implementation, "", _plain(args), _plain(kwargs), writes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self.view(np.ndarray)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return np.array(self.view(np.ndarray))

    __copy__ = __deepcopy__


def _plain(value: Any) -> Any:
    """Take the class off arrays that native code has made from a guarded one."""
    if type(value) is dict:
        return {key: _plain(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    orphan = type(value) is GuardedArray and "_lender" not in value.__dict__
    return value.view(np.ndarray) if orphan else value


class GuardedTensor(StandIn, torch.Tensor):
    _lender: Lender
    _array: Any

    def _real(self) -> Any:
        return self._lender.own(self._array)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        writes = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        return _call(function, name, args, kwargs, bool(writes))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
