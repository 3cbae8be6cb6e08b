"""`Mix`: proportions, ends, shuffling and ranks."""

import collections
import itertools
import threading

import pytest

from aioloader import AioLoader, Mix
from tests.resuming import Planted, stored
from tests.support import KINDS, AsyncNumbers, Batched, Numbers, Stream, flat


def named(kind, name, length):
    return kind(length, lambda index: (name, index))


def read(mix, batch_size=5, **options):
    with AioLoader(mix, batch_size, collate_fn=list, **options) as loader:
        return flat(loader)


def of(name, samples):
    return [index for part, index in samples if part == name]


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_parts_of_every_kind_keep_their_proportions_over_every_stretch(workers):
    weights = [5, 3, 1, 0.5, 2]
    parts = [named(kind, name, 100) for name, kind in enumerate([*KINDS, Batched])]
    samples = read(Mix(parts, weights), num_workers=workers)
    assert samples == list(Mix(parts, weights))
    assert of(0, samples) == list(range(100))
    for name, weight in enumerate(weights):
        assert of(name, samples) == list(range(len(of(name, samples))))
        counts = itertools.accumulate(part == name for part, _ in samples)
        ahead = [count - at * weight / sum(weights) for at, count in enumerate(counts, 1)]
        assert max(ahead) - min(ahead) < 3


def test_mixes_nest_and_a_weight_of_0_leaves_a_part_out():
    a, b, c, d = (named(Numbers, name, 100) for name in "abcd")
    samples = read(Mix([Mix([a, b], [3, 1]), c, d], [1, 1, 0]), steps=16)
    assert collections.Counter(part for part, _ in samples) == {"a": 30, "b": 10, "c": 40}


def test_with_steps_a_part_that_runs_out_starts_a_reshuffled_round():
    mix = Mix([named(Numbers, "small", 10), named(Stream, "stream", 20)])
    samples = read(mix, steps=12, shuffle=True, seed=0)
    rounds = [tuple(of("small", samples)[at : at + 10]) for at in (0, 10, 20)]
    assert len(set(rounds)) == 3 and all(sorted(each) == list(range(10)) for each in rounds)
    assert of("stream", samples) == [*range(20), *range(10)]


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_share_each_part(kind):
    mix = Mix([named(kind, "a", 12), named(Numbers, "b", 12)])
    ranks = [read(mix, shard=(rank, 3), even=False, shuffle=True) for rank in range(3)]
    assert sorted(flat(ranks)) == [(name, n) for name in "ab" for n in range(12)]


def test_a_map_style_part_is_fetched_on_many_threads():
    places, full = threading.Semaphore(2), threading.Event()

    def wait(index):
        if places.acquire(blocking=False):
            full.wait(0.05)  # the first reads are watched, one at a time
            places.release()
        else:
            full.set()
        return index

    assert read(Mix([Numbers(200, wait)]), 1, num_workers=4) == list(range(200))
    assert full.is_set()


def test_an_error_names_the_parts_own_index():
    def fail(index):
        if index == 7:
            raise Planted
        return index

    with pytest.raises(Planted, match=r"at index <index 7 of the Mix's part 1, a Numbers>"):
        read(Mix([range(50), Numbers(50, fail)]), shuffle=True, seed=0)


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
def test_retries_and_on_error_cover_map_style_parts(kind):
    attempts = collections.Counter()

    def flaky(index):
        attempts[index] += 1
        if index == 3 or (index == 1 and attempts[index] == 1):
            raise Planted(index)
        return index

    samples = read(Mix([kind(5, flaky)]), retries=1, on_error="drop", isolation="shared")
    assert samples == [0, 1, 2, 4]


def test_a_streams_error_is_raised_in_its_place():
    def fail(index):
        if index == 2:
            raise Planted(index)
        return index

    batches = iter(AioLoader(Mix([Stream(5, fail), range(10, 20)]), 2, collate_fn=list))
    assert [next(batches), next(batches)] == [[0, 10], [1, 11]]
    with pytest.raises(Planted):
        next(batches)
    batches.close()


def test_a_stream_that_differs_each_time_cannot_be_shared_or_resumed():
    calls = itertools.count()
    mix = Mix([Stream(9, lambda _: next(calls))])
    with pytest.raises(RuntimeError, match="another first item"):
        read(mix, shard=(0, 2), even=False)
    loader = AioLoader(mix, 2)
    next(iter(loader))
    loader.load_state_dict(stored(loader))
    with pytest.raises(RuntimeError, match="another first item"):
        list(loader)


def test_a_state_from_other_weights_is_refused():
    state = AioLoader(Mix([range(5), range(9)], [1, 2])).state_dict()
    AioLoader(Mix([range(5), range(9)], [2, 4])).load_state_dict(state)
    with pytest.raises(ValueError, match="other parts or weights"):
        AioLoader(Mix([range(5), range(9)], [2, 1])).load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((Numbers(3),), TypeError, "list of datasets"),
        (([],), ValueError, "at least one"),
        ((["*.tar"],), TypeError, r"Shards\('\*\.tar'\)"),
        (([iter([1])],), TypeError, "starts afresh"),
        (([[1], [2]], [1]), ValueError, "one weight for each"),
        (([[1]], ["1"]), TypeError, "numbers"),
        (([[1], [2]], [1, -1]), ValueError, "at least 0"),
        (([[1]], [float("nan")]), ValueError, "finite"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Mix(*arguments)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_with_even_false_every_part_is_read_to_its_end(world):
    mix = Mix([named(Numbers, "a", 5), named(Stream, "b", 0), named(Stream, "c", 31)], [3, 1, 1])
    samples = flat(read(mix, shard=(rank, world), even=False) for rank in range(world))
    assert sorted(samples) == [*(("a", n) for n in range(5)), *(("c", n) for n in range(31))]


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_part_is_an_error_and_not_a_short_pass(kind):
    with pytest.raises(ValueError, match="part 1 of the Mix has no samples"):
        read(Mix([range(3), kind(0)]))
