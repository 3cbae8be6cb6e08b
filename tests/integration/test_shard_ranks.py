"""How ranks share files, and resume them at the same or another world size."""

import collections
import itertools
import json
import random
import shutil
from pathlib import Path

import pytest

from aioloader import AioLoader, Budget, Mix, Pack, Shuffle
from aioloader.datasets import Shards
from tests.integration.shard_files import SUFFIXES, loader_of, write, write_many
from tests.resuming import assert_resumes_at_every_step, stored
from tests.store import FileStore
from tests.support import AsyncNumbers, Numbers, Stream, flat

pytestmark = pytest.mark.filterwarnings("ignore:.* ranks get unequal shares")

UNEQUAL = [1, 40, 0, 3, 9, 0, 7]


def ranks_of(dataset, world, **options):
    options = {"shuffle": True, "seed": 1, "even": "steps" in options, **options}
    return [loader_of(dataset, shard=(rank, world), **options) for rank in range(world)]


def take(loader, count):
    return list(itertools.islice(loader, count))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("counts", "world"), [(UNEQUAL, 3), (UNEQUAL, 7), ([50, 10], 5), ([2], 4)])
def test_each_sample_comes_once_over_all_ranks_in_every_epoch(tmp_path, suffix, counts, world):
    ranks = ranks_of(Shards(tmp_path / write_many(tmp_path, suffix, counts)), world)
    for _ in range(3):
        assert sorted(flat(map(flat, ranks))) == list(range(sum(counts)))


def test_order_and_draws_depend_on_seed_and_epoch_alone(tmp_path):
    name, dice = write_many(tmp_path, "tar", [10] * 12), random.Random(0)

    def epochs(root, seed=0, **options):
        stages = [lambda n: n + random.random()]
        loader = loader_of(
            Shards(f"{root}/{name}"), stages=stages, shuffle=True, seed=seed, **options
        )
        return flat(loader), flat(loader)

    first, second = epochs(tmp_path, num_workers=0)
    with FileStore(tmp_path, latency=lambda: dice.random() / 50) as store:
        assert epochs(store.url, num_workers=3, batch_size=7) == (first, second)
    orders = [tuple(map(int, order)) for order in (first, second, epochs(tmp_path, 1)[0])]
    assert len(set(orders)) == 3
    assert len({n // 10 for n in orders[0][:20]}) > 4


@pytest.mark.parametrize(("counts", "world"), [(UNEQUAL, 3), ([0, 0, 5], 3), ([2], 4)])
def test_steps_keeps_ranks_in_step(tmp_path, counts, world):
    ranks = ranks_of(Shards(tmp_path / write_many(tmp_path, "jsonl", counts)), world, steps=15)
    batches = [list(rank) for rank in ranks]
    assert {(len(rank), len(own)) for rank, own in zip(ranks, batches, strict=True)} == {(15, 15)}
    assert {len(batch) for batch in flat(batches)} == {4}
    assert set(flat(flat(batches))) == set(range(sum(counts)))


@pytest.mark.parametrize("world", [1, 2])
def test_steps_over_no_samples_is_an_error(tmp_path, world):
    shards = Shards(tmp_path / write_many(tmp_path, "jsonl", [0, 0]))
    with pytest.raises(RuntimeError, match="no sample"):
        list(ranks_of(shards, world, steps=1)[0])


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "parquet", "jsonl"])
def test_resuming_from_a_server_at_every_step(tmp_path, suffix):
    with FileStore(tmp_path) as store:
        shards = Shards(f"{store.url}/{write_many(tmp_path, suffix, [9, 0, 14])}")
        options = {"stages": [Shuffle(5)], "shuffle": True, "seed": 0, "steps": 5}
        assert_resumes_at_every_step(lambda: loader_of(shards, shard=(2, 4), **options), epochs=1)
        assert_resumes_at_every_step(lambda: loader_of(shards, 6, **options), epochs=1)


def twice(n):
    yield from (2 * n, 2 * n + 1)


def tokens(n):
    return [100 * n + at for at in range(n % 7)]


def ids(block):
    return block["input_ids"].tolist()


HOLDING = {
    "nothing": ({}, lambda n: [n]),
    "Shuffle": ({"stages": [Shuffle(6)]}, lambda n: [n]),
    "generator": ({"stages": [Shuffle(3), twice, Shuffle(3)], "batch_size": 3}, twice),
    "Budget": ({"budget": Budget(9, lambda n: n % 4 + 1, 7), "batch_size": 1}, lambda n: [n]),
    "Pack": ({"stages": [tokens, Shuffle(3), Pack(4), Shuffle(2), ids], "batch_size": 2}, tokens),
}


