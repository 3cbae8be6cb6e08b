import ast
import os
import textwrap

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from tests.integration.jobs import read_epoch
from tests.support import PROGRAM_PATIENCE, ROOT


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, cell, interrupt_at=None):
        """Return the name of the cell's error or else its last value. Stderr must be empty."""
        outputs = {"stderr": "", "value": None}
        self.displayed = []

        def receive(message):
            content = message["content"]
            if message["msg_type"] == "execute_result":
                outputs["value"] = ast.literal_eval(content["data"]["text/plain"])
            elif message["msg_type"] == "display_data":
                self.displayed.append(content["data"])
            elif content.get("name") == "stderr":
                outputs["stderr"] += content["text"]
            elif interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            textwrap.dedent(cell),
            timeout=PROGRAM_PATIENCE,
            output_hook=receive,
            stop_on_error=False,
        )
        assert not outputs["stderr"]
        return reply["content"].get("ename", outputs["value"])


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jupyter")
    manager = KernelManager(
        ip="127.0.0.1",
        connection_file=str(folder / "kernel.json"),
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so the kernel is this Python
    )
    manager.start_kernel(cwd=ROOT, env={**os.environ, "IPYTHONDIR": str(folder)})
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(PROGRAM_PATIENCE)
        notebook = Notebook(manager, client)
        imports = """
            import asyncio, threading
            from aioloader import AioLoader
            from tests.integration.jobs import seeded_loader
            from tests.support import AsyncNumbers, Numbers, flat
        """
        assert notebook.run(imports) is None
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_for(notebook):
    assert notebook.run("flat(batch for batch in seeded_loader())") == read_epoch()


def test_top_level_async_for(notebook):
    cell = """
        batches = []
        async for batch in seeded_loader():
            batches.append(batch)
        flat(batches)
    """
    assert notebook.run(cell) == read_epoch()


def test_progress_is_a_widget(notebook):
    assert notebook.run("flat(AioLoader(Numbers(8), 2, progress=True))") == list(range(8))
    [shown] = notebook.displayed
    assert "application/vnd.jupyter.widget-view+json" in shown
    assert "epoch 0" in shown["text/plain"]


@pytest.mark.parametrize("loop", ["for", "async for"])
@pytest.mark.parametrize(
    "dataset", ["Numbers(8, blocking)", "AsyncNumbers(8, awaiting)"], ids=["sync", "async"]
)
def test_interrupt_during_a_stuck_read_then_another_epoch(notebook, loop, dataset):
    cell = f"""
        stuck, release = True, threading.Event()

        def blocking(index):
            if index == 2 and stuck:
                release.wait()
            return index

        async def awaiting(index):
            if index == 2 and stuck:
                await asyncio.Event().wait()
            return index

        loader = AioLoader({dataset}, 2)
        {loop} batch in loader:
            print("first batch", flush=True)
    """
    assert notebook.run(cell, interrupt_at="first batch") in ("KeyboardInterrupt", "CancelledError")
    again = f"stuck = False\nflat([batch {loop} batch in loader])"
    assert notebook.run(again) == list(range(8))
    assert notebook.run("release.set()") is None
