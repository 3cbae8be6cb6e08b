"""Runs inside each sub-interpreter, loaded by path. It must not import this package."""

import io
import pickle
import random
import sys
import time
import traceback
from typing import Any

import cloudpickle

UNLOADABLE = frozenset({"PIL", "aioloader", "numpy", "torch", "torchvision"})
UNLOADABLE_ADVICE = (
    "which cannot be loaded in a sub-interpreter. executor='interpreter' is for pure-Python "
    "transforms over plain data; use executor='thread' for this one"
)


class _Refusal:
    """Importing these fails obscurely or, with torch, may crash the process."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name in UNLOADABLE:
            raise ImportError(f"the transform needs {name}, {UNLOADABLE_ADVICE}", name=name)


class _Unpickler(pickle.Unpickler):
    def __init__(self, raw: bytes) -> None:
        super().__init__(io.BytesIO(raw))
        self.kept: dict[int, random.Random] = {}

    def persistent_load(self, number: int) -> random.Random:
        return self.kept.setdefault(number, random.Random())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a class that came by value back by name, so that the host's own class is used."""

    def __init__(self, file: io.BytesIO, by_value: set[str]) -> None:
        super().__init__(file)
        self._by_value = by_value

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type) and class_name(value) in self._by_value:
            return class_name(value)
        return None


_loaded: dict[bytes, tuple[Any, dict[int, random.Random]]] = {}


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__.rpartition('.')[2]}"


def begin() -> None:
    sys.meta_path.insert(0, _Refusal)


def run(pickled_transform: bytes, pickled_chunk: bytes, class_names: str) -> bytes:
    values: list[Any] = []
    error, text = None, ""
    began = time.perf_counter()
    try:
        if pickled_transform not in _loaded:
            unpickler = _Unpickler(pickled_transform)
            _loaded.clear()
            _loaded[pickled_transform] = (unpickler.load(), unpickler.kept)
        transform, kept = _loaded[pickled_transform]
        began = time.perf_counter()
        for sample, seeds in pickle.loads(pickled_chunk):
            for number, seed in enumerate(seeds, -1):
                (kept[number] if number >= 0 else random).seed(seed)
            values.append(transform(sample))
    except Exception as raised:
        error, text = raised, traceback.format_exc()
    seconds = time.perf_counter() - began
    by_value = set(class_names.split())
    try:
        return _dumps((values, _dumps(error, by_value), text, seconds), by_value)
    except Exception as raised:
        raised.add_note("aioloader: the transform's result or error cannot be pickled")
        return _dumps(([], _dumps(raised, by_value), text or traceback.format_exc(), 0.0), by_value)


def _dumps(value: Any, by_value: set[str]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, by_value).dump(value)
    return file.getvalue()
