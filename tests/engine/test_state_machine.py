"""Any mix of next, break, close, cancel, resume and failures gives the unbroken run's bytes."""

import asyncio
import contextlib
import functools
import json
import random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from aioloader import AioLoader
from tests.support import AsyncNumbers, Numbers

LENGTH, BATCH = 22, 4
WORKERS = st.sampled_from([None, 0, 1, 3])


def read(index):
    if index == 7:
        raise OSError("replaced")
    if index == 13:
        raise TypeError("raised")
    return index + random.random()


def make(kind, workers):
    dataset = kind(LENGTH, read)
    return AioLoader(dataset, BATCH, True, num_workers=workers, seed=9, on_error="replace")


def outcome(step):
    try:
        return step().tolist()
    except TypeError:
        return "raised"


@functools.cache
def unbroken(epoch):
    loader = make(Numbers, 0)
    loader.set_epoch(epoch)
    batches = iter(loader)
    return [outcome(lambda: next(batches)) for _ in range(len(loader))]


class Machine(RuleBasedStateMachine):
    """`saved` is where a checkpoint would go on; `begins` is where the next iterator would."""

    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.loader = self.batches = self.at = None
        self.saved = self.begins = (0, 0)
        self.failed = False

    @initialize(kind=st.sampled_from([Numbers, AsyncNumbers]), workers=WORKERS)
    def start(self, kind, workers):
        self.kind, self.loader = kind, make(kind, workers)

    @precondition(lambda self: self.batches is None)
    @rule(asynchronous=st.booleans())
    def iterate(self, asynchronous):
        self.batches = aiter(self.loader) if asynchronous else iter(self.loader)
        epoch, step = self.begins
        self.at = (epoch + 1, 0) if step == len(self.loader) else (epoch, step)
        self.failed = False

    def pull(self):
        async def one():
            return await anext(self.batches, None)

        if hasattr(self.batches, "__next__"):
            return next(self.batches, None)
        return self.runner.run(one())

    def advance(self, pull):
        epoch, step = self.at
        if step == len(self.loader):
            assert pull() is None
            self.batches, self.saved = None, (epoch + 1, 0)
            self.begins = self.saved
            return
        got = outcome(pull)
        assert got == unbroken(epoch)[step]
        self.at = (epoch, step + 1)
        if got != "raised":
            self.saved, self.begins = self.at, (epoch + 1, 0)
        elif self.failed:
            self.saved, self.begins = (epoch, step), (epoch + 1, 0)
        elif self.saved[1] == len(self.loader) and self.begins == self.saved:
            self.saved = self.begins = (epoch, 0)
        self.failed = got == "raised"

    @precondition(lambda self: self.batches is not None)
    @rule(count=st.integers(1, 4))
    def take(self, count):
        for _ in range(count):
            if self.batches is not None:
                self.advance(self.pull)

    @precondition(lambda self: hasattr(self.batches, "__anext__") and not self.failed)
    @rule(turns=st.integers(0, 4))
    def cancel(self, turns):
        async def race():
            task = asyncio.ensure_future(anext(self.batches, None))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError, TypeError):
                await task
            return task

        if self.at[1] < len(self.loader) and not (task := self.runner.run(race())).cancelled():
            self.advance(task.result)

    @precondition(lambda self: self.batches is not None and self.at[1] > self.failed)
    @rule(close=st.booleans())
    def break_off(self, close):
        self.batches = None
        if close:
            self.loader.close()

    @rule(workers=WORKERS)
    def resume(self, workers):
        state = json.dumps(self.loader.state_dict())
        self.batches, self.loader = None, make(self.kind, workers)
        self.loader.load_state_dict(json.loads(state))
        self.begins = self.saved

    def teardown(self):
        if self.loader is not None:
            self.runner.run(self.loader.aclose())
        self.runner.close()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=60, stateful_step_count=25)
