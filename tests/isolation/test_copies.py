"""What each worker gets its own of, and what stays shared."""

import collections
import dataclasses
import functools
import gc
import threading
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset

from aioloader import AioLoader
from tests.isolation.tools import Meeting, samples
from tests.support import Numbers, flat, loader_threads, wait_until


class Remembers:
    """Gives its argument back, unless another thread uses the same object meanwhile."""

    def __init__(self):
        self.meet = Meeting()

    def echo(self, value):
        self.value = value
        self.meet()
        return self.value


class Echo(Remembers):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.echo(index)


class Step(Remembers):
    def __call__(self, value):
        return self.echo(value)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.inner[index]


class Delegating(Wrapper):
    def __getattr__(self, name):
        return getattr(self.inner, name)


class Slotted:
    __slots__ = ("__inner",)

    def __init__(self, inner):
        self.__inner = inner

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.__inner[index]


@dataclasses.dataclass(frozen=True)
class Frozen(Dataset):
    inner: object

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.inner[index]


class Reaches:
    def __init__(self, held, reach):
        self.held, self.reach = held, reach

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.reach(self.held)[index]


Pair = collections.namedtuple("Pair", "name data")


def cyclic(inner):
    inner.parent = Wrapper(inner)
    return inner.parent


WRAPPERS = {
    "bare": lambda d: d,
    "subset": lambda d: Subset(d, range(8)),
    "concat": lambda d: ConcatDataset([Subset(d, range(4)), Subset(d, range(4, 8))]),
    "long concat": lambda d: ConcatDataset([Numbers(0)] * 300 + [d]),
    "stack": lambda d: Reaches(StackDataset(x=d), lambda s: s.datasets["x"]),
    "wrapper": lambda d: Wrapper(Wrapper(d)),
    "delegating": Delegating,
    "slots": Slotted,
    "frozen": Frozen,
    "cycle": cyclic,
    "dict": lambda d: Reaches({"train": [d]}, lambda held: held["train"][0]),
    "namedtuple": lambda d: Reaches(Pair("a", d), lambda held: held.data),
    "namespace": lambda d: Reaches(SimpleNamespace(data=d), lambda held: held.data),
    "method": lambda d: Numbers(8, d.__getitem__),
    "closure": lambda d: Numbers(8, lambda index: d[index]),
    "partial": lambda d: Numbers(8, functools.partial(Echo.__getitem__, d)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_dataset_is_copied_wherever_it_is_held(wrap):
    inner = Echo()
    assert samples(wrap(inner), num_workers=4) == list(range(8))
    assert not hasattr(inner, "value")


def test_default_arguments_copy_too():
    assert samples(Echo()) == list(range(8))


def test_shared_isolation_uses_the_object_itself():
    dataset = Echo()
    assert samples(dataset, num_workers=4, isolation="shared") != list(range(8))
    assert hasattr(dataset, "value")


class InPlace:
    def __init__(self, scratch):
        self.scratch, self.meet = scratch, Meeting()

    def __call__(self, value):
        self.scratch[0] = value
        self.meet()
        return int(self.scratch[0])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1))
        self.meet = Meeting()

    def forward(self, value):
        self.last[0] = value
        self.meet()
        return int(self.last)


STEPS = {
    "attribute": Step,
    "list": lambda: InPlace([0]),
    "dict": lambda: InPlace({}),
    "bytearray": lambda: InPlace(bytearray(1)),
    "array": lambda: InPlace(np.zeros(1)),
    "tensor": lambda: InPlace(torch.zeros(1)),
    "module": lambda: torch.nn.Sequential(Layer()),
    "method": lambda: Remembers().echo,
}


@pytest.mark.parametrize("workers", [None, 4])
@pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)
@pytest.mark.usefixtures("on_threads")
def test_a_transform_may_keep_state_for_the_length_of_a_call(make, workers):
    assert samples(Numbers(8, make()), num_workers=workers) == list(range(8))
    assert samples(Numbers(8), transform=make(), num_workers=workers) == list(range(8))


def test_the_collate_function_is_copied():
    assert flat(AioLoader(Numbers(8), 2, num_workers=4, collate_fn=Step())) == list(range(8))


