"""A `Mix` with names or `size=`: new weights and parts on resume, and `stats().sources`."""

import collections
import copy
import itertools
import pickle

import pytest

from aioloader import AioLoader, Mix, Pack, Shuffle, Stage
from tests.resuming import Planted, stored
from tests.sources import draw, shards
from tests.support import KINDS, AsyncBatched, AsyncNumbers, Numbers, flat


def part(name, length=300, kind=Numbers):
    return kind(length, lambda index: (name, index))


def loader_of(weights, size=None, length=300, **options):
    mix = Mix({name: part(name, length) for name in weights}, weights, size)
    return AioLoader(mix, **{"batch_size": 4, "collate_fn": list, "seed": 0} | options)


def take(loader, steps):
    return flat(itertools.islice(loader, steps))


def of(name, samples):
    return [index for label, index in samples if label == name]


def counts(loader):
    return {name: source.samples for name, source in loader.stats().sources.items()}


def tokens(sample):
    """The part `"long"` has ten times as many."""
    return (sample[1] % 5) * (10 if sample[0] == "long" else 1)


@pytest.mark.parametrize("kind", [*KINDS, AsyncBatched])
def test_with_size_the_weights_count_sizes_over_every_stretch(kind):
    parts = {"long": part("long", 40, kind), "short": part("short", 500, kind)}
    mix = Mix(parts, {"short": 1, "long": 3}, size=tokens)
    loader = AioLoader(mix, 4, collate_fn=list)
    samples = flat(loader)
    assert samples == list(mix) and of("long", samples) == list(range(40))
    lead = itertools.accumulate(tokens(s) * (1 / 3 if s[0] == "long" else -1) for s in samples)
    assert max(map(abs, lead)) < 40 / 3 + 1
    for name, source in loader.stats().sources.items():
        own = [sample for sample in samples if sample[0] == name]
        assert (source.samples, source.size) == (len(own), sum(map(tokens, own)))


def test_under_size_an_async_part_is_entered_and_fetched_ahead():
    class Client(AsyncNumbers):
        open = waiting = most = 0

        async def __aenter__(self):
            Client.open += 1

        async def __aexit__(self, *exc_info):
            Client.open -= 1

        async def __getitem__(self, index):
            assert Client.open == 1
            Client.waiting += 1
            await super().__getitem__(index)
            Client.most, Client.waiting = max(Client.most, Client.waiting), Client.waiting - 1
            return index

    assert flat(AioLoader(Mix([Client(99)], size=float), 9)) == list(range(99))
    assert Client.open == 0 and 1 < Client.most <= 32


def not_2(value):
    if value == 2:
        raise Planted
    return value


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
def test_a_sample_that_cannot_be_fetched_or_measured_fails_alone(kind):
    for mix in (Mix({"a": kind(5, not_2)}, size=abs), Mix({"a": kind(5)}, size=not_2)):
        assert flat(AioLoader(mix, 2, on_error="drop")) == [0, 1, 3, 4]
        with pytest.raises(Planted, match="index 2 of the Mix's part 'a'"):
            list(AioLoader(mix, 2))


@pytest.mark.parametrize("size", [-1, float("nan"), "3", None])
def test_a_size_that_is_no_amount_is_refused(size):
    with pytest.raises(TypeError, match="finite number of at least 0"):
        list(AioLoader(Mix([range(3)], size=lambda _: size)))


def test_a_part_of_no_size_cannot_take_over_a_pass():
    with pytest.raises(RuntimeError, match=r"part 'a' of it has no sample .* a size above 0"):
        list(AioLoader(Mix({"a": [0, 0], "b": [1, 2]}, size=abs), steps=50))


@pytest.mark.parametrize("size", [None, lambda _: 7])
def test_new_weights_hold_from_the_resume_on(size):
    options = {"size": size, "shuffle": True, "steps": 100, "num_workers": 0}
    before = take(first := loader_of({"a": 3, "b": 1}, **options), 40)
    (second := loader_of({"b": 3, "a": 1}, **options)).load_state_dict(stored(first))
    after = flat(second)
    assert [len(of(name, after[:40])) for name in "ab"] == [10, 30] and len(after) == 240
    for name in "ab":
        alone, got = flat(loader_of({name: 1}, **options)), of(name, before + after)
        assert got == of(name, alone)[: len(got)]
        assert counts(second)[name] == len(got)


def twice(sample):
    yield from (sample, sample)


@pytest.mark.parametrize("stages", [[], [Stage(list, batch=7), Shuffle(9)], [twice, Shuffle(5)]])
@pytest.mark.parametrize("worlds", [(1, 1, 1), (2, 3, 2), (3, 1, 2)])
def test_parts_are_added_paused_and_removed_at_any_world_size(worlds, stages):
    plans = [{"a": 1, "b": 2, "gone": 1}, {"new": 2, "b": 1, "a": 0}, {"a": 1, "new": 1, "b": 1}]
    samples, states = [], None
    for weights, world, steps in zip(plans, worlds, (3, 1, None), strict=True):
        options = {"length": 40, "shuffle": True, "even": False, "transform": stages}
        ranks = [loader_of(weights, shard=(rank, world), **options) for rank in range(world)]
        for loader in ranks:
            if states:
                loader.load_state_dict(states)
            samples += (got := take(loader, steps))
            assert "gone" in weights or not of("gone", got)
        states = [stored(loader) for loader in ranks]
    copies = 2 if twice in stages else 1
    for name in ("a", "b", "new"):
        assert sorted(of(name, samples)) == sorted([*range(40)] * copies)
        assert sum(counts(loader)[name] for loader in ranks) == 40


