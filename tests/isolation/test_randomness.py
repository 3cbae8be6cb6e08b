"""Each sample draws from its own streams."""

import asyncio
import copy
import functools
import pickle
import random
from random import randint
from typing import ClassVar

import numpy as np
import pytest
import torch
from numpy.random import rand
from torch.utils.data import Subset, get_worker_info

import aioloader
from aioloader import AioLoader
from aioloader._rng.generators import GLOBALS
from tests.isolation.tools import Meeting, alone, draws, global_states, samples, seed_all
from tests.support import KINDS, AsyncNumbers, AsyncStream, Numbers, Stream, flat, plain

LAYOUTS = [(1, 1), (2, 5), (16, 2), (None, 12)]


def everything(_=None):
    return *draws(), aioloader.rng().random()


def distinct(rows):
    values = [value for row in rows for value in row]
    return len(set(values)) == len(values)


def reproducible(make, **settings):
    """Return the samples, which must not depend on worker count or batch size."""
    before = global_states()
    first = samples(make(), seed=1, num_workers=0, **settings)
    for workers, size in LAYOUTS:
        again = samples(make(), seed=1, num_workers=workers, batch_size=size, **settings)
        assert plain(again) == plain(first)
    assert global_states() == before
    assert plain(samples(make(), seed=2, **settings)) != plain(first)
    return first


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
def test_fetch_and_transform_draw_from_the_samples_streams(kind):
    rows = reproducible(lambda: kind(12, everything), transform=lambda row: row + everything())
    assert distinct(rows)


def test_interleaved_threads_keep_their_streams():
    def dataset(meet):
        return Numbers(4, lambda _: (everything(), meet(), everything()))

    assert samples(dataset(Meeting(4)), seed=1, num_workers=4) == samples(dataset(alone), seed=1)


@pytest.mark.parametrize("event_loop", ["auto", "private"])
async def test_streams_follow_a_fetch_across_awaits_and_into_threads(event_loop):
    barrier = asyncio.Barrier(4)

    async def read(_):
        first = everything()
        await barrier.wait()
        return first, await asyncio.to_thread(everything), await asyncio.create_task(later())

    async def later():
        return everything()

    expected = samples(Numbers(4, lambda _: (everything(), everything(), everything())), seed=1)
    loader = AioLoader(AsyncNumbers(4, read), 4, collate_fn=list, seed=1, event_loop=event_loop)
    assert [batch async for batch in loader] == [expected]


async def test_the_trainers_draws_on_the_same_loop_are_its_own():
    seed_all(0)
    expected = [draws() for _ in range(6)]
    seed_all(0)
    assert [draws() async for _ in AioLoader(AsyncNumbers(6, everything), seed=1)] == expected


def test_collate_draws_from_the_batchs_streams():
    def run(workers, read):
        loader = AioLoader(Numbers(12, read), 3, num_workers=workers, collate_fn=everything, seed=1)
        return list(loader)

    assert run(0, None) == run(4, everything) == run(None, None)
    assert distinct(run(0, None))


class Batched(Numbers):
    def __getitems__(self, indices):
        return [everything() for _ in indices]


class AsyncBatched(Numbers):
    async def __getitems__(self, indices):
        await asyncio.sleep(0)
        return [everything() for _ in indices]


def test_getitems_draws_from_the_batchs_streams():
    first = samples(Batched(12), batch_size=3, num_workers=0, seed=1)
    assert samples(Batched(12), batch_size=3, num_workers=4, seed=1) == first
    assert samples(AsyncBatched(12), batch_size=3, seed=1) == first
    assert distinct(first)


def test_a_subset_keeps_per_sample_streams():
    assert distinct(reproducible(lambda: Subset(Numbers(20, everything), range(12))))


def test_epochs_repeated_indices_and_ranks_differ():
    dataset = Numbers(4, everything)
    loader = AioLoader(dataset, 2, sampler=[0, 0, 0, 0], collate_fn=list, seed=1)
    assert distinct(flat(loader) + flat(loader))
    for kind in (Numbers, AsyncNumbers):
        ranks = [samples(kind(4, everything), seed=1, shard=(rank, 2)) for rank in range(2)]
        assert distinct(ranks[0] + ranks[1])


