"""`max_buffer_bytes` bounds all that the loader holds, whatever type a sample has."""

import asyncio
import collections
import dataclasses
import gc
import io
import itertools
import sysconfig
import threading
import types
import weakref

import numpy as np
import pytest
import torch

from aioloader import AioLoader, Budget, Shuffle
from aioloader._util.sizes import size_of
from tests.support import KINDS, PATIENCE, AsyncNumbers, Numbers, wait_until

pytestmark = pytest.mark.usefixtures("on_threads")

MIB = 1 << 20


@dataclasses.dataclass(slots=True)
class Slotted:
    image: object


FORMS = {
    "slots": Slotted,
    "16 keys": lambda image: {key: image if key == 5 else 0 for key in range(16)},
    "long tuple": lambda image: (0, image, *range(20)),
    "nested": lambda image: types.SimpleNamespace(a=[Slotted({"b": Slotted(image)})]),
    "deque": lambda image: collections.deque([0, image]),
    "object array": lambda image: np.array([None, Slotted(image)]),
}


class Images:
    """Makes arrays of 1 MiB, and knows the most that were alive at once."""

    def __init__(self):
        self._alive, self._count, self.most = weakref.WeakValueDictionary(), itertools.count(), 0
        self._lock = threading.Lock()

    def make(self):
        self._alive[next(self._count)] = image = np.empty(MIB, np.uint8)
        if len(self._alive) > max(self.most, 32) and sysconfig.get_config_var("Py_GIL_DISABLED"):
            gc.collect()  # what another thread dropped is freed only when its maker next runs
        with self._lock:
            self.most = max(self.most, len(self._alive))
        return image


def settle(batches):
    """Wait until the loader has done all that it may without the consumer."""
    scheduler = batches._pass.run.scheduler

    def idle():
        with scheduler.lock:
            startable = any(scheduler._startable(queue) for queue in scheduler.queues)
            return not (scheduler.running or startable)

    wait_until(idle)


def stall_often(loader, steps):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
        settle(batches)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_large_part_is_found_wherever_it_is(form):
    assert MIB <= size_of(form(np.empty(MIB, np.uint8))) < 1.01 * MIB


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(MIB // 4),
        lambda: io.BytesIO(bytes(MIB)),
        lambda: np.empty(MIB, np.uint8)[:10],
        lambda: [bytes(1000) for _ in range(1000)],
        lambda: torch.ones(MIB // 12).to_sparse(),
    ],
)
def test_sizes_of_other_kinds(make):
    assert 0.9 * MIB < size_of(make()) < 1.1 * MIB


def test_what_a_sample_only_refers_to_is_not_its_size():
    rows = np.empty((1024, 1024), np.uint8)
    sample = types.SimpleNamespace(row=rows[0], source=torch.utils.data.TensorDataset())
    sample.itself = sample
    assert size_of(sample) < 2000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["slots", "16 keys"])
def test_the_bound_holds_for_any_kind_of_sample(kind, form):
    images = Images()
    dataset = kind(10**5, lambda _: FORMS[form](images.make()))
    stall_often(AioLoader(dataset, 4, collate_fn=list, max_buffer_bytes=16 * MIB), 20)
    assert 4 < images.most <= 2 * 16 + 4


def test_samples_that_grow_while_many_are_in_flight_are_fetched_again_later():
    images, grown, waiting = Images(), asyncio.Event(), []

    async def read(index):
        if index < 400:
            return index, None
        waiting.append(index)
        if len(waiting) == 200:
            grown.set()
        await asyncio.wait_for(grown.wait(), PATIENCE)
        return index, images.make()

    settings = {"concurrency": 200, "collate_fn": list, "max_buffer_bytes": 16 * MIB}
    loader = AioLoader(AsyncNumbers(700, read), 4, **settings)
    assert [index for batch in loader for index, _ in batch] == list(range(700))
    assert images.most <= 2 * 16 + 4 + 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", ["fetch", "stage"])
def test_the_bound_holds_when_samples_grow(kind, where):
    images = Images()

    def grow(index):
        return images.make() if index >= 600 else None

    dataset, transform = (kind(10**5, grow), None) if where == "fetch" else (kind(10**5), grow)
    settings = {"transform": transform, "collate_fn": list, "max_buffer_bytes": 16 * MIB}
    stall_often(AioLoader(dataset, 4, **settings), 170)
    assert 4 < images.most <= 2 * 16 + 4 + 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("endless", [False, True])
def test_windows_and_generators_count(kind, endless):
    images = Images()

    def frames(_):
        for _ in itertools.count() if endless else range(3):
            yield images.make()

    settings = {"collate_fn": list, "max_buffer_bytes": 24 * MIB}
    stall_often(AioLoader(kind(10**5), 2, transform=[frames, Shuffle(20)], **settings), 40)
    assert 20 < images.most <= 2 * 24 + 2 + 2


@pytest.mark.parametrize(
    "settings", [{"transform": [Shuffle(100)]}, {"budget": Budget(2 * MIB, window=100)}]
)
def test_a_window_that_cannot_fit_is_a_clear_error(settings):
    images = Images()
    loader = AioLoader(Numbers(999, lambda _: images.make()), max_buffer_bytes=40 * MIB, **settings)
    with pytest.raises(ValueError, match=r"does not fit.*raise max_buffer_bytes"):
        list(loader)
    assert images.most <= 2 * 40 + 32
