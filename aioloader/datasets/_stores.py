"""Makes an obstore store for a URL, and starts obstore's threads."""

import os
import re
from typing import Any
from urllib.parse import quote

from obstore.store import MemoryStore, ObjectStore, from_url

from aioloader._runners.scheduling import new_threads_batched
from aioloader.datasets import _aws
from aioloader.datasets._messages import STORE_ERRORS, reason_of, without_credentials

OBSTORE_SCHEMES = ("s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss")
NO_RETRIES: Any = {"max_retries": 0}
"""obstore would retry each request by itself, however many others the store is refusing."""

_used = False
_inherited = False
"""This process was forked from one that had started obstore's threads, and has none."""


def open_url(url: str) -> ObjectStore:
    scheme, _, rest = url.partition("://")
    if scheme not in ("http", "https", "file"):
        if "?" in rest or re.match("[^/]*:.*@", rest):
            raise holds_options(scheme)
        bucket, _, prefix = rest.partition("/")
        url = f"{scheme}://{bucket}/{quote(prefix)}"  # literal, as the clouds' own tools take it
    settings: dict[str, Any] = _aws.settings() if scheme in ("s3", "s3a") else {}
    if scheme != "file":
        settings["retry_config"] = NO_RETRIES
    if scheme == "http":
        settings["client_options"] = {"allow_http": True}
    try:
        store: ObjectStore = from_url(url, **settings)
        return store
    except (*STORE_ERRORS, ValueError) as error:
        reason = reason_of(error, None)
    raise ValueError(
        f"cannot open {without_credentials(url)}: {reason}. Give an s3://, gs:// or az:// URL, a "
        "local path, or a configured obstore store"
    )


def holds_options(scheme: str) -> ValueError:
    return ValueError(
        f"this {scheme}:// URL seems to hold credentials or options; put them in the "
        "environment, or pass a configured obstore store"
    )


def check_path(path: str) -> None:
    if re.match(r"(s3|gs|az|https?):/", path):
        raise ValueError("a URL has two slashes after the colon; pass a str, not a Path")


def check_process() -> None:
    """Call it before each use of obstore. Even `os.getpid` would show in the rate."""
    if not _used:
        _start_obstore()
    if _inherited:
        raise RuntimeError(
            "obstore would wait for ever here, because this process was forked from one that had "
            "used it. Make the dataset after the fork, or start processes with 'spawn'. The parent "
            "lists nothing if you give it keys=, or for Shards a brace range"
        )


def is_inherited() -> bool:
    """Whether this process is a fork in which obstore cannot be used."""
    return _inherited


def _start_obstore() -> None:
    """Not in `__init__`, since a process that only makes the dataset may still fork."""
    global _used
    _used = True
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    with new_threads_batched():
        MemoryStore().list().collect()  # any call starts the threads that all stores share


def _note_fork() -> None:
    global _inherited
    _inherited = True