def test_packed_blocks_that_hold_a_removed_part_need_it_kept_with_no_weight():
    def make(weights, *later):
        stages = [lambda s: [ord(s[0]) * 1000 + s[1]] * 3, Pack(4), *later]
        return loader_of(weights, transform=stages, collate_fn=None, steps=30)

    for later in ([], [Shuffle(5)]):
        next(iter(loader := make({"a": 1, "b": 1}, *later)))
        resumed = make({"a": 1, "b": 0} if later else {"a": 1}, *later)
        resumed.load_state_dict(stored(loader))
        assert (list(resumed)[-1]["input_ids"] // 1000 == ord("a")).all()
    with pytest.raises(ValueError, match=r"samples of 'b' .* a weight of 0"):
        make({"a": 1}, Shuffle(5)).load_state_dict(stored(loader))


def test_a_part_that_changed_under_its_name_is_refused():
    state = AioLoader(Mix({"a": range(5), "b": shards()})).state_dict()
    assert state["version"] == 3
    for parts, message in [
        ({"a": range(6)}, "part 'a' .* give it a new name"),
        ({"a": range(5), "b": shards("all.jsonl")}, "part 'b' .* give it a new name"),
        ({"c": range(5)}, "none of those parts"),
        ([range(5), shards()], "from other data"),
    ]:
        with pytest.raises(ValueError, match=message):
            AioLoader(Mix(parts)).load_state_dict(state)


@pytest.mark.parametrize("stages", [[], [Shuffle(6)]])
@pytest.mark.parametrize("named", [False, True])
def test_sources_count_what_was_delivered_and_go_on_after_a_resume(named, stages):
    labels = ["small", "big", "none"] if named else [0, 1, 2]

    def make():
        parts = [part(labels[0], 5), Mix([part(labels[1]), part(labels[1])]), part(labels[2])]
        arguments = [dict(zip(labels, x, strict=True)) if named else x for x in (parts, [1, 2, 0])]
        return AioLoader(Mix(*arguments), 3, collate_fn=list, transform=stages, steps=40, seed=0)

    loader, seen = make(), collections.Counter(dict.fromkeys(labels, 0))
    for _ in range(4):
        assert counts(loader) == seen
        for batch in itertools.islice(loader, 10):
            seen.update(label for label, _ in batch)
            assert counts(loader) == seen
            small = loader.stats().sources[labels[0]]
            assert stages or small.rounds == -(-small.samples // 5)
        state, loader = stored(loader), make()
        loader.load_state_dict(state)
    assert state["version"] == 2 + named and f"{labels[1]!r}: " in str(loader.stats())
    assert [source.rounds for source in loader.stats().sources.values()][1:] == [1, 0]


def test_a_packed_document_counts_once_its_first_token_is_delivered():
    stages = [Stage(lambda samples: [[1] * tokens(s) + [0] for s in samples], batch=8), Pack(16)]
    loader, seen = loader_of({"long": 1, "short": 1}, transform=stages, steps=20), set()
    for _ in loader:
        seen.update(loader.origins())
        assert counts(loader) == collections.Counter(name for name, _ in seen)


def test_other_datasets_have_no_sources():
    assert AioLoader(range(3)).stats().sources == AioLoader(shards()).stats().sources == {}


@pytest.mark.parametrize(("weights", "label"), [([1, 2], 0), ({"a": 1, "b": 2}, "a")])
def test_weights_cannot_be_changed_in_place(weights, label):
    mix = Mix(dict.fromkeys(weights, range(4)) if label else [range(4)] * 2, weights)
    mix.weights = weights
    changed = copy.copy(mix.weights)
    changed[label] = 5
    with pytest.raises(AttributeError, match="Make a new Mix"):
        mix.weights = changed
    with pytest.raises(AttributeError, match="Make a new Mix"):
        mix.weights[label] = 5
    assert pickle.loads(pickle.dumps(mix)).weights == mix.weights == weights


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({1: [1]},), TypeError, "must be text"),
        (({"a": [1]}, [1]), TypeError, "weights by name"),
        (({"a": [1], "b": [1]}, {"a": 1, "c": 1}), ValueError, "one weight for each"),
        (([[1]], {"a": 1}), ValueError, "one weight for each"),
        (([[1]], None, "text"), TypeError, "function of one sample"),
        (([Mix([[1]], size=abs)],), ValueError, "same function as size="),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Mix(*arguments)


def test_retries_are_refused_under_size():
    with pytest.raises(ValueError, match="try again by itself"):
        AioLoader(Mix([Numbers(3, draw)], size=abs), retries=1)
