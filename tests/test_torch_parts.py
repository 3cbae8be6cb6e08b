"""What other code expects of a DataLoader, and torch's wrappers around async datasets."""

import random

import pytest
import torch
from torch.utils import data

from aioloader import AioLoader
from tests.support import AsyncBatched, AsyncNumbers, AsyncStream, Numbers, Stream, flat, plain


class Entered:
    entered = 0

    async def __aenter__(self):
        self.entered += 1

    async def __aexit__(self, *exc_info):
        self.entered -= 1


def test_a_subclass_may_wrap_get_iterator():
    class Negates(AioLoader):
        def _get_iterator(self):
            return (-batch for batch in super()._get_iterator())

    assert flat(Negates(AsyncNumbers(3), num_workers=2)) == [0, -1, -2]


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_the_profiler_has_a_span_for_each_request_as_with_dataloader():
    def spans(loader):
        with torch.autograd.profiler.profile() as profile:
            list(loader)
        names = [event.name for event in profile.function_events]
        return sum(n.startswith("enumerate(DataLoader)#") and n.endswith("__next__") for n in names)

    assert spans(AioLoader(range(3))) == spans(data.DataLoader(range(3))) == 4


STACKS = {
    "tuple": lambda a, b: data.StackDataset(a, b, range(6)),
    "dict": lambda a, b: data.StackDataset(x=a, y=data.StackDataset(range(6), b)),
    "subset": lambda a, b: data.Subset(data.StackDataset(a, data.Subset(b, range(6))), [5, 0, 2]),
    "concat": lambda a, b: data.StackDataset(a, b) + data.StackDataset(range(2), range(2)),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_of_async_parts_gives_what_blocking_parts_give(name):
    ours = STACKS[name](AsyncNumbers(6, float), AsyncBatched(6, str if name != "concat" else int))
    theirs = STACKS[name](Numbers(6, float), Numbers(6, str if name != "concat" else int))
    assert plain(list(AioLoader(ours, 3))) == plain(list(data.DataLoader(theirs, 3)))


def test_the_parts_of_a_stack_are_entered_and_draw_as_blocking_ones():
    class Part(Entered, AsyncNumbers):
        pass

    part = Part(4, lambda _: part.entered + random.random())
    blocking = Numbers(4, lambda _: 1 + random.random())
    with AioLoader(data.StackDataset(part, part), 2, seed=1) as loader:
        expected = AioLoader(data.StackDataset(blocking, blocking), 2, seed=1)
        assert plain(list(loader)) == plain(list(expected))
    assert part.entered == 0


def test_a_chain_of_async_and_blocking_streams_is_entered_and_resumes():
    class Part(Entered, AsyncStream):
        pass

    part = Part(3, lambda index: 10 * part.entered + index)
    chain = data.ChainDataset([part, data.ChainDataset([Stream(2), part])])
    with AioLoader(chain, 2) as loader, AioLoader(chain, 2) as again:
        assert (len(loader), flat(loader)) == (4, [10, 11, 12, 0, 1, 10, 11, 12])
        next(iter(loader))
        again.load_state_dict(loader.state_dict())
        assert flat(again) == [12, 0, 1, 10, 11, 12]
    assert part.entered == 0