def test_without_a_seed_torchs_seed_decides():
    def run(seed, workers):
        torch.manual_seed(seed)
        return samples(Numbers(6, everything), num_workers=workers, shuffle=True)

    assert run(0, 0) == run(0, 3) != run(1, 3)


def test_a_retry_draws_the_same_again():
    failed = set()

    def flaky(index):
        row = everything()
        if index not in failed:
            failed.add(index)
            raise OSError
        return row

    assert samples(Numbers(3, flaky), seed=1, retries=1) == samples(Numbers(3, everything), seed=1)


def test_dropout_and_distributions():
    d = torch.distributions

    def read(_):
        ones = torch.ones(6)
        laws = [d.Beta(ones, ones), d.Dirichlet(ones), d.Poisson(ones), d.Categorical(ones)]
        laws += [d.Binomial(9, ones / 2), d.StudentT(ones), d.VonMises(ones, ones)]
        laws += [d.MultivariateNormal(ones, torch.eye(6)), d.Laplace(ones, ones)]
        return [torch.nn.Dropout()(ones), *(law.sample() for law in laws)]

    assert len({str(row) for row in reproducible(lambda: Numbers(12, read))}) == 12


@pytest.mark.parametrize("module", [random, np.random], ids=["random", "numpy"])
def test_every_function_of_a_global_generator_is_routed(module):
    under_way = iter(AioLoader(Numbers(100), num_workers=0))
    next(under_way)
    methods = [name for name in module.__all__ if hasattr(getattr(module, name), "__self__")]
    assert len(methods) > 20
    unrouted = [name for name in methods if type(getattr(module, name)).__name__ != "Routed"]
    assert [n for n in unrouted if getattr(module, n).__self__ in GLOBALS.values()] == []


def test_seeding_inside_a_sample_gives_the_usual_numbers_to_that_sample_alone():
    def dataset(meet):
        def read(index):
            if index % 2 == 0:
                seed_all(index)
            meet()
            return draws()

        return Numbers(8, read)

    before = global_states()
    got = samples(dataset(Meeting(4)), seed=1, num_workers=4)
    assert samples(dataset(alone), seed=1, num_workers=0, batch_size=8) == got
    assert global_states() == before
    assert got[1::2] == samples(Numbers(8, draws), seed=1)[1::2]
    assert got[::2] == [seed_all(index) or draws() for index in range(0, 8, 2)]


def by_seed(_):
    seed = np.random.randint(2**31)
    return [seed_all(seed) or draws() for _ in range(2)]


def by_state(_, legacy=True):
    np.random.randn(), random.gauss()  # each leaves half of a pair behind
    states = random.getstate(), np.random.get_state(legacy=legacy), torch.get_rng_state()
    image = *draws(), np.random.randn(), random.gauss()
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    return image, (*draws(), np.random.randn(), random.gauss())


def by_fork(_):
    with torch.random.fork_rng(devices=[]):
        image = torch.rand(2).tolist()
    return image, torch.rand(2).tolist()


@pytest.mark.parametrize(
    "read", [by_seed, by_state, functools.partial(by_state, legacy=False), by_fork]
)
def test_an_image_and_its_mask_get_the_same_draws(read):
    pairs = reproducible(lambda: Numbers(12, read))
    assert all(image == mask for image, mask in pairs)
    assert distinct(image for image, _ in pairs)


