"""Outside the loader's work, the patched libraries behave as before."""

import asyncio
import copy
import inspect
import io
import pickle
import random
import signal
from unittest import mock

import numpy as np
import pytest
import torch

from aioloader import AioLoader
from tests.isolation.tools import draws, samples, seed_all
from tests.support import Numbers, run_script

SNAPSHOT = """
    import asyncio, random, signal, sys, threading
    import numpy as np
    import torch
    import torch.utils.data

    def snapshot(*modules):
        return [
            (value, getattr(value, "__code__", None))
            for module in modules
            for _, value in sorted(vars(module).items())
            if callable(value)
        ]

    def same(one, other):
        return all(a[0] is b[0] and a[1] is b[1] for a, b in zip(one, other, strict=True))

    def routes_torch():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::uniform_", KEY)

    KEY = "TESTING_ONLY_GenericMode"
    RANDOM = (random, np.random, torch.random, torch.cuda.random, asyncio.threads)
"""


def test_nothing_is_patched_until_it_is_needed(tmp_path):
    script = """
    from torch.utils.data._utils import worker
    from numpy.random import rand
    from random import randint

    def settings():
        handlers = [signal.getsignal(number) for number in signal.Signals]
        return threading.enumerate(), handlers, sys.getswitchinterval(), torch.get_num_threads()

    before, workers, started = snapshot(*RANDOM), snapshot(worker), settings()
    from aioloader import AioLoader

    class Data:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return randint(0, 2**60), rand()

    data = Data()
    loader = AioLoader(data, None, num_workers=2, isolate_rng=False)
    assert same(snapshot(*RANDOM), before) and same(snapshot(worker), workers)
    assert settings() == started and not routes_torch()

    assert len(list(loader)) == 4
    assert same(snapshot(*RANDOM), before) and not routes_torch()
    assert type(data.rng) is np.random.Generator

    random.seed(0), np.random.seed(0)
    expected = data[0]
    random.seed(0), np.random.seed(0)
    runs = [list(AioLoader(data, None, num_workers=n, seed=1)) for n in (2, 0)]
    assert runs[0] == runs[1] and data[0] == expected
    assert not same(snapshot(*RANDOM), before) and routes_torch()
    assert random.random.__self__ is random._inst and randint == random._inst.randint
    assert type(random.random) is type(len)
    assert type(np.random.mtrand._rand) is np.random.RandomState
    """
    _, err = run_script(SNAPSHOT + script, tmp_path)
    assert err == ""


def test_it_falls_back_aloud_if_torch_cannot_be_routed(tmp_path):
    _, err = run_script(
        """
        import torch
        from aioloader import AioLoader
        from aioloader._rng import torch_draws
        from tests.support import Numbers

        torch_draws._KEY_NAME = "NoSuchKey"
        torch.manual_seed(0)
        loader = AioLoader(Numbers(2, lambda _: torch.rand(1).item()), None, num_workers=0, seed=1)
        got = list(loader)
        torch.manual_seed(0)
        assert got == [torch.rand(1).item() for _ in range(2)]
        """,
        tmp_path,
    )
    assert "cannot route the random draws of torch" in err


@pytest.fixture
def patched():
    """A pass is under way."""
    with AioLoader(Numbers(100, draws), num_workers=0) as loader:
        batches = iter(loader)
        next(batches)
        yield


def test_seeded_draws_are_the_libraries_own(patched):
    seed_all(4)
    generator = torch.Generator().manual_seed(4)
    assert draws() == (
        random.Random(4).random(),
        np.random.RandomState(4).rand(),
        torch.rand(1, dtype=torch.float64, generator=generator).item(),
    )
    assert torch.manual_seed(4) is torch.default_generator
    assert torch.initial_seed() == 4


@pytest.mark.parametrize(
    "name",
    [
        "random.random",
        "random.randint",
        "np.random.rand",
        "np.random.seed",
        "torch.random.manual_seed",  # importing torch._dynamo makes torch.manual_seed unpicklable
        "torch.get_rng_state",
        "torch.utils.data.get_worker_info",
    ],
)
def test_functions_pickle_and_copy(patched, name):
    function = eval(name)
    assert pickle.loads(pickle.dumps(function)) is function
    assert copy.copy(function) is copy.deepcopy(function) is function
    assert function.__name__ == name.rpartition(".")[2]
    assert function.__doc__


def test_signatures_and_errors_are_kept(patched):
    assert list(inspect.signature(random.randint).parameters) == ["a", "b"]
    assert list(inspect.signature(torch.manual_seed).parameters) == ["seed"]
    with pytest.raises(IndexError):
        random.choice([])
    with pytest.raises(IndexError):
        samples(Numbers(1, lambda _: random.choice([])))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("random.randint", (0, 1)),
        ("torch.manual_seed", (0,)),
        ("torch.utils.data.get_worker_info", ()),
        ("signal.signal", (2, None)),
        ("asyncio.to_thread", (print,)),
    ],
)
def test_functions_can_be_mocked_by_their_signature(patched, name, arguments):
    function = eval(name, {"asyncio": asyncio, "random": random, "signal": signal, "torch": torch})
    fake = mock.create_autospec(function)
    if asyncio.iscoroutine(result := fake(*arguments)):
        asyncio.run(result)
    fake.assert_called_once_with(*arguments)


def test_a_generator_on_a_dataset_is_saved_as_torchs_own():
    dataset = Numbers(2)
    dataset.generator = torch.Generator().manual_seed(3)
    samples(dataset)
    torch.save(dataset.generator, file := io.BytesIO())
    with torch.serialization.safe_globals([torch.Generator]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded.get_state(), torch.Generator().manual_seed(3).get_state())
