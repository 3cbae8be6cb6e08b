"""Writes the second release's record: `python -m tests.released.record2 FILE [SURFACE_FILE]`.

Run it as `record.py` says. The record is JSON, compressed with xz.
"""

import base64
import io
import json
import logging
import lzma
import pickle
import sys
import tempfile
from pathlib import Path

from tests.released import cases2
from tests.released.cases import epoch, listed, seed_globals
from tests.released.record import states, surface

PUBLIC = {
    "aioloader": "AioLoader Budget CheckReport Mix Pack Shuffle Stage Stats check patch rng",
    "aioloader.datasets": "ObjectFolder Shards",
    "aioloader.vision": "fast",
    "aioloader.integrations.accelerate": "prepare PreparedLoader",
    "aioloader.integrations.ray": "prepare_data_loader",
    "aioloader.integrations.transformers": "AioTrainer AioTrainerMixin",
}


def pickled(loader, folder):
    """Paths are stored without `folder`, so that the pickle opens wherever the files are."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            inside = isinstance(value, str) and value.startswith(str(folder))
            return Path(value).name if inside else None

    Pickler(file := io.BytesIO(), 4).dump(loader)
    return base64.b16encode(file.getvalue()).decode()


def unpickled(text, folder):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            return str(folder / name)

    return Unpickler(io.BytesIO(base64.b16decode(text))).load()


def record(name, folder):
    loader = cases2.make(name, folder)
    epochs = [epoch(loader, number) for number in range(3)]
    loader = cases2.make(name, folder)
    saved = list(states(loader))[: len(epochs[0]) + 3]
    pickles = {"after two epochs": pickled(loader, folder)}
    loader = cases2.make(name, folder)
    seed_globals(0)
    assert listed(next(iter(loader))) == epochs[0][0]
    pickles["after one batch"] = pickled(loader, folder)
    return {"epochs": epochs, "states": saved, "pickles": pickles}


def after_one_step(name, folder, world):
    saved = []
    for rank in range(world):
        with cases2.make_rank(name, folder, rank, world) as loader:
            next(iter(loader), None)
            saved.append(loader.state_dict())
    return saved


def resumed(name, folder, saved, world):
    ranks = []
    for rank in range(world):
        with cases2.make_rank(name, folder, rank, world) as loader:
            loader.load_state_dict(saved)
            ranks.append(listed(list(loader)))
    return ranks


def record_elastic(name, folder, before, after):
    saved = after_one_step(name, folder, before)
    return {"states": saved, "ranks": resumed(name, folder, saved, after)}


def main(path, surface_path):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        cases2.write_files(folder := Path(name))
        found = {name: record(name, folder) for name in cases2.NAMES}
        for name in cases2.ELASTIC:
            for before, after in cases2.WORLDS:
                found[f"{name}/{before} to {after}"] = record_elastic(name, folder, before, after)
    Path(path).write_bytes(lzma.compress(json.dumps(found).encode()))
    if surface_path:
        names = [f"{module}:{name}" for module, names in PUBLIC.items() for name in names.split()]
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface(names).items())
        Path(surface_path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] if sys.argv[2:] else None)