def test_asking_for_fresh_entropy_stays_reproducible():
    def read(_):
        random.seed(), np.random.seed(), np.random.seed(None), torch.seed()
        return draws()

    assert distinct(reproducible(lambda: Numbers(12, read)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [None, 0, 1])
def test_the_trainers_draws_do_not_depend_on_the_dataset(kind, workers):
    def run(read, init):
        seed_all(0)
        loader = AioLoader(kind(6, read), num_workers=workers, worker_init_fn=init)
        return [draws() for _ in range(2) for _ in loader]

    seed_all(0)
    stock = torch.utils.data.DataLoader(range(6))
    expected = [draws() for _ in range(2) for _ in stock]
    assert run(lambda index: seed_all(index) or draws(), seed_all) == expected


def test_worker_init_fn_does_not_change_map_style_draws():
    dataset = Numbers(8, everything)
    reseeded = samples(dataset, seed=1, num_workers=3, worker_init_fn=seed_all)
    assert reseeded == samples(dataset, seed=1, num_workers=0)


def test_names_imported_early_are_routed():
    assert distinct(reproducible(lambda: Numbers(12, lambda _: (randint(0, 2**60), rand()))))


class Holds(Numbers):
    def __init__(self, held, use=lambda held: held()):
        super().__init__(12, use)
        self.held = held

    def __getitem__(self, index):
        return self.read(self.held)


def unpatched(function):
    return getattr(function, "__wrapped__", function)


@pytest.mark.parametrize("early", [unpatched, lambda function: function], ids=["before", "after"])
@pytest.mark.parametrize("module", [random, np.random], ids=["random", "numpy"])
@pytest.mark.parametrize(
    "hold",
    [lambda f: f, functools.partial, lambda f: lambda: f()],
    ids=["attribute", "partial", "closure"],
)
def test_functions_kept_on_a_dataset_are_routed(hold, module, early):
    samples(Numbers(1))
    dataset = Holds(hold(early(module.random)))
    assert len(set(reproducible(lambda: dataset))) == 12
    seed_all(0)
    own = dataset[0], module.random()
    seed_all(0)
    assert own == (module.random(), module.random())


@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize(("kind", "name"), [("python", "random"), ("numpy", "numpy.random")])
def test_a_draw_that_cannot_be_routed_is_reported_once(kind, name, workers):
    def read(_):
        return GLOBALS[kind].random()

    loader = AioLoader(Numbers(8, read), num_workers=workers)
    with pytest.warns(RuntimeWarning, match=f"global generator of {name} while") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_a_sampler_that_draws_is_not_mistaken_for_a_leak():
    class Shuffled:
        def __iter__(self):
            return (random.randrange(4) + np.random.randint(4) for _ in range(20))

    assert len(samples(Numbers(8), sampler=Shuffled())) == 20


def from_torch(generator):
    return torch.rand(1, dtype=torch.float64, generator=generator).item()


def from_others(generator):
    return generator.random()


GENERATORS = {
    "Random": (random.Random, from_others),
    "RandomState": (np.random.RandomState, from_others),
    "default_rng": (np.random.default_rng, from_others),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), from_torch),
}
generators = pytest.mark.parametrize(("make", "use"), GENERATORS.values(), ids=GENERATORS)


@generators
def test_a_kept_generator_is_routed(make, use):
    assert len(set(reproducible(lambda: Holds(make(0), use)))) == 12
    step = Holds(make(0), use).__getitem__
    assert len(set(reproducible(lambda: Numbers(12), transform=step))) == 12


@generators
@pytest.mark.parametrize(
    "hold",
    [
        lambda g, use: Holds({"a": [g]}, lambda held: use(held["a"][0])),
        lambda g, use: Holds((1, (g,)), lambda held: use(held[1][0])),
        lambda g, use: Holds(functools.partial(use, g)),
        lambda g, use: Holds(lambda: use(g)),
    ],
    ids=["containers", "tuples", "partial", "closure"],
)
def test_a_kept_generator_is_found_wherever_it_is(hold, make, use):
    assert len(set(reproducible(lambda: hold(make(0), use)))) == 12


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_kept_generators_bound_method_is_routed(make):
    assert len(set(reproducible(lambda: Holds(make(0).random)))) == 12
    assert len(set(reproducible(lambda: Holds(functools.partial(make(0).uniform, 0, 1))))) == 12


