"""Any executor gives what threads give."""

import multiprocessing
import random
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import aioloader
from aioloader import AioLoader
from tests.support import KINDS, PATIENCE, flat, loader_threads, run_script, wait_until


class Corrupt(Exception):
    pass


class Jitter:
    """Pure Python, in a module that imports torch."""

    def __init__(self):
        self.own = random.Random()

    def __call__(self, index):
        if index == 99:
            raise Corrupt("no good")
        return index + random.gauss(0, 1) + self.own.random()


class Augment(Jitter):
    def __call__(self, index):
        others = np.random.rand() + torch.rand(()).item() + aioloader.rng().random()
        return super().__call__(index) + others


def failure(loader):
    with pytest.raises(Corrupt, match="no good") as raised:
        list(loader)
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("pool", ["threads", "processes"])
def test_a_callers_executor_gives_the_same_bytes_and_stays_open(pool):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) if pool == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        for kind in KINDS:
            for workers in (None, 0):
                arguments = {"batch_size": 8, "seed": 1, "num_workers": workers}
                with AioLoader(
                    kind(50), transform=Augment(), executor=executor, **arguments
                ) as ours:
                    assert flat(ours) == flat(AioLoader(kind(50), transform=Augment(), **arguments))
        text = failure(AioLoader(range(100), 8, transform=Augment(), executor=executor))
        assert "in __call__" in text and "transform stage, at index 99" in text
        assert executor.submit(abs, -1).result() == 1


def test_a_broken_executor_is_not_mistaken_for_bad_samples():
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        list(AioLoader(range(9), transform=abs, executor=executor, on_error="drop"))


def test_break_cancels_what_the_executor_has_not_started():
    release, ran = threading.Event(), []

    def transform(index):
        ran.append(index)
        return release.wait(PATIENCE)

    with ThreadPoolExecutor(1) as executor:
        loader = AioLoader(
            range(99), num_workers=4, transform=transform, executor=executor, timeout=0.5
        )
        batches = iter(loader)
        while not ran:
            with pytest.raises(RuntimeError, match="timed out"):
                next(batches)
        batches.close()
        wait_until(lambda: not loader_threads())
        release.set()
    assert len(ran) == 1


def test_interpreters_need_a_new_python(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))
    with pytest.raises(ValueError, match=r"needs Python 3\.14"):
        AioLoader(range(3), transform=abs, executor="interpreter")


def where(_):
    from concurrent import interpreters

    return interpreters.get_current().id


class Token:
    def __init__(self, value):
        self.value = value

    def doubled(self):
        return Token(2 * self.value)


@pytest.mark.interpreters
class TestInterpreters:
    def test_transforms_run_in_sub_interpreters_that_last_across_epochs(self):
        with AioLoader(
            range(64), 8, num_workers=1, transform=where, executor="interpreter"
        ) as loader:
            (used,) = set(flat(loader) + flat(loader))
        assert used != where(None)

    @pytest.mark.parametrize("make", [Jitter, lambda: lambda index: index + random.random()])
    def test_order_and_draws_equal_threads(self, make):
        arguments = {"dataset": range(90), "batch_size": 8, "shuffle": True, "seed": 1}
        threads = AioLoader(transform=make(), **arguments)
        with AioLoader(transform=make(), executor="interpreter", **arguments) as ours:
            assert [flat(ours), flat(ours)] == [flat(threads), flat(threads)]

    def test_errors_keep_their_type_and_traceback(self):
        with AioLoader(range(100), 8, transform=Jitter(), executor="interpreter") as loader:
            text = failure(loader)
            assert 'raise Corrupt("no good")' in text and "transform stage, at index 99" in text
            loader.on_error = "drop"
            assert len(flat(loader)) == 99

    def test_the_programs_own_classes_come_back_as_themselves(self):
        method = Token.doubled
        arguments = {"transform": lambda token: token.doubled(), "collate_fn": list}
        with AioLoader([Token(1), Token(2)], executor="interpreter", **arguments) as loader:
            assert [(type(t), t.value) for t in flat(loader)] == [(Token, 2), (Token, 4)]
        assert Token.doubled is method

    @pytest.mark.parametrize(
        ("dataset", "transform", "needs"),
        [
            (range(3), lambda x: np.sqrt(x), "the transform needs numpy"),
            (range(3), lambda x: torch.tensor(x), "the transform needs torch"),
            (range(3), torch.nn.Identity(), "the transform needs torch"),
            (range(3), lambda x: __import__("torch"), "the transform needs torch"),
            (np.zeros((3, 2)), len, "a sample needs numpy"),
        ],
    )
    def test_numpy_and_torch_are_refused_before_the_first_batch(self, dataset, transform, needs):
        loader = AioLoader(dataset, transform=transform, executor="interpreter", on_error="drop")
        with loader, pytest.raises((TypeError, ImportError), match=needs):
            next(iter(loader))

    def test_a_script_that_imports_torch_in_a_daemonic_process(self, tmp_path):
        out, err = run_script(
            """
            import json, multiprocessing, sys, torch
            from random import randint
            from aioloader import AioLoader

            def parse(text):
                return json.loads(text)["n"] + randint(0, 99)

            def main():
                rows = [json.dumps({"n": n}) for n in range(20)]
                loaders = [AioLoader(rows, 20, transform=parse, executor=e, seed=0)
                           for e in ("thread", "interpreter")]
                print(torch.equal(*(next(iter(loader)) for loader in loaders)), flush=True)
                return loaders

            if __name__ == "__main__":
                child = multiprocessing.get_context("fork").Process(target=main, daemon=True)
                child.start()
                child.join()
                still_open = main()
                sys.exit(child.exitcode)
            """,
            tmp_path,
        )
        assert (out, err) == ("True\nTrue\n", "")
