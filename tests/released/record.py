"""Writes what a release gives and stores: `python -m tests.released.record FILE`.

Run it with that release on the path, and with the oldest supported torch and numpy, whose pickles
later versions open. A file that has been recorded is never changed.
"""

import base64
import inspect
import json
import logging
import pickle
import pkgutil
import sys
import zlib
from pathlib import Path

from tests.released.cases import NAMES, epoch, listed, make, seed_globals


def pickled(loader):
    return base64.b64encode(zlib.compress(pickle.dumps(loader, 4))).decode()


def states(loader):
    """Run epochs 0 and 1. Yield how many of their batches are done, and the loader's state."""
    done = 0
    yield done, loader.state_dict()
    for number in range(2):
        seed_globals(number)
        for _ in loader:
            done += 1
            yield done, loader.state_dict()
        yield done, loader.state_dict()


def record(name):
    loader = make(name)
    epochs = [epoch(loader, number) for number in range(3)]
    loader = make(name)
    saved = list(states(loader))[: len(epochs[0]) + 3]
    pickles = {"after two epochs": pickled(loader)}
    loader = make(name)
    seed_globals(0)
    assert listed(next(iter(loader))) == epochs[0][0]
    pickles["after one batch"] = pickled(loader)
    return {"epochs": epochs, "states": saved, "pickles": pickles}


def parameters(function):
    described = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in described
    ]


def surface(addresses):
    """The public members of each `module:name`, with the parameters of those that have any."""
    found = {}
    for address in addresses:
        value = pkgutil.resolve_name(address)
        found[address] = parameters(value) if inspect.isfunction(value) else None
        if not inspect.isclass(value):
            continue
        found |= {f"{address}.{name}": None for name in getattr(value, "__dataclass_fields__", ())}
        for name, member in vars(value).items():
            if name == "__init__" or not name.startswith("_"):
                function = inspect.isfunction(member)
                found[f"{address}.{name}"] = parameters(member) if function else None
    return found


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    lines = (f"{json.dumps(name)}: {json.dumps(record(name))}" for name in NAMES)
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
