"""A worker's private copy of all that a dataset or function holds. None of the user's code runs."""

import collections
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Container
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from aioloader._compat.libraries import copy_tokenizer
from aioloader._workers import audit, data, disposal, guards, kinds, loans, memory, parts, walking
from aioloader._workers.additions import Additions
from aioloader._workers.kinds import ATOMS, Kind, kind_of
from aioloader._workers.memos import Memos, Use
from aioloader._workers.precautions import Precautions
from aioloader._workers.recordings import Recording
from aioloader._workers.views import VIEWS, View

_OBJECTS, _BYTES = 4096, 4 << 20
"""What is copied at once. Past that, containers and arrays get stand-ins."""
_LONGEST_FLAT = 1 << 17
_TINY_BYTES = 1024
_EMPTY: tuple[Any, ...] = ([], (), range(0), "", {}, set())
_BUILT_IN_ITERATORS = frozenset(type(iter(each)) for each in _EMPTY)


class Policy(NamedTuple):
    """What all the copies of a pass have in common."""

    precautions: Precautions
    blocks: memory.PrivateBlocks
    generator: Callable[[Any], Any]
    """Gives what a worker has in place of a random generator."""
    shared: Container[int] = ()
    """The ids of objects that are used as they are."""
    memos: Memos | None = None
    """Takes what workers add to memos, logs and counters back to the originals."""
    trusts: bool = False
    """Large arrays that are never seen to change may be read without a stand-in."""


