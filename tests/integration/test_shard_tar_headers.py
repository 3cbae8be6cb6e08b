"""The quick reader of tar headers, with `tarfile` as the oracle."""

import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader.datasets._tar_headers import Member, read_member

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
TYPES = [tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.CONTTYPE]


def entry(format, name, size=3, type=tarfile.REGTYPE, mtime=0, pax_headers=()):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.mtime = size, type, mtime
    member.pax_headers = dict(pax_headers)
    return member.tobuf(format, "utf-8") + bytes(size + -size % 512)


def by_tarfile(data):
    """The first member, and where its data begins."""
    with tarfile.TarFile(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        first = archive.next()
        member = Member(first.name, first.size, first.isdir(), first.isreg(), archive.offset)
        return member, first.offset_data


def by_us(data, offset=0):
    file = io.BytesIO(bytes(offset) + data)
    file.seek(offset)
    member = read_member(file, offset)
    return member._replace(end=member.end - offset), file.tell() - offset


@given(
    format=st.sampled_from(FORMATS),
    name=st.builds(
        str.__add__,
        st.sampled_from(["", "./", "a" * 91, "a" * 99, "b/" * 60]),
        st.text("a./ \né長\udcff", min_size=1, max_size=9),
    ),
    size=st.sampled_from([0, 1, 511, 512, 513]),
    type=st.just(tarfile.REGTYPE) | st.sampled_from(TYPES),
    mtime=st.sampled_from([0, 1.7e9 + 0.25]),
    pax_headers=st.dictionaries(
        st.sampled_from(["atime", "ctime", "size", "path", "comment"]),
        st.sampled_from(["1", "1" * 3, "0" * 600]),
        max_size=2,
    ),
)
def test_a_member_is_what_tarfile_finds(format, name, **fields):
    if format == tarfile.USTAR_FORMAT:
        name = name.replace("a" * 91, "a" * 60)
    data = entry(format, name, **fields) + bytes(1024)
    assert by_us(data) == by_us(data, 1536) == by_tarfile(data)


@pytest.mark.parametrize("format", FORMATS)
def test_a_header_with_any_byte_changed_is_refused_or_read_as_tarfile_reads_it(format):
    sound = entry(format, "a/0001.jpg", mtime=1.5) + bytes(1024)
    data_start = by_tarfile(sound)[1]
    for at in {*range(512), *range(data_start - 512, data_start)}:
        for bit in (1, 0x10, 0x80):
            data = sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :]
            try:
                expected = by_tarfile(data)
            except tarfile.TarError:
                with pytest.raises(tarfile.TarError):
                    by_us(data)
            else:
                assert by_us(data) == expected


def test_headers_that_are_cut_short_are_refused():
    data = entry(tarfile.PAX_FORMAT, "1.jpg", mtime=1.5)
    for size in range(0, 1536, 64):
        with pytest.raises(tarfile.TarError):
            by_us(data[:size])
