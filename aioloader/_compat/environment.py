"""Keeps what a worker sets in `os.environ` to that worker, as a fork does."""

import os
from collections.abc import Iterator
from typing import Any

from aioloader._compat.patching import redirect
from aioloader._compat.worker_info import IDENTITY


def install() -> None:
    kind = type(os.environ)
    redirect(kind.__getitem__, _get)
    redirect(kind.__setitem__, _set)
    redirect(kind.__delitem__, _delete)
    redirect(kind.__iter__, _names)


def _own(environ: Any) -> dict[str, str | None] | None:
    """What the calling worker has set. `None` stands for a variable that it has deleted."""
    identity = IDENTITY.get()
    return identity.environment if identity is not None and environ is os.environ else None


def _get(original: Any, environ: Any, key: str) -> Any:
    own = _own(environ)
    if not own or key not in own:
        return original(environ, key)
    if own[key] is None:
        raise KeyError(key)
    return own[key]


def _set(original: Any, environ: Any, key: str, value: str) -> None:
    if (own := _own(environ)) is None:
        original(environ, key, value)
        return
    name, text = environ.encodekey(key), environ.encodevalue(value)
    # Native code and child processes read the real environment, which all threads share.
    if name not in environ._data and not key.endswith("VISIBLE_DEVICES"):
        os.putenv(name, text)
    own[key] = value


def _delete(original: Any, environ: Any, key: str) -> None:
    if (own := _own(environ)) is None:
        original(environ, key)
    elif key in environ:
        own[key] = None
    else:
        raise KeyError(key)


def _names(original: Any, environ: Any) -> Iterator[str]:
    if not (own := _own(environ)):
        return original(environ)  # type: ignore[no-any-return]
    names = dict.fromkeys([*original(environ), *own])
    return (name for name in names if own.get(name, "") is not None)
