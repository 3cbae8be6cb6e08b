"""How the ranks of a process group compare their passes, without a collective.

They leave notes in the group's key-value store, so a rank that iterates alone holds nobody up.
Passes belong together if they are of like loaders, and have the same place among those that their
ranks began since the group's latest collective.
"""

import collections
import contextlib
import json
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from aioloader._util.errors import warn

Facts = dict[str, Any]

PATIENCE = 2.0
"""Seconds that a rank waits for the others, so that all can raise before their first batch."""
SEED_PATIENCE = 60.0
_TELL_APART = ("epoch", "length")
"""These also differ between one rank's own pass and another loader's pass on the other ranks."""


class _Ledger:
    """What this process has done in one process group."""

    def __init__(self) -> None:
        self._counts = collections.Counter[tuple[int, str]]()
        self._lock = threading.Lock()
        self.alone: set[str] = set()
        """The topics for which the other ranks did not arrive at the last comparison."""

    def key(self, moment: int, topic: str) -> str:
        with self._lock:
            self._counts[moment, topic] += 1
            return f"aioloader/{moment}/{topic}/{self._counts[moment, topic]}"


_ledgers: weakref.WeakKeyDictionary[Any, _Ledger] = weakref.WeakKeyDictionary()


def collectives() -> int:
    """The number of collectives that the default group has begun, which all ranks share."""
    with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts them.
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return 0


class _Note:
    """One value that the ranks must agree on. The first to be written stands."""

    def __init__(self, topic: str, moment: int) -> None:
        self._ledger = _ledgers.setdefault(dist.group.WORLD, _Ledger())
        self._topic, self._key = topic, self._ledger.key(moment, topic)
        self._store: Any = dist.distributed_c10d._get_default_store()
        self._world = dist.get_world_size()

    def offer(self, value: Any) -> Any:
        """Return the value that stands."""
        return json.loads(self._store.compare_set(self._key, "", json.dumps(value)))

    def compare(self, facts: Facts, patience: float) -> list[Facts]:
        """Return the first rank's facts, and those of a rank that differs if one has come."""
        store, other, came = self._store, f"{self._key}/other", f"{self._key}/came"
        if (first := self.offer(facts)) != facts:
            store.set(other, json.dumps(facts))
        store.add(came, 1)
        self.wait(lambda: store.add(came, 0) >= self._world or store.check([other]), patience)
        return [first, json.loads(store.get(other))] if store.check([other]) else [first]

    def written(self) -> bool:
        return bool(self._store.check([self._key]))

    def wait(self, done: Callable[[], bool], patience: float) -> bool:
        """A rank that was alone the last time does not wait again until the others have come."""
        alone = self._ledger.alone
        deadline, nap = time.monotonic() + (self._topic not in alone) * patience, 0.001
        while not (came := done()) and time.monotonic() < deadline:
            time.sleep(nap := min(2 * nap, 0.05))
        (alone.discard if came else alone.add)(self._topic)
        return came

    def leave(self) -> None:
        if self._store.add(f"{self._key}/left", 1) == self._world:
            for suffix in ("", "/other", "/came", "/left"):
                self._store.delete_key(self._key + suffix)


def compare(topic: str, facts: Facts, moment: int, patience: float) -> list[Facts]:
    facts = json.loads(json.dumps(facts, default=int))
    found = [facts]
    with contextlib.suppress(RuntimeError):  # the store goes when the rank that hosts it ends
        note = _Note(topic, moment)
        found = note.compare(facts, patience)
        note.leave()
    return found


def at_start(topic: str, facts: Facts) -> list[Facts]:
    """Compare a pass that is beginning. Return facts that must agree."""
    found = compare(f"{topic}/start", facts, collectives(), PATIENCE)
    for name in _TELL_APART:
        if (values := _differing(found, name)) is not None:
            warn(
                f"{_disagreement(name, values)}. If one rank is reading a loader alone, call "
                "torch.distributed.barrier() after that, or leave out its shard="
            )
            return [facts]
    return found


class Lockstep:
    """Compares a pass again once a collective has run during it: the ranks are then together."""

    def __init__(self, topic: str, facts: Facts) -> None:
        self._topic, self._facts, self._moment = topic, facts, collectives()

    def check(self) -> bool:
        """Return whether the comparison is still to be made."""
        if dist.is_initialized() and collectives() == self._moment:
            return True
        if dist.is_initialized():
            check_agreement(compare(f"{self._topic}/step", self._facts, self._moment, 0.0))
        return False


def rank_0s(topic: str, seed: int) -> int:
    """Pipes shuffle before they shard, so every rank needs the same seed."""
    note = _Note(f"{topic}/seed", collectives())
    if dist.get_rank() and not note.wait(note.written, SEED_PATIENCE):
        warn(
            f"rank 0 has not begun this pass, so rank {dist.get_rank()} chooses the DataPipe's "
            "shuffle. Give the loader a seed=, and no rank waits for another"
        )
    seed = int(note.offer(seed))
    note.leave()
    return seed


def check_agreement(everyone: list[Facts]) -> None:
    """Raise if the ranks would split different orders."""
    for name in everyone[0]:
        if (values := _differing(everyone, name)) is not None:
            raise RuntimeError(_disagreement(name, values))


def _differing(everyone: list[Facts], name: str) -> list[Any] | None:
    values = [facts[name] for facts in everyone if name in facts]
    return values if values and values.count(values[0]) < len(values) else None


def _disagreement(name: str, values: list[Any]) -> str:
    return (
        f"the ranks disagree on the {name} ({values}), so their shards would overlap. Give every "
        "rank the same dataset, sampler, seed= and epoch; augmentation differs between ranks all "
        "the same"
    )
