import asyncio
import os

from celery import Celery

from tests.integration import jobs

if __name__ == "__main__":
    url = os.environ["REDIS_URL"]
    app = Celery(broker=url, backend=url)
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

    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", "--pool=prefork", "--concurrency=2", *quiet])
