"""`Shards(batch=N)`: Parquet rows as dicts of columns, with pyarrow's rows as the oracle."""

import datetime
import random
import weakref

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from aioloader import AioLoader, Mix, Shuffle
from aioloader.datasets import Shards
from tests.integration.shard_files import payload, write, write_many
from tests.resuming import assert_resumes_at_every_step, stored
from tests.store import FileStore
from tests.support import flat, plain

COUNTS = [7, 0, 12, 1, 9, 5, 2, 6, 3, 8]
TOTAL = sum(COUNTS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    return f"{folder}/{write_many(folder, 'parquet', COUNTS)}"


def loader_of(source, batch=8, **options):
    return AioLoader(Shards(source, batch=batch), None, seed=0, **options)


def numbers(batch):
    assert batch["text"] == [payload(n, 20) for n in batch["n"].tolist()]
    return batch["n"].tolist()


def one_batch(folder, *tables, **options):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet", row_group_size=2)
    (batch,) = loader_of(f"{folder}/*.parquet", 99, **options)
    return batch


def test_batches_are_filled_across_row_groups_and_files(files):
    due = [list(range(TOTAL))[at : at + 8] for at in range(0, TOTAL, 8)]
    assert list(map(numbers, loader_of(files))) == due
    assert list(map(numbers, Shards(files, batch=8))) == due


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_kind_of_column(tmp_path, shuffle):
    tensors = {
        "n": torch.arange(3),
        "small": torch.tensor([1, 2, 255], dtype=torch.uint8),
        "half": torch.tensor([0.5, 1, 2], dtype=torch.float16),
        "flag": torch.tensor([True, False, True]),
        "null": torch.tensor([1, torch.nan, 3]),
        "code": torch.tensor([7, 7, 9]),
        "fixed": torch.arange(6.0).view(3, 2),
        "even": torch.arange(6, dtype=torch.int16).view(3, 2),
        "nested": torch.arange(12).view(3, 2, 2),
    }
    lists = {
        "text": ["a", None, "c"],
        "ragged": [[1], [], [2, None]],
        "absent": [[1.0], None, [2.0]],
        "words": [["a"], ["b"], ["c"]],
        "record": [{"a": 1}, {"a": 2}, None],
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
        "nothing": [None] * 3,
    }
    table = lists | {name: tensors[name].numpy() for name in ("n", "small", "half", "flag")}
    table |= {
        "null": pa.array([1, None, 3], pa.float32()),
        "code": pa.array([7, 7, 9]).dictionary_encode(),
        "fixed": pa.array(tensors["fixed"].tolist(), pa.list_(pa.float32(), 2)),
        "even": pa.array(tensors["even"].tolist(), pa.large_list(pa.int16())),
        "nested": tensors["nested"].tolist(),
    }
    batch = one_batch(tmp_path, table, shuffle=shuffle)
    order = batch["n"].tolist()
    assert list(batch) == list(table) and sorted(order) == [0, 1, 2]
    for name, values in tensors.items():
        torch.testing.assert_close(batch[name], values[order], rtol=0, atol=0, equal_nan=True)
    assert {name: batch[name] for name in lists} == {
        name: [values[n] for n in order] for name, values in lists.items()
    }


def test_files_may_differ_in_column_order_and_in_how_they_store_text(tmp_path):
    batch = one_batch(
        tmp_path,
        {"x": [1.0], "text": ["a"]},
        {"text": pa.array(["b"], pa.large_string()), "x": [None]},
        {"x": [3.0], "text": pa.array(["c"]).dictionary_encode()},
    )
    assert batch["text"] == ["a", "b", "c"] and batch["x"].nan_to_num().tolist() == [1, 0, 3]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"a": [1, 2, None]}, r"column 'a' has a null in row 2 of .*1\.parquet"),
        ({"a": [1.5]}, r"column 'a' has int64 in .*0\.parquet and double in .*1\.parquet"),
        ({"a": [1], "b": [1.0]}, "only one of .* has the column 'b'"),
        ({"a": ["one"]}, r"cannot make one batch .*0\.parquet, .*1\.parquet"),
    ],
)
def test_rows_that_do_not_fit_a_tensor_raise_and_are_never_dropped(tmp_path, second, message):
    with pytest.raises(ValueError, match=message):
        one_batch(tmp_path, {"a": [0]}, second, on_error="drop")


def test_a_shuffle_mixes_files_alike_at_any_worker_count_and_origins_name_each_row(files):
    with loader_of(files, shuffle=True) as loader:
        batches = []
        for batch in loader:
            batches.append(numbers(batch))
            origins = loader.origins()
            assert [pq.read_table(name)["n"][row].as_py() for name, row in origins] == batches[-1]
            assert len(batches) > 1 or len(dict(origins)) >= 6
        assert list(map(numbers, loader)) != batches
    assert sorted(flat(batches)) == list(range(TOTAL)) and set(map(len, batches[:-1])) == {8}
    for workers in (0, 1, 3):
        assert list(map(numbers, loader_of(files, shuffle=True, num_workers=workers))) == batches


