"""The order and the threads of device calls, on a fake. Tests marked `cuda` make the real ones."""

import asyncio
import contextlib
import itertools
import sys
import threading
import types
from collections import UserList, deque

import pytest
import torch
from torch.utils.data import default_collate

from aioloader import AioLoader
from aioloader._util import devices
from aioloader._util.tree import map_leaves
from tests.support import PATIENCE, AsyncNumbers, Numbers, wait_until

# These tests wait for the look-ahead to fill, which it does not while the consumer does the work.
pytestmark = pytest.mark.usefixtures("on_threads")

DEVICE = torch.device("cuda", 1)


class FakeStream:
    def __init__(self, fake, name):
        self.fake, self.name = fake, name

    def wait_stream(self, other):
        self.fake.note(f"{self.name} waits for", other.name)

    def record_event(self):
        return self.fake.moved

    def wait_event(self, event):
        self.fake.note(f"{self.name} waits for copy", event)


class Fake(devices.Backend):
    """Notes each call with its thread. A batch is known by its first number."""

    def __init__(self):
        self.calls, self.local = [], threading.local()
        self.main, self.moved, self.any_thread = FakeStream(self, "main"), None, True
        self.local.device = DEVICE

    def note(self, *call):
        self.calls.append((threading.current_thread() is threading.main_thread(), *call))

    def by(self, consumer):
        return [call[1:] for call in self.calls.copy() if call[0] == consumer]

    def in_use(self):
        return getattr(self.local, "device", torch.device("cuda", 0))

    for_pinning = in_use

    def indexed(self, device):
        return self.in_use() if device.index is None else device

    def choose(self, device):
        self.local.device = device

    def pins_on_any_thread(self, device):
        return self.any_thread

    @contextlib.contextmanager
    def pinning(self, device):
        self.local.pinning = device
        yield
        del self.local.pinning

    def pin(self, value):
        self.note("pin", self.local.pinning)
        return value

    def new_stream(self, device):
        self.note("new stream", device)
        return FakeStream(self, "side")

    def current_stream(self, device):
        return self.main

    @contextlib.contextmanager
    def on_stream(self, stream):
        self.local.stream = stream.name
        yield
        del self.local.stream

    def move(self, leaf, device, non_blocking):
        if leaf < 0:
            raise torch.OutOfMemoryError
        self.moved = int(leaf)
        self.note("copy", self.moved, getattr(self.local, "stream", "main"), non_blocking)
        return str(device), self.moved


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(devices, "backend", fake := Fake())
    monkeypatch.setattr("aioloader._options.Options._check_device", lambda _: None)
    return fake


def read_slowly(loader):
    """Let the look-ahead fill before each step."""
    for step, batch in enumerate(loader, 1):
        yield batch
        wait_until(lambda: loader.stats().buffered_batches >= min(3, len(loader) - step))  # noqa: B023


def test_the_next_copy_is_queued_before_the_step_and_after_the_last_one(fake):
    batches = read_slowly(AioLoader(range(9), device="cuda", num_workers=1, prefetch_factor=3))
    for _ in range(3):
        next(batches)
    fake.calls.clear()
    assert next(batches) == ("cuda:1", 3)
    assert fake.by(consumer=True) == [
        ("main waits for copy", 3),
        ("side waits for", "main"),
        ("copy", 4, "side", True),
    ]


@pytest.mark.parametrize("in_order", [True, False])
def test_one_batch_waits_on_the_device_and_workers_only_pin(fake, in_order):
    loader = AioLoader(range(12), device="cuda", num_workers=2, in_order=in_order)
    received = []
    for _, number in itertools.chain(read_slowly(loader), read_slowly(loader)):
        received.append(number)
        calls = fake.by(consumer=True)
        assert sum(call[0] == "copy" for call in calls) - len(received) in (0, 1)
        assert [call[1] for call in calls if call[0] == "main waits for copy"] == received
    assert sorted(received) == sorted([*range(12)] * 2)
    assert fake.by(consumer=False) == [("pin", DEVICE)] * 24
    assert fake.by(consumer=True).count(("new stream", DEVICE)) == 1