def elastic_run(dataset, dice, **options):
    """All ranks' samples in one epoch, in worlds that each take a few steps, and the last size."""
    seen, states = [], None
    for last in (False, False, False, True):
        ranks = ranks_of(dataset, dice.randint(1, 5), **options)
        steps = dice.randint(0, 2)
        for rank in ranks:
            if states is not None:
                rank.load_state_dict(states)
            seen += flat(rank if last else take(rank, steps))
        states = [stored(rank) for rank in ranks]
        if min(state["epoch"] for state in states):
            break
    return seen, len(ranks)


@pytest.mark.parametrize("holding", HOLDING)
@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl", "jsonl.gz"])
@pytest.mark.parametrize("counts", [UNEQUAL, [60]], ids=["many", "one"])
def test_the_world_changes_again_and_again_in_one_epoch(tmp_path, holding, suffix, counts):
    shards = Shards(tmp_path / write_many(tmp_path, suffix, counts))
    options, outputs = HOLDING[holding]
    due = sorted(flat(map(outputs, range(60))))
    for round in range(2):
        dice = random.Random(f"{holding}{suffix}{counts}{round}")
        seen, world = elastic_run(shards, dice, **options)
        if holding == "Pack":  # each rank leaves out its last, short block
            seen = flat(seen)
            assert len(set(seen)) == len(seen) and set(seen) <= set(due)
            assert len(due) - len(seen) <= 3 * 5 + 3 * world
        else:
            assert sorted(seen) == due


def test_a_mix_changes_its_world_under_steps_and_uses_up_a_round_before_the_next(tmp_path):
    def row(n):
        return {"n": n, "text": ""}

    parts = [
        Shards(tmp_path / write_many(tmp_path, "tar", [100] * 6)),
        Numbers(600, lambda n: row(1000 + n)),
        AsyncNumbers(600, lambda n: row(2000 + n)),
        Stream(600, lambda n: row(3000 + n)),
    ]
    mix, states, seen = Mix(parts, [3, 1, 1, 1]), None, []
    for world, steps in [(2, 5), (3, 4), (1, 6), (2, 200)]:
        ranks = ranks_of(mix, world, stages=[Shuffle(8)], steps=215)
        for rank in ranks:
            if states:
                rank.load_state_dict(states)
            seen += flat(take(rank, steps))
        states = [stored(rank) for rank in ranks]
    assert len(seen) == 4 * (10 + 12 + 6 + 400)
    counts = collections.Counter(seen)
    assert {counts[n] for n in range(600)} == {1, 2}
    assert {count for n, count in counts.items() if n >= 1000} == {1}


def hops(shards, plan, **options):
    """The samples of each world's ranks, and the last states."""
    states, worlds = None, []
    for world, steps in plan:
        ranks = ranks_of(shards, world, steps=9999, **options)
        for rank in ranks if states else ():
            rank.load_state_dict(states)
        worlds.append([flat(take(rank, steps)) for rank in ranks])
        states = [stored(rank) for rank in ranks]
    return worlds, states


