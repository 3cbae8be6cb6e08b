"""`Shards(balance=True)`, and the warning for ranks whose shares are unequal."""

import collections
import gzip
import itertools
from fractions import Fraction

import pytest

from aioloader import AioLoader, Mix, Shuffle
from aioloader._plan.pieces import hand_of
from aioloader.datasets import Shards
from tests.resuming import stored
from tests.support import flat


def write(folder, lengths, suffix="jsonl"):
    """Files of lines of one width, which hold the numbers from 1000 on."""
    numbers = itertools.count(1000)
    for name, length in enumerate(lengths):
        lines = b"".join(b"%d\n" % n for n in itertools.islice(numbers, length))
        (folder / f"{name}.{suffix}").write_bytes(gzip.compress(lines) if "gz" in suffix else lines)
    return folder / f"*.{suffix}"


def ranks_of(dataset, world, **options):
    options = {"shuffle": True, "seed": 0} | options
    return [AioLoader(dataset, 3, shard=(rank, world), **options) for rank in range(world)]


@pytest.mark.parametrize("world", [1, 2, 3, 7, 8, 24])
def test_every_rank_gets_the_same_share_and_every_file_is_covered_once(world):
    for files in range(1, 2 * world + 2):
        hands = [hand_of(files, rank, world, True) for rank in range(world)]
        assert {sum(Fraction(1, n) for *_, n in hand) for hand in hands} == {Fraction(files, world)}
        sharers = {place: shares for hand in hands for place, _, shares in hand}
        due = [(place, n, sharers[place]) for place in range(files) for n in range(sharers[place])]
        assert sorted(flat(hands)) == due


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
@pytest.mark.parametrize(("files", "world"), [(6, 4), (2, 3)])
def test_an_epochs_worth_of_steps_gives_each_sample_once(tmp_path, files, world, suffix):
    dataset = Shards(write(tmp_path, [18] * files, suffix), balance=True)
    samples = flat(map(flat, ranks_of(dataset, world, steps=files * 6 // world)))
    assert sorted(samples) == list(range(1000, 1000 + 18 * files))


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_it_resumes_at_other_world_sizes(tmp_path, suffix):
    dataset = Mix({"a": Shards(write(tmp_path, [30] * 7, suffix), balance=True)})
    seen, states = collections.Counter(), None
    for world, steps in [(4, 9), (3, 2), (5, None)]:
        ranks = ranks_of(dataset, world, even=False, transform=[Shuffle(4)])
        for loader in ranks:
            if states:
                loader.load_state_dict(states)
            seen.update(flat(itertools.islice(loader, steps)))
        states = [stored(loader) for loader in ranks]
    assert seen == dict.fromkeys(range(1000, 1210), 1)


@pytest.mark.parametrize("balance", [False, True])
def test_a_pass_cannot_change_its_deal_midway(tmp_path, balance):
    pattern = write(tmp_path, [9, 9])
    loader, other = (AioLoader(Shards(pattern, balance=b)) for b in (balance, not balance))
    other.load_state_dict(loader.state_dict())
    next(iter(loader))
    assert loader.state_dict()["version"] == 2 + balance
    with pytest.raises(ValueError, match="another balance="):
        other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("lengths", "world", "message"),
    [
        ([9] * 6, 4, "about 33% .* pass balance=True to Shards$"),
        ([9] * 2, 3, "about 50% .* pass balance=True to Shards$"),
        ([30, 10], 2, "about 50% .* out, make the files more alike in size$"),
    ],
)
def test_unequal_shares_warn(tmp_path, lengths, world, message):
    dataset = Mix([Shards(write(tmp_path, lengths)), range(5)])
    with pytest.warns(RuntimeWarning, match=message):
        list(AioLoader(dataset, shard=(0, world), steps=2))
    assert list(AioLoader(dataset, shard=(0, world), even=False))


@pytest.mark.parametrize(("lengths", "world"), [([9] * 41, 2), ([50, 50, 1], 2), ([9], 3)])
def test_shares_within_5_percent_do_not_warn(tmp_path, lengths, world):
    loader = AioLoader(Shards(write(tmp_path, lengths)), shard=(0, world), steps=2)
    assert len(list(loader)) == 2