def test_copies_wait_for_a_stream_that_the_consumer_has_left(fake):
    batches = iter(AioLoader(range(3), device="cuda", num_workers=0))
    next(batches)
    fake.main = FakeStream(fake, "other")
    fake.calls.clear()
    next(batches)
    calls = fake.by(consumer=True)
    before = calls[: calls.index(("copy", 1, "side", True))]
    assert {("side waits for", "main"), ("side waits for", "other")} <= set(before)
    assert calls[-1] == ("other waits for copy", 1)


def test_a_device_without_streams_is_touched_only_by_the_consumer_on_demand(fake):
    for step, batch in enumerate(read_slowly(AioLoader(range(5), device="mps", num_workers=2))):
        assert batch == ("mps", step)
        assert fake.calls == [(True, "copy", n, "main", False) for n in range(step + 1)]


def test_where_pinning_could_break_a_capture_the_consumer_pins(fake):
    fake.any_thread = False
    assert len(list(AioLoader(range(4), pin_memory=True, num_workers=2))) == 4
    assert fake.calls == [(True, "pin", DEVICE)] * 4


def test_an_adapter_can_switch_the_copy_stream_off(fake):
    loader = AioLoader(range(2), device="cuda")
    loader._copy_on_demand()
    assert list(read_slowly(loader)) == [("cuda:1", 0), ("cuda:1", 1)]
    assert fake.calls == [(True, "copy", n, "main", False) for n in range(2)]


def test_a_failed_copy_keeps_its_place(fake):
    loader = AioLoader([0, 1, -1, 3], device="cuda", num_workers=2)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: loader.stats().buffered_batches == 3)
    assert next(batches)[1] == 1
    with pytest.raises(torch.OutOfMemoryError) as caught:
        next(batches)
    assert caught.value.__notes__ == ["aioloader: raised while moving batch 2 to its device"]
    assert list(batches) == [("cuda:1", 3)]


def test_all_threads_have_the_consumers_device_which_stays_as_it_is(fake):
    def index(_=None):
        return fake.in_use().index

    for dataset in (Numbers(4, index), AsyncNumbers(4, index)):
        assert list(AioLoader(dataset, None)) == [1] * 4
    assert list(AioLoader(AsyncNumbers(2, lambda _: asyncio.to_thread(index)), None)) == [1, 1]
    with AioLoader(Numbers(2, index), None, num_workers=1, persistent_workers=True) as loader:
        assert list(loader) == [1, 1]
        fake.choose(torch.device("cuda", 2))
        assert list(loader) == [2, 2]
    assert list(AioLoader(range(1), num_workers=0, device="cuda:3")) == [("cuda:3", 0)]
    assert index() == 2


def test_workers_may_pin_with_every_cuda_build_of_torch_for_linux():
    linked = sys.platform == "linux" and bool(torch.version.cuda or torch.version.hip)
    assert devices.Backend().pins_on_any_thread(DEVICE) == linked


@pytest.mark.parametrize("pin_memory", [False, True])
def test_only_tensors_with_no_overlap_or_gap_are_pinned(fake, pin_memory):
    def pin(leaf):
        """What `_pin_memory` does in ATen, but for the allocator."""
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype).copy_(leaf)

    fake.pin, fake.move = lambda value: map_leaves(value, pin), lambda leaf, *_: leaf
    row, image = torch.arange(6), torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    views = [row.expand(3, 6), row.unfold(0, 3, 1), torch.rand(3, 999)[:, :2], image]
    loader = AioLoader([0], collate_fn=lambda _: views, device="cuda", pin_memory=pin_memory)
    (batch,) = loader
    for pinned, view in zip(batch, views, strict=True):
        assert pinned is not view and torch.equal(pinned, view)
        assert pinned.untyped_storage().nbytes() == view.nbytes
    assert batch[-1].stride() == image.stride()