@generators
def test_outside_the_loader_a_kept_generator_is_as_it_was(make, use):
    dataset, twin = Holds(make(7), use), make(7)
    assert dataset[0] == use(twin)
    samples(dataset)
    assert isinstance(dataset.held, type(twin))
    assert dataset[0] == use(twin)
    copies = [pickle.loads(pickle.dumps(dataset.held)), copy.deepcopy(dataset.held)]
    assert [type(c) for c in copies] == [type(twin)] * 2
    assert [use(c) for c in copies] == [use(twin)] * 2


@generators
def test_generators_seeded_alike_stay_alike_and_others_differ(make, use):
    rows = samples(Holds([make(1), make(1), make(2)], lambda held: [use(g) for g in held]))
    assert all(image == mask != other for image, mask, other in rows)


@generators
def test_a_generator_added_later_gets_a_stream_of_its_own(make, use):
    dataset = Holds([make(1)], lambda held: [use(g) for g in held])
    samples(dataset)
    dataset.held.append(make(2))
    assert distinct(samples(dataset))


@generators
def test_a_copy_made_inside_a_sample_goes_on_from_the_samples_stream(make, use):
    pairs = samples(Holds(make(0), lambda held: (use(copy.deepcopy(held)), use(held))))
    assert all(image == mask for image, mask in pairs)
    assert len(set(pairs)) == 12


@pytest.mark.parametrize("name", ["Random", "RandomState", "torch"])
def test_seeding_a_kept_generator_affects_that_sample_alone(name):
    make, use = GENERATORS[name]
    meet = Meeting()

    class Reseeds(Holds):
        def __getitem__(self, index):
            (self.held.manual_seed if name == "torch" else self.held.seed)(index)
            meet()
            return use(self.held)

    dataset = Reseeds(make(99))
    assert samples(dataset, num_workers=4) == [use(make(index)) for index in range(12)]
    assert use(dataset.held) == use(make(99))


@generators
def test_a_generator_made_by_worker_init_fn_is_routed(make, use):
    def init(_):
        get_worker_info().dataset.held = make(get_worker_info().seed % 2**32)

    assert len(set(reproducible(lambda: Holds(make(0), use), worker_init_fn=init))) == 12


@generators
def test_a_generator_kept_on_the_class_is_routed(make, use):
    class OnClass(Numbers):
        generator: ClassVar = make(0)

        def __getitem__(self, index):
            return use(self.generator)

    assert len(set(reproducible(lambda: OnClass(12)))) == 12


@pytest.mark.parametrize(("kind", "workers"), [(Stream, 0), (Stream, 3), (AsyncStream, None)])
def test_streams_are_reproducible_for_a_seed_and_worker_count(kind, workers):
    def loader(seed):
        dataset = kind(5, lambda _: (get_worker_info(), everything())[1])
        settings = {"num_workers": workers, "transform": lambda row: row + everything()}
        return AioLoader(dataset, 2, collate_fn=list, seed=seed, **settings)

    one = loader(1)
    first, second = flat(one), flat(one)
    assert flat(loader(1)) == first
    assert distinct(first + second + flat(loader(2)))


def test_rng_outside_a_loader_says_what_to_use():
    samples(Numbers(2, everything), num_workers=0)
    with pytest.raises(RuntimeError, match="default_rng"):
        aioloader.rng()


def test_without_isolation_only_rng_is_the_samples():
    seed_all(0)
    expected = [draws() for _ in range(4)]
    seed_all(0)
    rows = samples(Numbers(4, everything), seed=1, num_workers=0, isolate_rng=False)
    assert [row[:3] for row in rows] == expected
    assert [row[3] for row in rows] == [row[3] for row in samples(Numbers(4, everything), seed=1)]


def test_a_loader_inside_a_sample_leaves_the_samples_streams_in_place():
    def read(_):
        inner = samples(Numbers(2, everything), num_workers=0, seed=5)
        return inner and everything()

    assert samples(Numbers(3, read), seed=1) == samples(Numbers(3, everything), seed=1)
