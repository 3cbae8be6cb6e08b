"""Libraries that assume a worker is a process of its own."""

import contextlib
import copy
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Container
from typing import Any, Self

from aioloader._compat import patching
from aioloader._compat.worker_info import IDENTITY

_adapted: set[str] = set()


def adapt(names_used: Container[str]) -> None:
    """Adapt the libraries that are loaded, or that the dataset's methods will import."""
    if "lmdb" not in _adapted and ("lmdb" in sys.modules or "lmdb" in names_used):
        try:
            lmdb = importlib.import_module("lmdb")
        except ImportError:
            pass
        else:
            _adapted.add("lmdb")
            lmdb.open = _LmdbOpener(lmdb.open)  # type: ignore[attr-defined]
    if "monai" not in _adapted and "monai.transforms.inverse" in sys.modules:
        _adapted.add("monai")
        vars(sys.modules["monai.transforms.inverse"])["id"] = _id_of_original
    if "fsspec" not in _adapted and hasattr(sys.modules.get("fsspec.asyn"), "reset_lock"):
        _adapted.add("fsspec")
        patching.redirect(sys.modules["fsspec.asyn"].reset_lock, _keep_fsspec_loop)


def copy_tokenizer(original: Any) -> Any:
    """A Rust tokenizer with settings of its own. Sharing the vocabulary saves 0.1 s or more."""
    with contextlib.suppress(Exception):
        twin = type(original)(original.model)
        for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            if (part := getattr(original, name)) is not None:
                setattr(twin, name, part)
        added = original.get_added_tokens_decoder()
        twin.add_tokens([added[number] for number in sorted(added)])
        twin.encode_special_tokens = original.encode_special_tokens
        if original.truncation is not None:
            twin.enable_truncation(**original.truncation)
        if original.padding is not None:
            twin.enable_padding(**original.padding)
        if repr(sorted(twin.get_added_tokens_decoder().items())) == repr(sorted(added.items())):
            return twin
    return copy.deepcopy(original)


def _id_of_original(value: Any) -> int:
    """MONAI inverts only what the same `id()` applied, which a fork keeps and a copy does not."""
    identity = IDENTITY.get()
    return id(value if identity is None else identity.copy.original_of(value))


def _keep_fsspec_loop(original: Any) -> None:
    """Hugging Face streams discard fsspec's loop in a worker, as is needed after a fork."""
    if IDENTITY.get() is None:
        original()


class _LmdbOpener:
    """`lmdb.open` for workers: a process may open an environment only once, so they share it."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original
        self._lock = threading.RLock()
        self._open: dict[tuple[int, str], Any] = {}

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        key = (os.getpid(), os.path.realpath(os.fsdecode(path)))
        with self._lock:
            self.close_unused()
            environment = self._open.get(key)
            if environment is None:
                environment = self.__wrapped__(path, *args, **kwargs)
                if IDENTITY.get() is None:
                    return environment
                self._open[key] = environment
            return _LmdbUser(environment, self)

    def close_unused(self) -> None:
        """Let go of environments that no user or transaction holds. Closing needs the lock."""
        with self._lock:
            for key in list(self._open):
                if key in self._open:  # a finaliser may run this again from inside
                    held = weakref.ref(self._open.pop(key))
                    if (environment := held()) is not None:
                        self._open[key] = environment


class _LmdbUser:
    """One caller's claim on a shared environment. Its transactions may outlive it."""

    def __init__(self, environment: Any, opener: _LmdbOpener) -> None:
        self._environment, self._opener = environment, opener

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_environment") is None:
            raise sys.modules["lmdb"].Error("Attempt to operate on a closed environment")
        return getattr(self._environment, name)

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle 'Environment' object")

    def close(self) -> None:
        self._environment = None
        self._opener.close_unused()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
