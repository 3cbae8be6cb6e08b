"""The loaders on record from the second release. Stored pickles name these functions."""

import io
import tarfile
import zlib

from aioloader import AioLoader, Budget, Mix, Pack, Shuffle, Stage
from aioloader.datasets import Shards
from tests.released.cases import (
    Async,
    AsyncStream,
    Batched,
    GlobalSampler,
    Plain,
    Resumable,
    StatefulSampler,
    StateOnIterator,
    Stream,
    draws,
    odd_fails,
)

FILES = {"0": range(2), "1": range(2, 7), "2": (), "3": range(7, 8), "4": range(8, 11)}


def write_files(folder):
    """The same bytes on every machine, since a state holds the files' sizes."""
    for name, numbers in (FILES | {"all": range(11)}).items():
        lines = b"".join(b"%d\n" % number for number in numbers)
        (folder / f"{name}.jsonl").write_bytes(lines)
        (folder / f"{name}.jsonl.gz").write_bytes(zlib.compress(lines, 0, wbits=31))
        with tarfile.open(folder / f"{name}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = 1
                tar.addfile(member, io.BytesIO(b"x"))


def first(value):
    return first(value[0]) if isinstance(value, list) else value


def many(value):
    for _ in range(first(value) % 3):
        yield draws(first(value))


def tokens(value):
    return [10 * first(value) + n for n in range(first(value) % 6)]


def unpacked(block):
    return draws([block["input_ids"].tolist(), block["position_ids"].tolist()])


def size(value):
    return first(value) % 4 + 1


def key(sample):
    return draws(int(sample["__key__"]))


def drawn_lines(file):
    for line in file:
        yield draws(int(line))


class CountsReads(Plain):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return [index, self.reads]

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


PACKED = [tokens, Pack(4), unpacked]
BUDGET = {"batch_size": 1, "budget": Budget(8, size, window=4)}


def mix(folder):
    parts = [Shards(folder / "?.jsonl"), Plain(), Mix([Async(), AsyncStream()], [1, 2]), range(3)]
    return {"dataset": Mix(parts, [3, 1, 2, 0]), "shuffle": True, "transform": draws}


def shards(pattern, **arguments):
    return lambda folder: {"dataset": Shards(folder / pattern), "transform": draws} | arguments


CASES = {
    "stages": lambda _: {"transform": [draws, Stage(draws, concurrency=1)], "shuffle": True},
    "Shuffle": lambda _: {"transform": [Shuffle(4), draws], "shuffle": True},
    "Shuffle of a stream": lambda _: {"dataset": Stream(), "transform": [Shuffle(3)]},
    "Shuffle of getitems": lambda _: {"dataset": Batched(), "transform": [Shuffle(3)]},
    "Shuffle of a sampler": lambda _: {"sampler": StatefulSampler(), "transform": [Shuffle(3)]},
    "Pack": lambda _: {"transform": PACKED, "batch_size": 1, "shuffle": True},
    "Pack, Shuffle": lambda _: {"transform": [*PACKED, Shuffle(2)], "batch_size": 1},
    "Budget": lambda _: BUDGET | {"shuffle": True},
    "generator": lambda _: {"transform": [many, draws], "batch_size": 2, "shuffle": True},
    "drop": lambda _: {"transform": [odd_fails, Shuffle(2)], "on_error": "drop"},
    "steps": lambda _: {"steps": 6, "shuffle": True},
    "steps of a sampler": lambda _: {"steps": 4, "sampler": GlobalSampler()},
    "steps of a stream": lambda _: {"dataset": Stream(), "steps": 4, "shard": (1, 2)},
    "uneven": lambda _: {"shard": (1, 2), "even": False, "shuffle": True, "batch_size": 2},
    "stateful dataset": lambda _: {"dataset": CountsReads(), "num_workers": 2, "shuffle": True},
    "stateful stream": lambda _: {"dataset": Resumable(), "transform": [Shuffle(3)]},
    "rare snapshots": lambda _: {"dataset": Resumable(), "snapshot_every_n_steps": 2},
    "state on the iterator": lambda _: {"dataset": StateOnIterator()},
    "JSONL": shards("?.jsonl"),
    "shuffled JSONL": shards("?.jsonl", shuffle=True, steps=6),
    "gzip": shards("?.jsonl.gz", shuffle=True, transform=[Shuffle(4), draws]),
    "tar": shards("?.tar", shuffle=True, transform=[key, Shuffle(3)]),
    "shared file": shards("all.jsonl", shard=(1, 2), even=False),
    "read": lambda folder: {"dataset": Shards(folder / "?.jsonl", read=drawn_lines)},
    "Mix": mix,
    "Mix with steps": lambda folder: mix(folder) | {"steps": 9, "shard": (1, 2)},
}
NAMES = [f"{case}/{seed}" for case in CASES for seed in ("seeded", "unseeded")]

ELASTIC = {
    "JSONL": shards("?.jsonl", shuffle=True, even=False),
    "tar": shards("?.tar", steps=4, transform=[key, Shuffle(3)]),
    "one file": shards("all.jsonl", steps=4),
    "Pack": shards("?.jsonl", steps=4, transform=[many, *PACKED]),
    "Budget": shards("?.jsonl", steps=4, **BUDGET),
    "Mix": lambda folder: mix(folder) | {"steps": 6},
}
WORLDS = [(2, 3), (3, 1)]


def make(name, folder):
    case, _, seed = name.partition("/")
    defaults = {"dataset": Plain(), "batch_size": 3, "collate_fn": list}
    return AioLoader(**defaults | CASES[case](folder), seed=2024 if seed == "seeded" else None)


def make_rank(name, folder, rank, world):
    defaults = {"batch_size": 2, "collate_fn": list, "seed": 2024}
    return AioLoader(**defaults | ELASTIC[name](folder), shard=(rank, world))
