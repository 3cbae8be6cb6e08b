"""A user's program passes strict mypy, and the loader knows its sample type."""

import inspect
import subprocess
import sys

import aioloader
from aioloader import AioLoader
from tests.support import ROOT

PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

from torch.utils.data import DataLoader, Dataset

from aioloader import AioLoader, Budget, Pack, Shuffle, Stage


class Files(Dataset[bytes]):
    def __getitem__(self, index: int) -> bytes:
        return b""


class Remote:
    async def __getitem__(self, index: int) -> str:
        return ""


class Live:
    async def __aiter__(self) -> AsyncIterator[float]:
        yield 0.0


async def download(url: str) -> bytes:
    return b""


def lines(raw: bytes) -> Iterator[bytes]:
    yield raw


assert_type(AioLoader(Files(), 8, shuffle=True), AioLoader[bytes])
remote: AioLoader[str] = AioLoader(Remote(), transform=download)
unannotated = AioLoader(Remote())
assert_type(AioLoader(Live(), max_wait=0.1), AioLoader[float])
assert_type(AioLoader(["a"], budget=Budget(9), collate_fn=list), AioLoader[str])
stages = [Stage(download, rate=2), lines, Shuffle(9), Pack(4)]
loader = AioLoader(["a"], transform=stages, progress="train", max_errors=None, steps=3)
inline = AioLoader(range(3), transform=[Stage(download), lines, Shuffle(9)])
as_torchs: DataLoader[str] = loader
for batch in loader:
    print(batch, loader.stats().stages["lines"].p50)


async def train() -> None:
    async with loader:
        async for batch in loader:
            loader.load_state_dict(loader.state_dict())
"""


def test_a_users_program_passes_strict_mypy(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "program.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_docstring_has_every_argument():
    names = inspect.signature(AioLoader).parameters
    assert [name for name in names if f" {name}: " not in AioLoader.__doc__] == []


def test_the_version_and_the_repr():
    assert aioloader.__version__.count(".") == 2
    loader = AioLoader(range(9), 4, shuffle=True, num_workers=2, transform=abs, shard=(0, 2))
    assert repr(loader) == (
        "AioLoader(range, batch_size=4, shuffle=True, num_workers=2, transform=abs, shard=(0, 2))"
    )