class Copy:
    """Owned by one worker. A copy with no `template` is the one that the workers' are made from.

    A template keeps the dataset as it was when the pass began, and leaves in place whatever a
    worker gets a stand-in for.
    """

    def __init__(self, policy: Policy, template: "Copy | None" = None) -> None:
        self._policy, self._template = policy, template
        self.memos, self.horizon = policy.memos, 0
        self._twins: dict[int, Any] = {}
        self._sources: dict[int, Any] = {}
        """The object that each twin was made from, by the twin's id."""
        self._blocks: dict[int, Any] = {}
        self._flat: set[int] = set()
        """The ids of the twins that hold nothing that needs a copy."""
        self.lenders: dict[int, guards.Lender] = {}
        self.views: list[View] = []
        self.additions = Additions(policy.memos)
        self.uncopied: list[Any] = []
        """Large data that workers may read directly, and that must therefore be audited."""
        self._on_unsafe: Callable[[Any], None] | None = None
        self._objects, self._bytes = _OBJECTS, _BYTES
        self._lending = False
        self._loans: loans.Loans | None = None
        self._unsettled: list[Callable[[], None]] = []
        self.tensors_lent = 0
        self.has_written = False
        """Whether a job has changed data that it was lent."""

    def of(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if self._template is not None:
            value = self._template._twins.get(id(value), value)
        key = id(value)
        if key in self._twins:
            return self._twins[key]
        if self._loans and key in self._loans.twins:
            return self._loans.twins[key]
        if self.memos is not None and self.memos.is_added_to(value):
            return self._view(value)
        if key in self._policy.shared or key in self._sources:
            return value
        return _MAKERS[kind_of(type(value))](self, value)

    def report_unsafe(self, on_unsafe: Callable[[Any], None] | None) -> None:
        """Tell `on_unsafe` of what is reached from now on and can be neither copied nor shared."""
        self._on_unsafe = on_unsafe

    @property
    def has_stand_ins(self) -> bool:
        return bool(self.views or self.lenders)

    def make_real(self, arrays: bool) -> bool:
        """Put real `arrays`, or else containers, in place of stand-ins. Return whether any were."""
        lenders = [lender for lender in self.lenders.values() if arrays and not lender.is_private]
        views = [view for view in self.views if not arrays and view._copy is None]
        for lender in lenders:
            lender.unguard(trusted=False)
        for view in views:
            view._real()
        return bool(lenders or views)

    def twin_of(self, original: Any) -> Any:
        """The twin that has been made of `original`, or `None`."""
        source = self._template._twins.get(id(original), original) if self._template else original
        return self._twins.get(id(source))

    def original_of(self, value: Any) -> Any:
        source = self._sources.get(id(value), value)
        return self._template.original_of(source) if self._template else source

    def shares(self, value: Any) -> bool:
        """Whether it was left to all workers, though it could have been copied."""
        kept = self._twins.get(id(value)) is value and id(value) not in self._sources
        return kept or id(value) in self._policy.shared

    def _adopt(self, value: Any, twin: Any) -> Any:
        if twin is not value:
            self._twins[id(value)], self._sources[id(twin)] = twin, value
            self._objects -= 1
            if self._lending and self._loans is not None:
                self._loans.add(value, twin)
        return twin

    def _adopt_equal(self, value: Any, twin: Any) -> Any:
        """For a twin that equals `value` until the worker changes it."""
        if self._lending and self._loans is not None:
            self._loans.compare_with_source(twin, value)
        return self._adopt(value, twin)

    # Each kind of object

    def _share(self, value: Any) -> Any:
        if self._on_unsafe is not None and kinds.is_unsafe(value):
            self._on_unsafe(value)
        return value

    def _object(self, value: Any) -> Any:
        kind, fields = type(value), parts.parts_of(value)
        if kinds.stays_shared(value, fields):
            return value
        twin = self._adopt(value, parts.blank(value))
        guards_own = kinds.has_lock(fields) or kinds.package_of(kind) == "aioloader"
        memos = None if self._lending else self.memos
        for name, part in fields.items():
            if type(part) in ATOMS:
                continue
            if guards_own and _is_flat_container(part):
                self._twins.setdefault(id(part), part)  # It was made for threads to share.
            elif memos is not None and not walking.is_torchs(kind, name):
                fields[name] = self._attribute(part, memos)
            else:
                fields[name] = self.of(part)
        parts.set_attributes(twin, fields)
        if self._lending and self._loans is not None:
            self._loans.compare_parts(twin)
        return twin

    def _attribute(self, value: Any, memos: Memos) -> Any:
        """An attribute may be a counter, a memo or a log, which outlast the worker."""
        use = memos.use_of(original := self.original_of(value))
        if use in (Use.MEMO, Use.LOG) and value is original:
            return self._view(value)
        is_new, twin = id(value) not in self._twins, self.of(value)
        if use is Use.COUNTER and is_new and self._template and type(twin) is type(value):
            self.additions.note_counter(original, value.copy(), twin)
        return twin

    def _view(self, value: Any) -> Any:
        if self._template is None:
            return self._twins.setdefault(id(value), value)
        if id(value) not in self._twins:
            view = self._adopt(value, VIEWS[type(value)](value, self))
            if not self._lending:
                self.views.append(view)
        return self._twins[id(value)]

    def _container(self, value: Any) -> Any:
        kind = type(value)
        if kind in VIEWS:
            length, spent = len(value), self._objects <= 0
            longest = loans.LONGEST if self._lending or spent else _LONGEST_FLAT
            known = self._template is not None and id(value) in self._template._flat
            if known or (length <= longest and _is_flat_container(value)):
                self._objects -= length >> 8
                twin = value if kind is tuple else self._adopt_equal(value, value.copy())
                if self._template is None:
                    self._flat.add(id(twin))
                return twin
            short = 8 if spent else loans.LONGEST if self._lending else walking.LONG
            if length > short:
                return self._view(value) if self._template else self._set_aside(value)
        elif issubclass(kind, bytearray) and len(value) > 4 * _BYTES:
            return self._leave_uncopied(value)
        if issubclass(kind, tuple):
            return self._adopt(value, data.with_cells(value, self.of))
        data.fill(twin := self._adopt(value, parts.blank(value)), value, self.of)
        if self._lending and self._loans is not None:
            self._loans.compare_parts(twin)
        return twin

    def _set_aside(self, value: Any) -> Any:
        """Keep a long container's items in their places, or else have it audited.

        Where it may turn out to be a memo, the workers' views must be of the original.
        """
        if self.memos is None and self._objects > 0 and len(value) <= _LONGEST_FLAT:
            self._objects -= len(value) >> 8
            return self._adopt(value, copy.copy(value))
        return self._view(self._leave_uncopied(value))

    def copy_whole(self, value: Any) -> Any:
        """A real container, however long. Its items follow the usual rules."""
        self._objects = self._bytes = sys.maxsize
        self._end_loans(keep=True)  # The container will hold what has been lent.
        if isinstance(value, tuple):
            return data.with_cells(value, self.of)
        data.fill(twin := parts.blank(value), value, self.of)
        return twin

    def _function(self, value: Any) -> Any:
        kind = type(value)
        if kind is kinds.CACHE:
            # Results are shared, but not the dataset that a method is bound to.
            bound = self.of(value.__wrapped__)
            fresh = bound is not value.__wrapped__
            return self._adopt(value, fresh_cache(value, bound) if fresh else value)
        held = parts.parts_of(value)
        if kind is FunctionType:
            own = [name for name, part in held.items() if kinds.acts(type(part))]
            twin = self._adopt(value, parts.with_cells(value, own) if own else value)
            for name in own:
                parts.assign(twin, name, self.of(held[name]))
            return twin
        if kind is not functools.partial and isinstance(value, functools.partial):
            return value
        if kinds.is_shared_method(value):
            return value
        made = {key: self.of(part) for key, part in held.items()}
        same = all(made[key] is part for key, part in held.items())
        return value if same else self._adopt(value, parts.assemble(value, made))

    def _array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self._cells(value, value.size, not kinds.is_flat(value.ravel()[:16].tolist()))
        if not memory.is_array(value) or memory.is_meant_to_be_shared(value):
            return value
        if getattr(value, "grad_fn", None) is not None:
            return value
        size, usual = value.nbytes, type(value) in (np.ndarray, np.memmap, torch.Tensor)
        usual = usual and not getattr(value, "requires_grad", False)
        if size > memory.SMALL_BYTES or (size > max(self._bytes, _TINY_BYTES) and usual):
            if usual:
                return self._guard(value)
            if not self._lending:
                return self._leave_uncopied(value)
        self._bytes -= size
        if self._lending or not usual:
            return self._adopt_equal(value, memory.duplicate(value))
        return self._adopt(value, memory.in_own_block(value, self._blocks))

    def _guard(self, array: Any) -> Any:
        if self._template is None:
            guards.spend_torchs_warning()
            return self._leave_uncopied(array)
        lender = guards.Lender(array, self, self._policy.blocks)
        if self._lending:
            return self._adopt(array, lender.hold(array))
        lender = self.lenders.setdefault(memory.bounds(array)[0], lender)
        twin = self._twins[id(array)] = lender.hold(array, self._trusts())
        self._sources[id(twin)] = array
        return twin

    def _trusts(self) -> bool:
        return self._policy.trusts and bool(self._policy.precautions.trusts_arrays)

    def _table(self, table: Any) -> Any:
        objects = table.dtype == object if table.ndim == 1 else data.columns_of_objects(table)
        if objects and len(table) <= 4 * _OBJECTS:
            return self._cells(table, 0, True)
        pandas = sys.modules["pandas"]
        lazy = int(pandas.__version__.partition(".")[0]) > 2 or pandas.options.mode.copy_on_write
        whole = lazy is not True and 8 * table.size <= _BYTES
        if objects or not (whole or lazy is True):
            self._leave_uncopied(table)
        return self._adopt(table, table.copy(deep=whole))

    def _cells(self, value: Any, count: int, changeable: bool) -> Any:
        """For a table or array of objects, which nothing can stand in for."""
        if count > (4 * _OBJECTS if changeable else _LONGEST_FLAT):
            return self._leave_uncopied(value)
        if not changeable:
            return self._adopt(value, value.copy())
        self._objects += 4 * _OBJECTS
        self._bytes += _BYTES
        return self._adopt(value, data.with_cells(value, self.of))

    def _leave_uncopied(self, value: Any) -> Any:
        if not self._lending:
            self.uncopied.append(value)
        return value

    def _image(self, image: Any) -> Any:
        if kinds.is_unsafe(image) or self._template is None:
            return self._share(image)
        return self._adopt_equal(image, memory.duplicate(image))

    def _generator(self, generator: Any) -> Any:
        return self._adopt(generator, self._policy.generator(generator))

    def _iterator(self, iterator: Any) -> Any:
        if type(iterator) in _BUILT_IN_ITERATORS:
            make, arguments, *position = iterator.__reduce__()
            twin = make(*map(self.of, arguments)) if self._template else copy.copy(iterator)
            for _ in range(position[0] or 0) if position and self._template else ():
                next(twin)
            return self._adopt(iterator, twin)
        if self._template is None:
            return iterator
        recording = self._policy.precautions.recording_of(iterator, Recording)
        return self._adopt(iterator, recording.replay())

    def _tokenizer(self, value: Any) -> Any:
        return self._adopt(value, copy_tokenizer(value) if self._template else value)

    def _copyable(self, value: Any) -> Any:
        return self._adopt(value, copy.deepcopy(value) if self._template else value)

    def _reference(self, reference: Any) -> Any:
        twin = self.twin_of(reference()) if type(reference) is weakref.ref else None
        return reference if twin is None else self._adopt(reference, weakref.ref(twin))

    def _stand_in(self, value: Any) -> Any:
        """A loader inside another loader's dataset may be given that one's stand-ins."""
        return self.of(value._real())

    # What stand-ins ask of their worker's copy

    def lend(self, value: Any) -> Any:
        """A copy of a long container's item. Data is kept past the job only if that changes it."""
        if self._loans is None:
            taken: list[Container[int]] = [self._twins, self._policy.shared]
            taken += [self._template._twins] if self._template else []
            self._loans = loans.Loans(tuple(taken), self._lend_any, self._trusts())
        try:
            return self._loans.lend(value)
        except RecursionError:
            if self._on_unsafe is not None:
                self._on_unsafe(value)
            return value

    def _lend_any(self, value: Any) -> Any:
        lending, self._lending = self._lending, not kinds.acts(type(value))
        self._objects, self._bytes = 4 * _OBJECTS, 4 * _BYTES
        try:
            return self.of(value)
        finally:
            self._lending = lending

    def _end_loans(self, keep: bool) -> None:
        lent, self._loans = self._loans, None
        if lent is not None:
            self.tensors_lent += len(lent.tensors)
            if lent.has_changed_originals():
                audit.report("a tensor in a long list or dict", self._policy.precautions)
        if lent and keep:
            self.has_written = True
            for source, twin in zip(lent.sources, lent.twins.values(), strict=True):
                self._twins.setdefault(id(source), twin)
                self._sources[id(twin)] = source
        elif lent:
            for key in lent.adopted:
                del self._twins[key], self._sources[id(lent.twins[key])]

    def settle_later(self, settle: Callable[[], None]) -> None:
        """`settle` is called as the job ends."""
        self._unsettled.append(settle)

    def note_stored(self, view: View) -> None:
        self.additions.note_stored(view)

    def replace(self, stand_in: Any, real: Any) -> None:
        """Put `real` wherever the worker's objects hold `stand_in`."""
        source = self._sources.get(id(stand_in))
        if source is None or self._twins.get(id(source)) is not stand_in:
            return
        self._twins[id(source)], self._sources[id(real)] = real, source
        self._twins.setdefault(id(stand_in), stand_in)  # Its id is a key, so it must stay alive.
        for twin in [twin for twin in self._twins.values() if id(twin) in self._sources]:
            if kind_of(type(twin)) in (Kind.OBJECT, Kind.CONTAINER, Kind.TUPLE):
                held = parts.contents(twin)
                found = {key: real for key, part in held.items() if part is stand_in}
                if found and isinstance(twin, tuple):
                    self.replace(twin, parts.assemble(twin, held | found))
                elif found:
                    for key in found:
                        parts.assign(twin, key, real)

    # The ends of a job and of the worker

    def lent_blocks(self) -> set[int]:
        """The addresses of the arrays that this job has been lent, and a trusted worker is not."""
        tensors = self._loans.tensors if self._loans is not None else ()
        found = {memory.bounds(tensor)[0] for tensor in tensors if tensor.nbytes}
        return found.union(*(lender.lent_blocks() for lender in self.lenders.values()))

    def is_writing(self) -> bool:
        """Whether this job or an earlier one has changed what it was lent."""
        return self.has_written or (self._loans is not None and self._loans.are_changed())

    def begin_job(self) -> None:
        if self.memos is not None:
            self.horizon = self.memos.count

    def end_job(self, publishes: bool) -> None:
        """Take back what was lent. `publishes`: a memo's new entries depend on no other state."""
        while self._unsettled:
            self._unsettled.pop()()
        if self._loans is not None:
            self._end_loans(keep=self._loans.are_changed())
        if self.additions.stored:
            changed = any(view._is_changed() for view in self.views)
            changed = changed or any(lender.is_private for lender in self.lenders.values())
            self.additions.publish(publishes and not (self.has_written or changed))

    def disarm_with(self, user: object) -> None:
        """Keep a template's twins from running `__del__`, once `user` has gone."""
        twins = [twin for twin in self._twins.values() if hasattr(type(twin), "__del__")]
        if twins := [twin for twin in twins if id(twin) in self._sources]:
            weakref.finalize(user, disposal.disarm, twins)

    def dispose(self) -> None:
        twins = [
            twin for twin in self._twins.values() if self._sources.get(id(twin), twin) is not twin
        ]
        twins += [view._own for view in self.views]
        self._twins, self._sources, self._blocks, self.lenders, self.views = {}, {}, {}, {}, []
        self._loans, self._unsettled, self.additions = None, [], Additions(None)
        self._on_unsafe = None
        disposal.dispose(twins)


_MAKERS: dict[Kind, Callable[[Copy, Any], Any]] = {
    Kind.SHARED: Copy._share,
    Kind.HANDLE: Copy._share,
    Kind.NATIVE: Copy._share,
    Kind.CONTAINER: Copy._container,
    Kind.TUPLE: Copy._container,
    Kind.OBJECT: Copy._object,
    Kind.FUNCTION: Copy._function,
    Kind.ARRAY: Copy._array,
    Kind.IMAGE: Copy._image,
    Kind.TABLE: Copy._table,
    Kind.GENERATOR: Copy._generator,
    Kind.ITERATOR: Copy._iterator,
    Kind.TOKENIZER: Copy._tokenizer,
    Kind.REFERENCE: Copy._reference,
    Kind.COPYABLE: Copy._copyable,
    Kind.STAND_IN: Copy._stand_in,
}


def fresh_cache(cache: Any, function: Any) -> Any:
    return functools.lru_cache(**cache.cache_parameters())(function)


def _is_flat_container(value: Any) -> bool:
    if type(value) not in VIEWS and type(value) not in (collections.deque, collections.Counter):
        return False
    if len(value) > _LONGEST_FLAT:
        return False
    return kinds.is_flat(value) and (not isinstance(value, dict) or kinds.is_flat(value.values()))
