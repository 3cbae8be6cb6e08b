"""Finds the variables that a function's code can name: those that no copy makes a worker's own."""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from aioloader._workers import kinds, parts
from aioloader._workers.kinds import FOUNDATION, WELL_KNOWN, Kind, kind_of
from aioloader._workers.parts import ABSENT
from aioloader._workers.walking import Place

_ENTRIES = frozenset({"__call__", "__getitem__", "__getitems__", "__iter__", "__next__", "forward"})
_WRAPPING = (staticmethod, classmethod, MethodType, property, functools.cached_property)


class Variable:
    """A global, a class attribute, a closure's cell or a default argument."""

    def __init__(self, holder: Any, key: Any, name: str, owner: str, compared: bool) -> None:
        """`owner` is the name of the module, class or function that it belongs to."""
        self.holder, self.key, self.name, self.owner = holder, key, name, owner
        self.compared = compared
        """Otherwise it is a well-known library's, and matters only if it holds a generator."""
        self.users: list[frozenset[str]] = []
        """For each function that can reach it, all the names that the function uses."""

    @property
    def identity(self) -> Hashable:
        return id(self.holder), self.key

    def get(self) -> Any:
        return parts.get(self.holder, self.key)

    def set(self, value: Any) -> None:
        parts.assign(self.holder, self.key, value)


class _Default(Variable):
    def get(self) -> Any:
        return _defaults_of(self.holder).get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        function, defaults = self.holder, _defaults_of(self.holder) | {self.key: value}
        function.__defaults__ = tuple(defaults.values())[: len(function.__defaults__ or ())] or None
        function.__kwdefaults__ = {key: defaults[key] for key in function.__kwdefaults__ or ()}


def _defaults_of(function: Any) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})


def package_in(namespace: Any) -> str:
    package = str(namespace.get("__name__", namespace.get("__module__"))).partition(".")[0]
    # Many programs have a package of their own that is called "datasets".
    theirs = package == "datasets" and hasattr(sys.modules.get(package), "IterableDatasetDict")
    return "huggingface_hub" if theirs else package


