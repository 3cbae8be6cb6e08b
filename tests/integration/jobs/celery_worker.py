import asyncio
import os
import sys
from pathlib import Path

from celery import Celery

from tests.integration import jobs


def make_app(folder):
    """Messages and results are files under `folder`, so no server is needed."""
    queue, taken, control, results = (folder / n for n in ("queue", "taken", "control", "results"))
    for each in (queue, taken, control, results):
        each.mkdir(exist_ok=True)
    app = Celery(broker="filesystem://127.0.0.1", backend=f"file://{results}", set_as_current=False)
    app.conf.worker_enable_remote_control = False
    app.conf.broker_transport_options = {
        "data_folder_in": str(queue),
        "data_folder_out": str(queue),
        "control_folder": str(control),
        "processed_folder": str(taken),
        "store_processed": True,
    }
    return app


if __name__ == "__main__":
    app = make_app(Path(sys.argv[1]))
    inherited = jobs.seeded_loader()
    list(inherited)  # so that the children are forked from a process with a live loader

    @app.task(name="read")
    def read():
        inherited.set_epoch(0)
        return {
            "parent": os.getppid(),
            "dataloader": jobs.read_with_dataloader(),
            "sync": jobs.read_epoch(),
            "async": asyncio.run(jobs.read_epoch_async()),
            "inherited": jobs.flat(inherited),
        }

    app.task(name="third party")(jobs.read_third_party)
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", "--pool=prefork", "--concurrency=2", *quiet])
