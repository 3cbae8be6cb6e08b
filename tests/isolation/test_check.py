"""`aioloader.check` and its command."""

import asyncio
import dataclasses
import io
import itertools
import os
import re
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from aioloader import AioLoader, check
from aioloader.__main__ import main
from aioloader._util.tree import fingerprints
from tests.isolation.patterns import PATTERNS
from tests.isolation.tools import draws, global_states
from tests.support import KINDS, AsyncNumbers, Numbers, Stream, flat, plain, start_script

FILE = io.BytesIO(bytes(range(256)))
BARRIER = threading.Barrier(2)
DESCRIPTOR = os.open(__file__, os.O_RDONLY)


def racy(index):
    """Reads by a bare descriptor. Given company, samples 4 and 5 seek before either reads."""
    with_company = get_worker_info().num_workers > 1
    if index not in (4, 5):
        return {"label": index, "pixels": index}
    os.lseek(DESCRIPTOR, 2, os.SEEK_SET)
    if with_company:
        BARRIER.wait(30)
    return {"label": index, "pixels": os.read(DESCRIPTOR, 1)}


def racy_loader():
    return AioLoader(Numbers(8, racy))


def sound_loader():
    return AioLoader(Numbers(8, draws))


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_loader_agrees(kind, batch_size):
    report = check(AioLoader(kind(10, draws), batch_size, transform=lambda row: (row, draws())))
    assert report and report.ok
    assert str(report) == "ok: concurrent and serial reads agree on 10 samples"


def test_a_race_that_auto_cannot_see():
    report = check(racy_loader())
    assert not report
    assert (report.verdict, report.stage, report.field) == ("race", "fetch", "['pixels']")
    assert report.index in (4, 5)
    assert f"index {report.index}, field ['pixels']" in str(report)
    assert "isolation='serial'" in str(report)


@pytest.mark.parametrize(
    ("name", "isolation", "seen"),
    [
        ("handle_deep_in_a_long_list", "auto", "large data in dataset is changed, and each"),
        (
            "handle_in_a_cached_function",
            "auto",
            r"opened is given an open handle.*calls are serial",
        ),
        ("row_scaled_in_place", "auto", r"dataset\.rows is changed, and each worker has its own"),
        ("handle_in_a_table", "shared", r"dataset\.files.* is changed$"),
    ],
)
def test_what_the_reads_were_seen_to_do_is_reported(name, isolation, seen, tmp_path):
    dataset = PATTERNS[name].make(tmp_path)
    report = check(AioLoader(dataset, 4, isolation=isolation, num_workers=1), batches=2)
    assert re.search(seen, report.observations[0])
    assert f"seen: {report.observations[0]}" in str(report)
    for file in getattr(dataset, "files", {}).values():
        file.close()


def test_the_suggested_setting_cures_it():
    def read(index):
        FILE.seek(index)
        torch.ones(50, 50).mm(torch.ones(50, 50))  # lets other threads run
        return FILE.read(1)

    assert check(AioLoader(Numbers(64, read), isolation="serial"))


def test_a_race_in_the_transform_or_collate_names_the_stage():
    report = check(AioLoader(Numbers(8), transform=racy))
    assert (report.verdict, report.stage, report.field) == ("race", "transform", "['pixels']")
    report = check(AioLoader(Numbers(8), collate_fn=lambda batch: racy(batch[0])))
    assert (report.verdict, report.stage) == ("race", "collate")
    assert f"batch {report.index}," in str(report)


def test_a_race_across_an_await():
    class Forgetful(AsyncNumbers):
        async def __getitem__(self, index):
            self.index = index
            await asyncio.sleep(0)
            return self.index

    report = check(AioLoader(Forgetful(16), 8))
    assert (report.verdict, report.index) == ("race", 0)
    assert "concurrency=1" in report.suggestion
    assert check(AioLoader(Forgetful(16), 8, concurrency=1))


def test_an_error_that_comes_only_with_company_is_a_race():
    def read(index):
        if index == 5 and get_worker_info().num_workers > 1:
            raise OSError("busy")
        return index

    report = check(AioLoader(Numbers(8, read), sampler=[7, 5, 3]))
    assert (report.verdict, report.index) == ("race", 5)
    assert "busy" in report.field


