"""`ObjectFolder`: a sample for each object, labelled by its first folder."""

import functools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from obstore.store import HTTPStore, LocalStore, ObjectStore
from torch.utils.data import Dataset

from aioloader._shape import Retrying
from aioloader.datasets._cache import Cache
from aioloader.datasets._files import File
from aioloader.datasets._links import Link, Web
from aioloader.datasets._messages import name_of, without_credentials
from aioloader.datasets._objects import ODD_KEY, Objects
from aioloader.datasets._outages import RETRY_FOR, Patience
from aioloader.datasets._stores import check_path, open_url


class ObjectFolder(Dataset[Any], Retrying):
    """`ImageFolder`'s layout on S3, GCS, Azure or disk, read asynchronously.

    A sample is `(bytes, label)`, or just `bytes` where the objects are in no class folders.

    Args:
        source: An `s3://`, `gs://` or `az://` URL, a local path, or an obstore store.
        extensions: Keep only names with one of these endings, in any letter case.
        keys: Read these keys, relative to `source` and in this order, instead of listing.
        cache: A local folder that keeps what is downloaded. Processes may share it.
        cache_bytes: The most that the cache may hold. By default it grows until the disk is full.
        retry_for: The seconds for which a store that throttles, fails or has gone is tried again.
    """

    _cache: Cache | None = None
    _has_odd_keys = False
    _patience = Patience.of()
    _link: Link | None = None
    """The source, where it is a link and nothing is listed."""
    _needs_link = False
    """Whether obstore, which is faster, would send another request than the link says."""

    def __init__(
        self,
        source: str | os.PathLike[str] | ObjectStore,
        *,
        extensions: str | Iterable[str] | None = None,
        keys: Iterable[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        retry_for: float = RETRY_FOR,
    ) -> None:
        endings = _endings(extensions)
        self._patience = Patience.of(retry_for)
        if keys is not None and str(source).lower().startswith(("http://", "https://")):
            self._open_link(str(source))
        else:
            self.store = _open(source)
        if keys is None:
            self.keys, self.classes = _listed(self._objects, endings)
        else:
            self.keys, self.classes = _given(keys, endings)
        self._cache = Cache.of(cache, cache_bytes)
        self._has_odd_keys = keys is None and any(map(ODD_KEY.search, self.keys))
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self.targets: list[int] | None = None
        if self.classes:
            self.targets = [self.class_to_idx[_class_of(key)] for key in self.keys]

    def _open_link(self, url: str) -> None:
        link = Link.checked(url)
        try:
            self.store = open_url(url)
            self._needs_link = not (link.is_plain and isinstance(self.store, HTTPStore))
        except ValueError:  # obstore takes the host for a cloud's, and finds no bucket in the link
            self.store, self._needs_link = HTTPStore(url), True
        self._link, self._web = link, Web(self._patience)

    def __len__(self) -> int:
        return len(self.keys)

    async def __getitem__(self, index: int) -> tuple[bytes, int] | bytes:
        key = self.keys[index]
        if self._cache is not None:
            data = await self._cache.whole(self._file(key))
        elif self._has_odd_keys or self._needs_link:
            data = bytes((await self._file(key).whole())[1])
        else:
            data = await self._objects.read(key)
        return data if self.targets is None else (data, self.targets[index])

    @property
    def store(self) -> ObjectStore:
        return self._objects.store

    @store.setter
    def store(self, store: ObjectStore) -> None:
        self._objects, self._link = Objects(store, self._patience), None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from before `retry_for` holds a bare store."""
        vars(self).update(state)
        if "store" in state:
            self.store = vars(self).pop("store")

    def _file(self, key: str) -> File:
        stored = functools.partial(self._objects.file, key)
        if (link := self._link) is None:
            return stored()
        path = f"{link.path.removesuffix('/')}/{quote(key)}".removeprefix("/")
        is_bucket = not isinstance(self.store, HTTPStore)
        return self._web.file(link._replace(path=path), stored if is_bucket else None)

    def _count_retries(self) -> int:
        return self._patience.retries()

    def __repr__(self) -> str:
        return f"<ObjectFolder: {len(self)} in {len(self.classes)} classes, {name_of(self.store)}>"


def _endings(extensions: str | Iterable[str] | None) -> tuple[str, ...]:
    if extensions is None:
        return ("",)
    names = list(extensions) if _is_collection(extensions) else [extensions]
    if not names or not all(isinstance(name, str) and name.lstrip("*.") for name in names):
        raise ValueError(
            f"extensions must be endings such as ('.jpg', '.png'), or None, not {extensions!r}"
        )
    return tuple("." + str(name).lstrip("*.").lower() for name in names)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _open(source: Any) -> ObjectStore:
    if isinstance(source, ObjectStore):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a URL, a path or an obstore store, not {type(source)}")
    if "://" in (path := os.fspath(source)):
        return open_url(path)
    check_path(path)
    if not (folder := Path(path).expanduser().absolute()).is_dir():
        kind = NotADirectoryError if folder.exists() else FileNotFoundError
        raise kind(f"there is no folder {folder}; give a local folder or a URL such as s3://")
    return LocalStore(folder)


def _given(keys: Iterable[str], endings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    if not _is_collection(keys):
        raise TypeError(f"keys must be a list of strings, not {type(keys)}")
    kept = []
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"keys must be strings, not {key!r}")
        if not key or key[0] == "/" or key[-1] == "/" or "//" in key or key[:2] == "./":
            raise ValueError(
                f"{without_credentials(key)!r} is not a key; name an object relative to the "
                "source, such as 'cat/1.jpg'"
            )
        if key.lower().endswith(endings):
            kept.append(key)
    if not kept:
        raise ValueError("keys is empty" + (f" but for names without {endings}" * any(endings)))
    classes = sorted({key.partition("/")[0] for key in kept if "/" in key})
    if classes and (loose := next((key for key in kept if "/" not in key), None)):
        raise ValueError(
            f"{loose!r} has no class folder and other keys have one; give keys that are all in "
            "class folders, or all outside them"
        )
    return kept, classes


def _listed(store: Objects, endings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    objects, folders = store.listing("", deep=True, folders=True)
    files = [key for key, (size, _) in objects.items() if size or not _is_marker(key)]
    files = [key for key in files if not _is_hidden(key)]
    keys = [key for key in files if key.lower().endswith(endings)]
    if not keys:
        why = f"none of its {len(files)} objects ends in {endings}; check extensions="
        why = why if files else "it is empty; check the prefix"
        raise FileNotFoundError(f"found nothing to read in {store.name}: {why}")
    if not (labelled := [key for key in keys if "/" in key.lstrip("/")]):
        return sorted(keys), []
    if len(keys) > 2 * len(labelled):
        warnings.warn(
            f"{len(keys) - len(labelled)} of the {len(keys)} objects in {store.name} are "
            "outside the class folders and are left out; name them in keys= to read them",
            stacklevel=3,
        )
    # A class with no samples keeps its number, so that splits agree on the labels.
    return sorted(labelled, key=_walk_order), sorted(f for f in folders if not _is_hidden(f))


def _is_marker(key: str) -> bool:
    """Whether an empty object stands for a folder that holds nothing."""
    return "." not in key.rpartition("/")[2] or key.endswith("_$folder$")


def _is_hidden(key: str) -> bool:
    return key.startswith(".") or "/." in key


def _class_of(key: str) -> str:
    return key.lstrip("/").partition("/")[0]


def _walk_order(key: str) -> tuple[str, str, str]:
    """`ImageFolder` sorts classes, then the folders within one, then the names within those."""
    folder, _, name = key.rpartition("/")
    return _class_of(key), folder, name
