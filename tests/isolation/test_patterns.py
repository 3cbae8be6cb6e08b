"""Each pattern gives what worker processes give, epoch after epoch."""

import contextlib
import importlib
import os
import re
import shutil
import sys
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from aioloader import AioLoader
from tests.isolation import patterns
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


def assert_as_in_a_process(make, warning, counts=(None, 4)):
    datasets = {workers: make() for workers in counts}
    expected = in_a_process(datasets[4])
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


@forks
@pytest.mark.parametrize("name", PATTERNS)
def test_it_gives_what_a_worker_process_gives(name, tmp_path):
    make, warning = PATTERNS[name]
    assert_as_in_a_process(lambda: make(tmp_path), warning)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The same patterns, as a package under site-packages."""
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    (folder / "installed_patterns").mkdir(parents=True)
    shutil.copy(patterns.__file__, folder / "installed_patterns" / "patterns.py")
    (folder / "installed_patterns" / "__init__.py").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("installed_patterns.patterns").PATTERNS


@forks
@pytest.mark.parametrize("name", PATTERNS)
def test_it_gives_the_same_once_it_is_installed(name, installed, tmp_path):
    make, warning = installed[name]
    assert_as_in_a_process(lambda: make(tmp_path), warning, counts=[4])