def test_a_stream_is_entered_and_left_on_its_own_device(monkeypatch):
    calls = []

    @contextlib.contextmanager
    def noted(name):
        calls.append(f"enter {name}")
        yield
        calls.append(f"leave {name}")

    monkeypatch.setattr(torch.cuda, "device", noted)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: noted("stream"))
    with devices.Backend().on_stream(types.SimpleNamespace(device=DEVICE)):
        pass
    assert calls == ["enter 1", "enter stream", "leave stream", "leave 1"]


class Tagged(list):
    tag = "none"


class KeepsLengths(dict):
    def to(self, device):
        return KeepsLengths(x=self["x"].to(device), lengths=self["lengths"])


def test_every_kind_of_sequence_is_moved_and_a_containers_own_to_is_used():
    x = torch.ones(2)
    tagged, own = Tagged([x]), KeepsLengths(x=x, lengths=x)
    tagged.tag = "mine"
    parts = [tagged, deque([x], 3), UserList([x]), x.max(0), type("Pair", (tuple,), {})([x])]
    batch = map_leaves([*parts, x.shape, own], lambda v: devices.backend.move(v, "meta", False))
    for moved, part in zip(batch, parts, strict=False):
        assert type(moved) is type(part) and moved[0].is_meta and part[0].is_cpu
    assert (batch[0].tag, batch[1].maxlen, batch[-2]) == ("mine", 3, x.shape)
    assert batch[-1]["x"].is_meta and batch[-1]["lengths"].is_cpu


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Slotted(self.x.to(device))


def awkward(samples):
    x = default_collate(samples)
    return {"dense": x, "sparse": x[:, :4096].to_sparse(), "slots": Slotted(x.clone())}


def large(index):
    return torch.full((2**18,), float(index // 4 + 1))


@pytest.mark.cuda
def test_cuda_memory_is_not_reused_under_queued_kernels():
    means = []
    for batch in AioLoader(Numbers(200, large), 4, collate_fn=awkward, device="cuda"):
        torch.cuda._sleep(10**7)
        parts = batch["dense"], batch["sparse"].values(), batch["slots"].x
        means.append(torch.stack([part.mean() for part in parts]))
    assert torch.stack(means).tolist() == [[step + 1] * 3 for step in range(50)]


@pytest.mark.cuda
def test_cuda_holds_two_batches_and_reserves_no_more_in_later_passes():
    loader = AioLoader(Numbers(160, large), 4, device="cuda", num_workers=4)
    before, reserved = torch.cuda.memory_allocated(), []
    for _ in range(3):
        for batch in read_slowly(loader):
            assert torch.cuda.memory_allocated() - before <= 2 * batch.nbytes
        reserved.append(torch.cuda.memory_reserved())
    assert len(set(reserved)) == 1


@pytest.mark.cuda
def test_cuda_takes_an_expanded_tensor():
    (batch,) = AioLoader([0], collate_fn=lambda _: torch.arange(3).expand(2, 3), device="cuda")
    assert batch.tolist() == [[0, 1, 2]] * 2


@pytest.mark.cuda
def test_cuda_workers_use_the_trainers_device():
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        for kind in (Numbers, AsyncNumbers):
            assert set(AioLoader(kind(8, lambda _: torch.cuda.current_device()), None)) == {last}
        (batch,) = AioLoader(range(1), num_workers=0, device="cuda:0", pin_memory=True)
        assert (batch.device.index, torch.cuda.current_device()) == (0, last)


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{"pin_memory": True}, {"device": "cuda"}])
def test_cuda_graph_is_captured_while_workers_pin(settings):
    capturing = threading.Event()

    def growing(index):
        assert index < 1 or capturing.wait(PATIENCE)
        return torch.ones(2 ** (16 + index))  # each size needs a new pinned allocation

    loader = AioLoader(Numbers(5, growing), num_workers=2, **settings)
    batches, x, graph = iter(loader), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    next(batches)
    with torch.cuda.graph(graph):
        capturing.set()
        wait_until(lambda: loader.stats().buffered_batches == 4)
        y = x * 2
    graph.replay()
    assert y.tolist() == [2] * 4
    assert [batch.sum().item() for batch in itertools.islice(batches, 2)] == [2**17, 2**18]
