"""The one check that every source and stage must pass: resuming at any step changes no byte."""

import contextlib
import itertools
import json
import pickle
import random

import numpy as np
import torch

from tests.support import plain


class Planted(OSError):
    """An error that a test's dataset or stage raises on purpose."""


def steps_of(loader):
    """Yield each batch of one pass, or the text of the error in its place."""
    batches = iter(loader)
    while True:
        try:
            yield plain(next(batches))
        except StopIteration:
            return
        except Planted as error:
            yield f"raised {error}"


def stored(loader):
    """The state as it comes back from a file: through JSON, unless other code's part forbids it."""
    state = loader.state_dict()
    with contextlib.suppress(TypeError):
        return json.loads(json.dumps(state))
    return pickle.loads(pickle.dumps(state))


def _trainers():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def _restore(states):
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


def assert_resumes_at_every_step(*makers, epochs=2):
    """Each of `makers` builds the loader afresh. They take turns, so they may differ in settings.

    Return the unbroken run's epochs.
    """
    _restore((torch.Generator().manual_seed(0).get_state(), *_SEEDED))
    steps, saves, passes = [], [], []
    with makers[0]() as loader:
        for _ in range(epochs):
            saves.append((len(steps), stored(loader), _trainers()))
            for step in steps_of(loader):
                steps.append(step)
                if not isinstance(step, str):  # a batch that raised is due again
                    saves.append((len(steps), stored(loader), _trainers()))
            passes.append(steps[sum(map(len, passes)) :])
    assert all(passes)

    turns = itertools.cycle(makers)
    for number, (done, state, trainers) in enumerate(saves):
        # Every other state is resumed twice over, with one step between.
        for count in (1, None) if number % 2 else (None,):
            with next(turns)() as resumed:
                resumed.load_state_dict(state)
                assert plain(stored(resumed)["cursor"]) == plain(state["cursor"])
                _restore(trainers)
                due = steps[done:][:count]
                endless = itertools.chain.from_iterable(
                    steps_of(resumed) for _ in range(epochs + 1)
                )
                assert list(itertools.islice(endless, len(due))) == due, f"from step {done}"
                if not due or isinstance(due[-1], str):
                    break
                done, state, trainers = done + len(due), stored(resumed), _trainers()
    return passes


_SEEDED = random.Random(0).getstate(), np.random.RandomState(0).get_state()