class Variables:
    """Grows as more of one function's code is found. Its observer's turn guards it."""

    def __init__(self) -> None:
        self.found: dict[Hashable, Variable] = {}
        self.names: set[str] = set(_ENTRIES)
        """All the names that the code uses, for variables and attributes alike."""
        self.users_names: set[str] = set()
        """Those of the user's own code."""
        self.packages: set[str] = {"__main__"}
        """The user's code: the packages that define what the function is made of."""
        self._importers: list[tuple[frozenset[str], set[str]]] = []
        """For each of the user's functions, its names, and those that may yet name a module."""
        self.codes: dict[int, CodeType] = {}
        self.caches: dict[int, Variable] = {}
        """The variables that hold an `lru_cache`, by the id of the cached function's code."""
        self.namespaces: dict[int, tuple[Any, set[str]]] = {}
        """The modules and classes whose variables are compared, with the names they may get."""
        self.registries: set[Hashable] = set()
        """The lists in which workers note the handles that they keep for themselves."""
        self.on_found: Callable[[Variable], None] | None = None
        self._classes: dict[int, type] = {}
        self._functions: dict[int, Any] = {}
        self._naming: dict[str, list[frozenset[str]]] = {}
        self.lock = threading.RLock()

    def add_held(self, places: Iterable[Place], is_users: bool = False) -> None:
        """Take in the classes and functions of the objects at `places`."""
        values = list({id(v if kinds.acts(type(v)) else type(v)): v for v, *_ in places}.values())
        for value in values if is_users else ():
            if kinds.acts(kind := type(value)):
                defined = value if kind in (FunctionType, MethodType) else kind
                self.packages |= {package_in({"__name__": defined.__module__})} - WELL_KNOWN
        for value in values:
            self._add_value(value)

    def _add_value(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._add_function(value)
        elif issubclass(kind, _WRAPPING):
            for name in ("__func__", "fget", "func"):
                self._add_value(getattr(value, name, None))
        elif kind is kinds.CACHE:
            self._add_value(value.__wrapped__)
        elif issubclass(kind, type):
            self._add_class(value)
        elif kind_of(kind) in (Kind.OBJECT, Kind.CONTAINER):
            self._add_class(kind)

    def _add_class(self, kind: type) -> None:
        for base in () if id(kind) in self._classes else kind.__mro__:
            if id(base) not in self._classes:
                self._classes[id(base)] = base
                package = package_in(vars(base))
                if package not in WELL_KNOWN:
                    self.namespaces[id(base)] = base, self.names
                if package not in FOUNDATION:
                    self._add_attributes(base, self.names.intersection(vars(base)))

    def _add_attributes(self, kind: type, names: Iterable[str]) -> None:
        for name in names:
            value = vars(kind).get(name)
            if type(value) is not FunctionType and not isinstance(value, _WRAPPING):
                self._add_variable(kind, name)
            self._add_value(value)

    def _add_function(self, function: FunctionType) -> None:
        package = package_in(function.__globals__)
        known = id(function) in self._functions or package in WELL_KNOWN
        if known:
            return
        self._functions[id(function)] = function
        owner, names = function.__qualname__, _names_in(function.__code__)
        held = [Variable(c, None, n, owner, True) for n, c in parts.cells_of(function).items()]
        for name, value in _defaults_of(function).items():
            held += [_Default(function, name, name, owner, True)] * (type(value) not in kinds.ATOMS)
        for variable in held:
            value = variable.get()
            copied = type(variable) is Variable and kinds.acts(type(value))
            if not copied or type(value) is kinds.CACHE:
                self._add(variable).users.append(names)
            self._add_value(value)
        if package in self.packages:
            self.add_code(function.__code__, function.__globals__)

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Take in all that `code` can name, whether or not the branch that does so runs."""
        if id(code) in self.codes:
            return
        self.codes[id(code)] = code
        names, package = _names_in(code), package_in(namespace)
        self.users_names |= names if package in self.packages else frozenset()
        new = names - self.names
        self.names |= new
        for name in names:
            self._naming.setdefault(name, []).append(names)
        self._add_globals(namespace, names, depth=2)
        if package in self.packages:
            self._importers.append((names, set(names - namespace.keys())))
            self.follow_imports()
        if issubclass(type(owner := namespace.get(code.co_qualname.partition(".")[0])), type):
            self._add_value(owner)
        for kind in list(self._classes.values()) if new else ():
            if not new.isdisjoint(vars(kind)) and package_in(vars(kind)) not in FOUNDATION:
                self._add_attributes(kind, new.intersection(vars(kind)))

    def follow_imports(self) -> None:
        """Take in the modules that the user's functions import by themselves, once loaded."""
        for names, unseen in list(self._importers):
            for name in [name for name in unseen if name in sys.modules]:
                unseen.discard(name)
                self._add_module(sys.modules.get(name), names, depth=1)

    def _add_module(self, module: Any, names: frozenset[str], depth: int) -> None:
        is_module = issubclass(type(module), ModuleType)
        if is_module and package_in(inner := parts.attributes_of(module)) not in FOUNDATION:
            self._add_globals(inner, names, depth)

    def _add_globals(self, namespace: dict[str, Any], names: frozenset[str], depth: int) -> None:
        if package_in(namespace) not in WELL_KNOWN:
            self.namespaces.setdefault(id(namespace), (namespace, set()))[1].update(names)
        for name in names & namespace.keys():
            value = namespace.get(name)
            if not issubclass(type(value), ModuleType):
                if type(value) is not FunctionType and not issubclass(type(value), type):
                    self._add_variable(namespace, name)
                self._add_value(value)
            elif depth:
                self._add_module(value, names, depth - 1)

    def add_new(self, holder: Any, name: str) -> Variable:
        """For a variable that a call has just made."""
        return self._add_variable(holder, name, announce=False)

    def _add_variable(self, holder: Any, name: str, announce: bool = True) -> Variable:
        on_class = isinstance(holder, type)
        owner = holder.__qualname__ if on_class else str(holder.get("__name__"))
        compared = package_in(vars(holder) if on_class else holder) not in WELL_KNOWN
        shown = f"{holder.__name__}.{name}" if on_class else name
        variable = Variable(holder, name, shown, owner, compared)
        variable.users = self._naming.setdefault(name, [])
        return self._add(variable, announce)

    def _add(self, variable: Variable, announce: bool = True) -> Variable:
        if variable.identity not in self.found:
            self.found[variable.identity] = variable
            if type(value := variable.get()) is kinds.CACHE and variable.compared:
                self.caches[id(getattr(value.__wrapped__, "__code__", None))] = variable
            if announce and self.on_found is not None:
                self.on_found(variable)
        return self.found[variable.identity]


def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if type(each) is CodeType)
    return frozenset(code.co_names).union(code.co_freevars, *inner)
