"""WebDataset's tar files: neighbours whose names agree up to the first dot are a sample."""

import math
import re
import tarfile
from collections.abc import Iterator
from typing import Any

from aioloader._sources.shards.parts import Broken, Record
from aioloader.datasets._format import LARGEST_RECORD, Misread, Sequential
from aioloader.datasets._tar_headers import LongHeader, Member, read_member

_END_MARK_BYTES = 1024
_USUAL_PADDING = 1 << 17
_ROUND_SIZES = 2**26 * 3 * 5**3
"""A multiple of every record size that people choose with `tar -b`, such as 512 or 2,000 blocks."""
_REMEMBERED_KEYS = 1 << 14
_METADATA = re.compile("__[^/]*__($|/)")


class Tar(Sequential):
    def _scan(self, file: Any, number: int, offset: int, end: int | None) -> Iterator[Record]:
        residue, modulus = self._piece.turns()
        key, start, size = None, offset, 0
        sample: dict[str, Any] = {}
        broken: Broken | None = None
        seen: dict[str, str] = {}
        passed: Member | None = None
        for at, member in self._members(file, offset, end):
            named = ("", "") if member is None else _key_and_field(member)
            if named is None:
                passed = member if member and _has_no_extension(member) else passed
                continue
            if named[0] != key:
                if key is not None:
                    if number % modulus == residue:
                        yield number, start, at, broken or sample
                    number, start = number + 1, at
                if member is None:
                    if passed and key is None and not offset:
                        raise self._has_no_sample(passed)
                    return
                key, broken, size = named[0], None, 0
                sample = {"__key__": key}
                self._check_together(seen, *named, at)
            assert member is not None
            size += member.size
            if size > LARGEST_RECORD:
                raise self._too_large(self._place(start))
            if problem := _problem(member, named[1] in sample):
                place = f"{member.name!r}, at {self._place(at)} of {self._name}"
                broken = broken or Broken(ValueError(f"{place}, {problem}"))
                continue
            sample[named[1]] = self._data(file, member, at)

    def _data(self, file: Any, member: Member, at: int) -> bytes:
        if member.stored is None:
            data: bytes = self._read(file.read, member.size, at)
            if len(data) < member.size:
                raise self._corrupt(self._place(at), f"it ends within {member.name!r}")
            return data
        whole = bytearray(member.size)
        for start, size in member.stored:
            if not 0 <= start <= start + size <= member.size:
                raise self._corrupt(self._place(at), f"{member.name!r} has a bad map of holes")
            stretch = member._replace(size=size, stored=None)
            whole[start : start + size] = self._data(file, stretch, at)
        return bytes(whole)

    def _members(
        self, file: Any, offset: int, end: int | None
    ) -> Iterator[tuple[int, Member | None]]:
        """Each header's offset and member, with `file` at its data. Last, the end and `None`."""
        while end is None or offset < end:
            try:
                file.seek(offset)
                member = read_member(file, offset)
            except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
                self._check_end(file, offset)
                break
            except tarfile.EmptyHeaderError:  # type: ignore[attr-defined]
                raise self._corrupt(self._place(offset), "the archive has no end mark") from None
            except LongHeader as error:
                raise Misread(f"{self._name} has, at {self._place(offset)}, {error}") from None
            except MemoryError:
                raise
            except Exception as error:
                raise self._corrupt(self._place(offset), error) from None
            yield offset, member
            offset = member.end
        yield offset, None

    def _check_end(self, file: Any, offset: int) -> None:
        """`tarfile` stops at the first block of zeros, and would lose what follows in silence."""
        size = offset + tarfile.BLOCKSIZE
        while rest := self._read(file.read, _USUAL_PADDING, offset):
            if rest.count(0) < len(rest):
                raise Misread(
                    f"in {self._name}, data follows the end mark at {self._place(offset)}. To join "
                    "archives, use tar --concatenate and not cat; or else the file is damaged"
                )
            size += len(rest)
        # Writers fill the last record with zeros, and so does a download that broke off.
        most = max(_USUAL_PADDING, math.gcd(size, _ROUND_SIZES)) + _END_MARK_BYTES
        if size - offset > most:
            raise Misread(
                f"{self._name} ends with {size - offset:,} zeros from {self._place(offset)}, past "
                f"the limit of {most:,} for its size. If a download broke off, fetch it again; "
                "otherwise make the archive with tar's default blocking factor"
            )

    def _has_no_sample(self, member: Member) -> Misread:
        return Misread(
            f"{self._name} has files such as {member.name!r}, but none with an extension, which "
            "names a sample's field. Rename them, or read the archive with read="
        )

    def _check_together(self, seen: dict[str, str], key: str, field: str, at: int) -> None:
        if seen.get(key, field) != field:
            raise Misread(
                f"in {self._name}, the files of the sample {key!r} are not next to each other "
                f"(see {self._place(at)}). Make the archive again with tar --sort=name"
            )
        if len(seen) < _REMEMBERED_KEYS:
            seen[key] = field


def _key_and_field(member: Member) -> tuple[str, str] | None:
    """`None` for folders, hidden files, names with no extension and WebDataset's own metadata."""
    name = member.name
    while name.startswith("./"):
        name = name[2:]
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    if member.is_folder or not (stem and dot) or _METADATA.match(name):
        return None
    return folder + slash + stem, field.lower()


def _has_no_extension(member: Member) -> bool:
    base = member.name.rpartition("/")[2]
    return member.is_file and "." not in base and not _METADATA.match(member.name)


def _problem(member: Member, repeats: bool) -> str | None:
    if not member.is_file:
        return "is a link or a device. Make the archive with --dereference and --hard-dereference"
    return "comes twice in its sample" if repeats else None
