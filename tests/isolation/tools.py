"""What the isolation tests share."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from aioloader import AioLoader
from tests.support import PATIENCE, plain

_meetings = {}
_numbers = itertools.count()


class Meeting:
    """Holds the first `parties` calls until all have come, so they are on different threads.

    Its state is kept outside the object, where no copy of a dataset can duplicate it.
    """

    def __init__(self, parties=2):
        self.number = next(_numbers)
        _meetings[self.number] = threading.Semaphore(parties - 1), threading.Event()

    def __call__(self):
        seats, complete = _meetings[self.number]
        if seats.acquire(blocking=False):
            assert complete.wait(PATIENCE), "no other thread came"
        complete.set()


class Passes(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # spares importing it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert (kwargs or {}).get("generator") is None
        return func(*args, **(kwargs or {}))


def alone():
    """A meeting of one."""


def samples(dataset, **settings):
    """One epoch's samples, uncollated."""
    settings.setdefault("batch_size", 1)
    return [s for batch in AioLoader(dataset, collate_fn=list, **settings) for s in batch]


def stock(dataset, **settings):
    """One epoch of DataLoader's batches."""
    context = "fork" if settings.get("num_workers") else None
    return plain(list(DataLoader(dataset, multiprocessing_context=context, **settings)))


def draws(_=None):
    return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_states():
    return plain([random.getstate(), np.random.get_state(), torch.get_rng_state()])


# What Python and torch say about DataLoader's own workers on a small machine.
forks = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create:UserWarning", "ignore:This process.*fork:DeprecationWarning"
)
