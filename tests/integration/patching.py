"""Runs other libraries' loaders as they are, and then patched with forking made to fail."""

import contextlib
from unittest import mock

import aioloader
from tests.isolation.tools import seed_all


@contextlib.contextmanager
def patched(**options):
    with aioloader.patch(**options), mock.patch("os.fork", side_effect=OSError("no forking")):
        yield


def both(read, **options):
    """What `read` gives patched, and what it gives without."""
    seed_all(0)
    stock = read()
    with patched(**options):
        seed_all(0)
        return read(), stock