def test_a_collate_method_belongs_to_the_workers_own_dataset():
    class Own(Numbers):
        def collate(self, batch):
            return self is torch.utils.data.get_worker_info().dataset

    dataset = Own(4)
    assert list(AioLoader(dataset, num_workers=2, collate_fn=dataset.collate)) == [True] * 4


class Client:
    def __init__(self):
        self.lock = threading.Lock()


SHARED = {
    "object with a lock": Client,
    "lock": threading.Lock,
    "read-only array": lambda: np.frombuffer(b"data", np.uint8),
    "tensor in shared memory": lambda: torch.zeros(10).share_memory_(),
}


@pytest.mark.parametrize("make", SHARED.values(), ids=SHARED)
def test_what_was_made_to_be_shared_stays_shared(make):
    held = make()
    dataset = Reaches(held, lambda held: [id(held)] * 8)
    assert samples(dataset, num_workers=4) == [id(held)] * 8


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_large_array_that_is_only_read_is_not_copied(make):
    def address(array):
        return [array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()] * 8

    held = make(1 << 20)
    assert samples(Reaches(held, address), num_workers=4) == address(held)


def test_a_cache_filled_by_workers_serves_the_next_epoch():
    misses = []

    class Cached(Numbers):
        def __getitem__(self, index):
            if index not in self.seen:
                misses.append(index)
                self.seen[index] = torch.tensor(index)
            return self.seen[index]

    dataset = Cached(30)
    dataset.seen = {}
    loader = AioLoader(dataset, 3, num_workers=4)
    assert flat(loader) == flat(loader) == list(range(30))
    assert sorted(misses) == list(range(30))


def test_workers_add_no_memory_in_proportion_to_the_data():
    def peak(length):
        dataset = Reaches([("image.jpg", 0)] * length, lambda held: held)
        tracemalloc.start()
        try:
            assert len(samples(dataset, num_workers=8)) == 8
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) > peak(3_000_000) - 12_000_000  # one copy of the list alone is 24 MB


def test_copying_runs_none_of_the_datasets_code():
    class Touchy(Echo):
        def refuse(self, *args):
            raise AssertionError("called")

        __getstate__ = __reduce_ex__ = __copy__ = __deepcopy__ = __eq__ = __hash__ = refuse

    assert samples(Touchy(), num_workers=2) == list(range(8))


class Scaled(Numbers):
    scale = 1

    def __getitem__(self, index):
        return index * self.scale


@pytest.mark.parametrize(
    ("settings", "scale"),
    [({}, 10), ({"num_workers": 2}, 10), ({"num_workers": 2, "persistent_workers": True}, 1)],
)
def test_copies_are_renewed_each_epoch_unless_workers_persist(settings, scale):
    dataset = Scaled(4)
    with AioLoader(Subset(dataset, range(4)), **settings) as loader:
        assert flat(loader) == [0, 1, 2, 3]
        dataset.scale = 10
        assert flat(loader) == [n * scale for n in range(4)]


class Closes(Numbers):
    def __init__(self, resource):
        super().__init__(8)
        self.resource = resource

    def __del__(self):
        self.resource.set()


class Registered(Closes):
    def __init_subclass__(cls, *, name):
        cls.name = name


class Named(Registered, name="named"):
    pass


@pytest.mark.parametrize("kind", [Closes, Named])
def test_dropping_a_copy_does_not_finalise_what_the_original_uses(kind):
    closed = threading.Event()
    dataset = kind(closed)
    assert samples(Wrapper(dataset), num_workers=4) == list(range(8))
    wait_until(lambda: not loader_threads())
    gc.collect()
    assert not closed.is_set()
    del dataset
    gc.collect()
    assert closed.is_set()


def test_copies_are_freed_when_the_epoch_ends():
    class Tells(Numbers):
        def __getitem__(self, index):
            return weakref.ref(self)

    copies = samples(Tells(8), num_workers=2)
    wait_until(lambda: not loader_threads())
    gc.collect()
    assert [copy() for copy in copies] == [None] * 8
