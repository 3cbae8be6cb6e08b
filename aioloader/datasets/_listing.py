"""Lists a store's objects, also where some have keys that obstore refuses or rewrites."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from obstore import exceptions
from obstore.store import LocalStore, ObjectStore

from aioloader.datasets import _aws
from aioloader.datasets._messages import STORE_ERRORS, explain, name_of, reason_of
from aioloader.datasets._stores import check_process

_ASKED_TOGETHER = 32
_ATTEMPTS_A_PAGE = 4


class Listing(NamedTuple):
    objects: dict[str, tuple[int, str | None]]
    """The size and ETag by key, without the markers that stand for folders."""
    folders: list[str]
    """Those directly in the listed one, if they were asked for."""


def listing(store: ObjectStore, folder: str, *, deep: bool, folders: bool = False) -> Listing:
    """`folder` is empty or ends in a slash. Without `deep`, deeper keys may be left out."""
    check_process()
    try:
        try:
            return _by_obstore(store, folder, deep, folders)
        except exceptions.InvalidPathError as error:
            reason = reason_of(error, store)
        if isinstance(store, LocalStore):
            return _exact(_walked(Path(store.prefix or "/"), folder), folder)
        if _aws.can_reach(store):
            found = _aws.Bucket(store, _ATTEMPTS_A_PAGE).list(folder)  # type: ignore[arg-type]
            return _exact({key: (size, tag) for key, size, tag in found}, folder)
    except STORE_ERRORS as error:
        failure: Exception = explain(error, "list", store)
    else:
        failure = ValueError(
            f"cannot list {name_of(store)}, because obstore cannot name one of its objects "
            f"({reason}). Rename that object, or name the others yourself. On S3, aioloader's "
            "[aws] extra reads such keys"
        )
    raise failure


def _by_obstore(store: ObjectStore, folder: str, deep: bool, folders: bool) -> Listing:
    items = [item for page in store.list(folder, chunk_size=1000) for item in page] if deep else []
    # Only a bucket's top can hide a key's first slash, which obstore drops.
    top = not (folder or getattr(store, "prefix", True))
    inner: list[str] = []
    if not deep or top or (folders and any("/" in item["path"] for item in items)):
        level: Any = store.list_with_delimiter(folder)
        items, inner = items or level["objects"], level["common_prefixes"]
    if top and "" in inner:
        raise exceptions.InvalidPathError("a key begins with a slash")
    objects = {item["path"]: (item["size"], item["e_tag"]) for item in items}
    for key in _markers(store, objects, {folder.rstrip("/"), *inner}):
        del objects[key]
    return Listing(objects, inner)


def _markers(store: ObjectStore, objects: dict[str, Any], folders: set[str]) -> list[str]:
    """obstore drops a marker's final slash, so it looks like an object with a folder's name."""
    folders = folders | {""}
    for key in objects:
        while (key := key.rpartition("/")[0]) not in folders:
            folders.add(key)

    def is_marker(key: str) -> bool:
        try:
            return not key or not store.head(key)
        except FileNotFoundError:
            return True

    suspects = sorted(folders.intersection(objects))
    if not (filled := [key for key in suspects if objects[key][0]]):
        return suspects
    with ThreadPoolExecutor(_ASKED_TOGETHER) as threads:
        answers = dict(zip(filled, threads.map(is_marker, filled), strict=True))
    return [key for key in suspects if answers.get(key, True)]


def _exact(objects: dict[str, Any], folder: str) -> Listing:
    """From keys as they are, where a marker has its final slash."""
    inside = (key.removeprefix(folder).lstrip("/") for key in objects)
    folders = {folder + key.partition("/")[0] for key in inside if "/" in key}
    return Listing({k: v for k, v in objects.items() if k and k[-1] != "/"}, sorted(folders))


def _walked(root: Path, folder: str) -> dict[str, Any]:
    def fail(error: OSError) -> None:
        raise error

    found = {}
    for place, _, names in os.walk(root / folder, onerror=fail, followlinks=True):
        here = "".join(f"{part}/" for part in Path(place).relative_to(root).parts)
        found[here] = (0, None)
        found |= {here + name: (os.path.getsize(Path(place, name)), None) for name in names}
    return found