def noisy(batch):
    return batch["n"] + random.random()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "transform": [Shuffle(3), noisy]},
        {"shuffle": True, "shard": (1, 2), "steps": 9, "transform": [Shuffle(2), noisy]},
    ],
    ids=["plain", "shuffled", "rounds"],
)
@pytest.mark.filterwarnings("ignore:.*unequal shares")
def test_resume_at_every_step(files, options):
    makers = (lambda n=n: loader_of(files, num_workers=n, **options) for n in (None, 0))
    assert_resumes_at_every_step(*makers, epochs=1)


def test_a_mix_takes_batches_and_names_their_rows_after_a_resume(files, tmp_path):
    other = write(tmp_path / "other.parquet", range(100, 103))

    def make():
        parts = {"a": Shards(files, batch=8), "b": Shards(other, batch=5)}
        mix = Mix(parts, size=lambda batch: len(batch["n"]))
        return AioLoader(mix, None, True, seed=0, steps=7, transform=[Shuffle(2)])

    assert_resumes_at_every_step(make, epochs=1)
    with make() as loader, make() as resumed:
        steps = [(batch["n"].tolist(), loader.origins(), stored(loader)) for batch in loader]
        assert loader.stats().sources["b"].size % 5 == 0 < loader.stats().sources["b"].rounds - 1
        resumed.load_state_dict(steps[1][2])
        assert [resumed.origins() for _ in resumed] == [origins for _, origins, _ in steps[2:]]
    rows, origins, _ = next(step for step in steps if step[0][0] >= 100)
    assert origins == [("b", (str(other), n - 100)) for n in rows] and len(rows) == 5


@pytest.mark.parametrize("counts", [COUNTS, [TOTAL]], ids=["many files", "one file"])
def test_two_ranks_hand_over_to_three_from_a_store(tmp_path, counts):
    name, seen, states = write_many(tmp_path, "parquet", counts), [], []
    with FileStore(tmp_path) as store:

        def make(*shard):
            options = {"shuffle": True, "shard": shard, "even": False, "transform": [Shuffle(2)]}
            return loader_of(f"{store.url}/{name}", 4, **options)

        for rank in range(2):
            with make(rank, 2) as loader:
                seen += numbers(next(iter(loader)))
                states.append(stored(loader))
        for rank in range(3):
            with make(rank, 3) as loader:
                loader.load_state_dict(states)
                seen += flat(map(numbers, loader))
    assert sorted(seen) == list(range(TOTAL))


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_stay_full_past_a_corrupt_file(tmp_path, shuffle):
    name = write_many(tmp_path, "parquet", [6, 6, 6])
    (tmp_path / "01.parquet").write_bytes(b"PAR1 broken")

    def make():
        return loader_of(f"{tmp_path}/{name}", 4, shuffle=shuffle, on_error="drop")

    with make() as loader:
        batches = list(map(numbers, loader))
        assert len(loader.stats().failures) == 1
    assert sorted(flat(batches)) == [*range(6), *range(12, 18)] and len(batches) == 3
    assert_resumes_at_every_step(make, epochs=1)


def test_a_missing_file_raises_in_its_place_and_the_state_before_it_is_exact(tmp_path):
    name = f"{tmp_path}/{write_many(tmp_path, 'parquet', [6, 6])}"
    with loader_of(name, 4) as loader, loader_of(name, 4) as resumed:
        (tmp_path / "01.parquet").rename(tmp_path / "away")
        batches = iter(loader)
        assert numbers(next(batches)) == [0, 1, 2, 3]
        with pytest.raises(FileNotFoundError):
            next(batches)
        state = stored(loader)
        (tmp_path / "away").rename(tmp_path / "01.parquet")
        resumed.load_state_dict(state)
        assert flat(map(numbers, resumed)) == list(range(4, 12))


def test_batches_that_are_read_ahead_stay_within_the_bound(tmp_path):
    pq.write_table(pa.table({"x": torch.arange(4 << 20).numpy()}), path := tmp_path / "x.parquet")
    alive, counts = weakref.WeakSet(), []

    def note(batch):
        assert batch["x"].untyped_storage().nbytes() == 1 << 19
        alive.add(batch["x"])
        counts.append(len(alive))
        return batch

    assert sum(1 for _ in loader_of(path, 1 << 16, transform=note, max_buffer_bytes=2 << 20)) == 64
    assert max(counts) <= 2 * 4 + 1


def test_default_conversion_gives_what_dataloader_gives():
    samples = [{"a": ["x", None, 1], "b": [torch.ones(1).numpy(), "x"], "c": {"d": (1, [2])}}]
    (ours,), (theirs,) = AioLoader(samples, None), torch.utils.data.DataLoader(samples, None)
    assert plain(ours) == plain(theirs) and torch.is_tensor(ours["b"][0])


def test_what_cannot_work_is_refused_early(files, tmp_path):
    with pytest.raises(ValueError, match="batch= is for Parquet files"):
        Shards(write(tmp_path / "x.jsonl", [0]), batch=2)
    with pytest.raises(ValueError, match="batch= is for Parquet files"):
        Shards(files, batch=2, read=iter)
    with pytest.raises(ValueError, match="batch must be"):
        Shards(files, batch=0)
    with pytest.raises(ValueError, match="batch_size=None"):
        AioLoader(Shards(files, batch=2))
    with pytest.raises(ValueError, match="another batch="):
        loader_of(files, 4).load_state_dict(loader_of(files).state_dict())
