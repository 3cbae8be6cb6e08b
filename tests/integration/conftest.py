"""Servers that the tests start on loopback."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support import PROGRAM_PATIENCE, wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def server(command, port, **options):
    """Run `command` for the length of the block, which starts once `port` is open."""

    def listening():
        assert process.poll() is None, f"{command} ended with status {process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **options) as process:
        try:
            wait_until(listening, patience=PROGRAM_PATIENCE)
            yield
        finally:
            process.kill()


@pytest.fixture(scope="session")
def s3_endpoint():
    """The URL of moto's S3 server. It has a process of its own, so it shares no GIL or thread."""
    port = free_port()
    with server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port):
        yield f"http://127.0.0.1:{port}"
