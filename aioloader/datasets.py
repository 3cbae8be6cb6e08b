"""Datasets that read from object stores. They need the `objects` extra."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch.utils.data import Dataset

from aioloader._runners.scheduling import new_threads_batched

try:
    from obstore import exceptions
    from obstore.store import LocalStore, MemoryStore, ObjectStore, from_url
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "aioloader.datasets needs obstore; install aioloader with its [objects] extra",
        name=error.name,
    ) from error

__all__ = ["ObjectFolder"]

_STORE_ERRORS = (exceptions.BaseError, OSError)
_SECRET_NAME = re.compile("secret|token$|key$|key_id$|password|sas", re.IGNORECASE)
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_")
_SHORTEST_SECRET = 8
"""Blanking a stand-in such as "test" would only garble the message."""

_used = False
_inherited = False
"""This process was forked from one that had started obstore's threads, and has none."""


class ObjectFolder(Dataset[Any]):
    """`ImageFolder`'s layout on S3, GCS, Azure or disk, read asynchronously.

    A sample is `(bytes, label)`, or just `bytes` where the objects are in no class folders.

    Args:
        source: An `s3://`, `gs://` or `az://` URL, a local path, or an obstore store.
        extensions: Keep only names with one of these endings, in any letter case.
        keys: Read these keys, relative to `source` and in this order, instead of listing.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | ObjectStore,
        *,
        extensions: str | Iterable[str] | None = None,
        keys: Iterable[str] | None = None,
    ) -> None:
        endings = _endings(extensions)
        self.store = _open(source)
        if keys is None:
            self.keys, self.classes = _listed(self.store, endings)
        else:
            self.keys, self.classes = _given(keys, endings)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self.targets: list[int] | None = None
        if self.classes:
            self.targets = [self.class_to_idx[key.partition("/")[0]] for key in self.keys]

    def __len__(self) -> int:
        return len(self.keys)

    async def __getitem__(self, index: int) -> tuple[bytes, int] | bytes:
        key = self.keys[index]
        _check_process()
        try:
            response = await self.store.get_async(key)
            data = bytes(await response.bytes_async())
        except _STORE_ERRORS as error:
            failure = _explain(error, f"read {key!r} from", self.store)
        else:
            return data if self.targets is None else (data, self.targets[index])
        raise failure  # out here, so that the error with the secrets is not its context

    def __repr__(self) -> str:
        return f"<ObjectFolder: {len(self)} in {len(self.classes)} classes, {_name(self.store)}>"


def _check_process() -> None:
    """Runs for each sample, where even `os.getpid` shows in the rate."""
    if not _used:
        _start_obstore()
    if _inherited:
        raise RuntimeError(
            "obstore would wait for ever here, because this process was forked from one that had "
            "used it. Make the ObjectFolder after the fork, or give it keys= so that the parent "
            "lists nothing, or start processes with 'spawn'"
        )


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
    url = os.fspath(source)
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        folder = Path(url).expanduser().absolute()
        if re.match(r"(s3|gs|az):/", url):
            raise ValueError("a URL has two slashes after the colon; pass a str, not a Path")
        if not folder.is_dir():
            kind = NotADirectoryError if folder.exists() else FileNotFoundError
            raise kind(f"there is no folder {folder}; give a local folder or a URL such as s3://")
        return LocalStore(folder)
    if scheme not in ("http", "https", "file"):
        if "?" in rest or re.match("[^/]*:.*@", rest):
            raise ValueError(
                f"this {scheme}:// URL seems to hold credentials or options; put them in the "
                "environment, or pass a configured obstore store"
            )
        bucket, _, prefix = rest.partition("/")
        url = f"{scheme}://{bucket}/{quote(prefix)}"  # literal, as the clouds' own tools take it
    try:
        return from_url(url)
    except (*_STORE_ERRORS, ValueError) as error:
        reason = _reason(error, None)
    raise ValueError(
        f"cannot open {_without_credentials(url)}: {reason}. Give an s3://, gs:// or az:// URL, a "
        "local path, or a configured obstore store"
    )


def _given(keys: Iterable[str], endings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    if not _is_collection(keys):
        raise TypeError(f"keys must be a list of strings, not {type(keys)}")
    kept = []
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"keys must be strings, not {key!r}")
        if not key or key[0] == "/" or key[-1] == "/" or "//" in key or key[:2] == "./":
            raise ValueError(
                f"{_without_credentials(key)!r} is not a key; name an object relative to the "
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


def _listed(store: ObjectStore, endings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    _check_process()
    try:
        files = _files(store)
        keys = [key for key in files if key.lower().endswith(endings)]
        labelled = [key for key in keys if "/" in key]
        # A class with no samples keeps its number, so that splits agree on the labels.
        folders = store.list_with_delimiter()["common_prefixes"] if labelled else []
    except _STORE_ERRORS as error:
        failure = _explain(error, "list", store)
    else:
        if not keys:
            why = f"none of its {len(files)} objects ends in {endings}; check extensions="
            why = why if files else "it is empty; check the prefix"
            raise FileNotFoundError(f"found nothing to read in {_name(store)}: {why}")
        if not labelled:
            return sorted(keys), []
        if len(keys) > 2 * len(labelled):
            warnings.warn(
                f"{len(keys) - len(labelled)} of the {len(keys)} objects in {_name(store)} are "
                "outside the class folders and are left out; name them in keys= to read them",
                stacklevel=3,
            )
        return sorted(labelled, key=_walk_order), sorted(f for f in folders if not _is_hidden(f))
    raise failure


def _files(store: ObjectStore) -> list[str]:
    """Every key but hidden ones and folder markers, whose final slash the listing drops."""
    sizes = {item["path"]: item["size"] for page in store.list(chunk_size=1000) for item in page}
    folders: set[str] = {""}
    for key in sizes:
        while (key := key.rpartition("/")[0]) not in folders:
            folders.add(key)

    def is_marker(key: str) -> bool:
        return key in folders or "." not in key.rpartition("/")[2] or key.endswith("_$folder$")

    return [
        key for key, size in sizes.items() if (size or not is_marker(key)) and not _is_hidden(key)
    ]


def _is_hidden(key: str) -> bool:
    return key.startswith(".") or "/." in key


def _walk_order(key: str) -> tuple[str, str, str]:
    """`ImageFolder` sorts classes, then the folders within one, then the names within those."""
    folder, _, name = key.rpartition("/")
    return key.partition("/")[0], folder, name


def _name(store: ObjectStore) -> str:
    return _without_credentials(repr(store))


def _without_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]*:\S*@", "***@", text)
    return re.sub(r"(://[^?\s]*\?)[^\s\")]*", r"\1***", text)


def _reason(error: Exception, store: ObjectStore | None) -> str:
    """obstore's message without its debug dump, a server's echo of the request, or secrets."""
    text = str(error).partition("\n\nDebug source")[0]
    head, *body = re.split(r"(?=<\?xml|<Error)", text, maxsplit=1)
    text = " ".join([head, *re.findall("<(?:Code|Message)>([^<]*)<", "".join(body))])
    settings = [item for item in os.environ.items() if item[0].startswith(_CLOUD_VARIABLES)]
    for name, value in [*settings, *getattr(store, "config", {}).items()]:
        if _SECRET_NAME.search(name) and len(str(value)) >= _SHORTEST_SECRET:
            text = text.replace(str(value), "***")
    return " ".join(_without_credentials(text).split())


def _explain(error: Exception, action: str, store: ObjectStore) -> OSError:
    reason = _reason(error, store)
    # A failed listing has no exception class of its own, only the status in its text.
    status = re.search(r"status code: (\d+)", reason)
    code = status[1] if status else None
    refused = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError | PermissionError
    start = f"cannot {action} {_name(store)}"
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError) or code == "404":
        return FileNotFoundError(f"{start}: it does not exist; check the name ({reason})")
    if isinstance(error, refused) or code in ("401", "403"):
        return PermissionError(
            f"{start}: access was refused; check the credentials and what they allow ({reason})"
        )
    return OSError(f"{start}: {reason}")
