"""Each pattern gives what worker processes give, epoch after epoch."""

import contextlib
import logging
import os
import re
import sys
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from aioloader import AioLoader
from tests.isolation.patterns import PATTERNS
from tests.isolation.tools import forks
from tests.support import plain

# pandas sets this for a moment as it indexes. A library's own filters are not kept to its worker.
PANDAS_FILTER = ("always", None, DeprecationWarning, None, 0)


def settings():
    filters = [each for each in warnings.filters if each != PANDAS_FILTER]
    return sys.stdout, filters, torch.get_default_dtype(), os.getcwd()


def in_a_process(dataset):
    """One epoch. Each has a new process, so every epoch is the same."""
    return plain(list(DataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork")))


def assert_as_in_a_process(make, warning, caplog):
    caplog.set_level(logging.DEBUG, "aioloader.observation")
    datasets = {None: make(), 4: make()}
    expected = in_a_process(datasets[None])
    for workers, dataset in datasets.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            before = settings()
            with AioLoader(dataset, 4, num_workers=workers) as loader:
                for _ in range(2):
                    got = [(settings() == before, batch) for batch in loader]
                    assert plain([batch for _, batch in got]) == expected
                    assert all(untouched for untouched, _ in got)
        texts = [str(each.message) for each in caught]
        assert len(texts) == bool(warning), texts
        assert warning is None or re.search(warning, texts[0])
        with contextlib.suppress(AttributeError):
            dataset.loop.close()
    assert not caplog.text


@forks
@pytest.mark.parametrize("name", PATTERNS)
def test_it_gives_what_a_worker_process_gives(name, tmp_path, caplog):
    make, warning = PATTERNS[name]
    assert_as_in_a_process(lambda: make(tmp_path), warning, caplog)
