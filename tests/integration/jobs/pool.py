import multiprocessing
from pathlib import Path

from aioloader import AioLoader
from aioloader.datasets import ObjectFolder
from tests.integration import jobs
from tests.support import PATIENCE, flat


def read_inherited():
    inherited.set_epoch(0)
    return flat(inherited)


def read_objects(folder):
    return flat(AioLoader(folder, 2, transform=int))


def call(pool, function, *arguments):
    return pool.apply_async(function, arguments).get(4 * PATIENCE)


if __name__ == "__main__":
    inherited = jobs.seeded_loader()
    batches = iter(inherited)
    first = next(batches).tolist()  # the fork comes in the middle of this pass
    Path("objects").mkdir()
    for number in range(3):
        Path("objects", f"{number}.txt").write_text(str(number))
    folder = ObjectFolder("objects", keys=["0.txt", "1.txt", "2.txt"])
    results = {}
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            results[method] = {
                "dataloader": call(pool, jobs.read_with_dataloader),
                "made": call(pool, jobs.read_epoch),
                "sent": call(pool, flat, jobs.seeded_loader()),
                "objects": call(pool, read_objects, folder),
            }
            if method == "fork":
                results["inherited"] = call(pool, read_inherited)
    listed = ObjectFolder("objects")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            call(pool, read_objects, listed)
        except RuntimeError as error:
            results["listed_before_fork"] = str(error)
    jobs.report(**results, parent=first + flat(batches))