@pytest.mark.parametrize("then", [(1, 6), (3, 1)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_under_steps_a_new_world_reads_what_is_left_before_anything_comes_again(
    tmp_path, then, shuffle
):
    shards = Shards(tmp_path / write_many(tmp_path, "jsonl", [12] * 4))
    worlds, _ = hops(shards, [(2, 5), then], batch_size=3, shuffle=shuffle)
    assert len(set(flat(flat(worlds)))) == 30 + 3 * then[0] * then[1]


def test_many_changes_of_world_repeat_nothing_and_keep_the_state_small(tmp_path):
    shards = Shards(tmp_path / write_many(tmp_path, "jsonl", [5000] * 3))
    worlds, states = hops(shards, [(2, 2), (3, 2), (5, 2), (4, 2)] * 3, stages=[Shuffle(7)])
    seen = flat(flat(worlds))
    assert len(set(seen)) == len(seen) == 4 * 2 * 14 * 3
    assert len(json.dumps(states)) < 40_000


def test_passes_too_short_to_finish_a_file_are_warned_of(tmp_path):
    shards = Shards(tmp_path / write_many(tmp_path, "jsonl", [50] * 2))
    short, enough = (ranks_of(shards, 1, steps=steps)[0] for steps in (3, 30))
    assert [len(list(loader)) for loader in (short, enough, enough)] == [3, 30, 30]
    with pytest.warns(RuntimeWarning, match="later samples will never come"):
        list(short)


def test_a_state_saved_while_a_local_file_was_missing_resumes_once_it_is_back(tmp_path):
    source, seen = tmp_path / write_many(tmp_path, "jsonl", [6] * 3), []
    away = (tmp_path / "01.jsonl").rename(tmp_path / "away")
    with loader_of(Shards(source)) as loader, pytest.raises(FileNotFoundError):
        for batch in loader:
            seen, state = seen + batch, stored(loader)
    away.rename(tmp_path / "01.jsonl")
    (resumed := loader_of(Shards(source))).load_state_dict(state)
    assert seen + flat(resumed) == list(range(18))


def test_a_rank_that_has_read_its_share_waits_for_the_others_epoch(tmp_path):
    shards = Shards(tmp_path / write_many(tmp_path, "jsonl", [4, 12]))
    before, after = ranks_of(shards, 2, shuffle=False), ranks_of(shards, 2, shuffle=False)
    for old, new in zip(before, after, strict=True):
        take(old, 1)
        new.load_state_dict(stored(old))
    assert [flat(rank) for rank in after] == [[], list(range(8, 16))]
    assert sorted(flat(map(flat, after))) == list(range(16))


def test_states_that_do_not_make_a_whole_are_refused(tmp_path):
    shards = Shards(tmp_path / write_many(tmp_path, "jsonl", [20] * 3))
    ranks = ranks_of(shards, 3, steps=9)
    for rank in ranks:
        take(rank, 1)
    a, b, c = map(stored, ranks)
    take(ranks[2], 2)
    other_epoch = stored(ranks[2])
    ranks[2].load_state_dict(c)
    take(ranks[2], 1)
    for states, message in [
        (a, "a list of all ranks' states"),
        ([], "empty"),
        ([a, b], "2 states from a world size of 3"),
        ([a, b, b], "no state of rank 2"),
        ([a, b, other_epoch], "different epochs"),
        ([a, b, stored(ranks[2])], "different steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            ranks_of(shards, 2, steps=9)[0].load_state_dict(states)


@pytest.mark.parametrize("change", ["added", "renamed", "longer", "edited", "moved"])
def test_changed_files_are_refused_and_moved_ones_are_not(tmp_path, change):
    write_many(folder := tmp_path / "data", "tar", [8, 8])
    loader = loader_of(Shards(folder / "*.tar"))
    take(loader, 1)
    state = stored(loader)
    match change:
        case "added":
            write(folder / "02.tar", [99])
        case "renamed":
            (folder / "01.tar").rename(folder / "03.tar")
        case "longer":
            write(folder / "01.tar", range(50))
        case "edited":
            write(folder / "00.tar", reversed(range(8)))
        case "moved":
            folder = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    resumed = loader_of(Shards(folder / "*.tar"), on_error="drop")
    if change == "moved":
        resumed.load_state_dict(state)
        assert flat(resumed) == list(range(4, 16))
        return
    with pytest.raises((ValueError, RuntimeError), match="changed"):
        resumed.load_state_dict(state)
        next(iter(resumed))


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl"])
def test_a_resume_downloads_only_what_is_left_and_what_the_window_held(tmp_path, suffix):
    name = write_many(tmp_path, suffix, [200, 200], size=10_000)
    with FileStore(tmp_path) as store:
        options = {"stages": [Shuffle(8)], "shuffle": True, "seed": 0}
        loader, resumed = (loader_of(Shards(f"{store.url}/{name}"), **options) for _ in "ab")
        batches = iter(loader)
        take(batches, 90)
        resumed.load_state_dict(stored(loader))
        rest, whole = list(batches), store.downloaded()
        assert list(resumed) == rest
        assert store.downloaded() < 0.2 * whole


@pytest.mark.parametrize(("suffix", "files"), [("tar", 8), ("parquet", 1), ("jsonl", 1)])
def test_a_rank_downloads_its_share(tmp_path, suffix, files):
    name = write_many(tmp_path, suffix, [400 // files] * files, size=20_000)
    share = sum(path.stat().st_size for path in tmp_path.iterdir()) / 4
    with FileStore(tmp_path) as store:
        for rank in ranks_of(Shards(f"{store.url}/{name}"), 4):
            assert len(flat(rank)) in range(98, 103)
            assert store.downloaded() < 1.1 * share


def test_the_stored_form_and_seeded_order_stay(tmp_path):
    """The state was written when `Shards` was first released."""
    for name in "abc":
        lines = (json.dumps(f"{name}{n}") for n in range(4))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    shards = Shards(tmp_path / "*.jsonl")
    loader = AioLoader(shards, 4, shuffle=True, seed=0, transform=[Shuffle(3)])
    first, *rest = loader
    assert first == ["c0", "a1", "c1", "a0"]
    loader.load_state_dict(json.loads(Path(__file__).with_name("shards_state.json").read_text()))
    assert list(loader) == rest