def test_an_error_in_a_serial_read_is_raised():
    with pytest.raises(ZeroDivisionError):
        check(AioLoader(Numbers(4, lambda index: 1 / index)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_that_differs_even_serially(kind):
    clock = itertools.count()
    report = check(AioLoader(kind(8, lambda i: (i, next(clock) if i == 6 else 0)), 4))
    assert (report.verdict, report.index, report.field) == ("unstable", 6, "[1]")
    assert "not a race" in str(report)


def test_a_sharded_stream_agrees():
    assert check(AioLoader(Stream(4, lambda i: (get_worker_info().id, i)), 2, num_workers=3))


@pytest.mark.parametrize("seed", [None, 1])
def test_the_loader_and_the_trainer_are_left_as_they_were(seed):
    def run(checked):
        torch.manual_seed(0)
        loader = AioLoader(Numbers(12, lambda i: (i, draws())), 3, shuffle=True, seed=seed)
        batches = iter(loader)
        first, before = next(batches), global_states()
        assert not checked or check(loader)
        assert global_states() == before
        return plain([first, *batches, *loader])

    assert run(True) == run(False)


def test_batches_limits_the_reading():
    assert check(AioLoader(Numbers(10**6), 4), batches=3).compared == 12


def test_what_can_be_read_only_once_is_refused_unread():
    for loader in (AioLoader(n for n in range(3)), AioLoader(Numbers(3), sampler=iter(range(3)))):
        with pytest.raises(ValueError, match="only once"):
            check(loader)
        assert flat(loader) == [0, 1, 2]


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs an AioLoader"):
        check(torch.utils.data.DataLoader([1]))
    with pytest.raises(ValueError, match="batches"):
        check(sound_loader(), 0)


@dataclasses.dataclass(slots=True, repr=False)
class Slotted:
    value: int


class Text(str):
    def __init__(self, _):
        self.language = "en"


def looped(n):
    items = [n]
    items += [items, items]
    return items


VALUES = {
    "tensor": lambda n: torch.tensor(n),
    "dtype": lambda n: torch.zeros(1, dtype=[torch.int32, torch.float32][n]),
    "bfloat16": lambda n: torch.full((2,), n, dtype=torch.bfloat16),
    "column": lambda n: torch.full((1, 3), n)[:, 0],
    "conjugate": lambda n: torch.tensor([n * 1j]).conj(),
    "empty": lambda n: torch.empty(0, n),
    "sparse": lambda n: torch.tensor([n, 1]).to_sparse(),
    "meta": lambda n: torch.empty(n, device="meta"),
    "long array": lambda n: np.insert(np.zeros(5000), 2500, n),
    "object array": lambda n: np.array([np.insert(np.zeros(5000), 2500, n), None], dtype=object),
    "slots": Slotted,
    "buffer": lambda n: io.BytesIO(bytes([n])),
    "text": lambda n: Text(f"<x at 0x{n}>"),
    "containers": lambda n: [[], {}][n],
    "cycle": looped,
    "opaque": lambda n: (n, object(), lambda: None),
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_fingerprints_follow_contents(make):
    values = [make(0), make(0), make(1)]
    same, again, other = (list(fingerprints(value, addresses=False)) for value in values)
    assert same == again != other


def test_the_command_exits_with_the_verdict(tmp_path, capsys):
    assert main(["check", f"{__name__}:sound_loader", "--batches", "2"]) == 0
    assert "agree on 2 samples" in capsys.readouterr().out
    script = "import runpy; runpy.run_module('aioloader', run_name='__main__')"
    with start_script(script, tmp_path, "check", f"{__name__}:racy_loader") as process:
        out, _ = process.communicate()
    assert process.returncode == 1
    assert "race in fetch: index" in out and "['pixels']" in out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["train.py"], "expected module:function"),
        (["no_such_module:make"], "cannot load"),
        ([f"{__name__}:missing"], "cannot load"),
        (["builtins:list"], "gave a list"),
        ([f"{__name__}:sound_loader", "--batches", "0"], "at least 1"),
    ],
)
def test_the_command_explains_bad_arguments(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert complaint in capsys.readouterr().err
