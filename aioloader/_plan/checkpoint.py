"""The stored form of a loader's progress. docs/reproducibility.md describes the format."""

import copy
import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aioloader._options import Options
from aioloader._plan.cursor import Cursor, StreamMark
from aioloader._plan.sampling import Sampling

VERSION = 1


@dataclass(slots=True)
class Checkpoint:
    length: int | None
    seed: int | None
    epoch: int
    """The epoch that `cursor` is in or, without one, the next to begin."""
    base_seed: int | None
    generators: list[Any]
    sampler_state: Any
    cursor: Cursor | None
    apart: bool = False


def encode(checkpoint: Checkpoint) -> dict[str, Any]:
    state = dataclasses.asdict(checkpoint)
    # Other code's states may hold anything, so they stand apart from what the checksum covers.
    foreign = {"sampler": state.pop("sampler_state"), "streams": []}
    if (cursor := state["cursor"]) is not None:
        foreign["sampler"] = cursor.pop("sampler_state")
        foreign["streams"] = [stream.pop("state") for stream in cursor["streams"]]
    return {"version": VERSION, **state, "checksum": _checksum(state), "foreign": foreign}


def decode(stored: Any) -> Checkpoint:
    if not isinstance(stored, Mapping):
        raise TypeError(f"expected the dict from AioLoader.state_dict(), not {type(stored)}")
    version = stored.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("this is not a state from AioLoader.state_dict(): it has no version")
    if version > VERSION:
        raise ValueError(
            f"the state has version {version}, newer than the {VERSION} that this aioloader "
            "reads; upgrade aioloader"
        )
    try:
        return _decode(copy.deepcopy(dict(stored)))
    except (KeyError, TypeError, ValueError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the state is damaged: {why}; load an earlier checkpoint") from None


def _decode(stored: dict[str, Any]) -> Checkpoint:
    names = [
        field.name for field in dataclasses.fields(Checkpoint) if field.name != "sampler_state"
    ]
    state = {name: stored[name] for name in names}
    if stored["checksum"] != _checksum(state):
        raise ValueError("its checksum does not match its contents")
    sampler, streams = stored["foreign"]["sampler"], stored["foreign"]["streams"]
    if (cursor := state.pop("cursor")) is None:
        return Checkpoint(**state, sampler_state=sampler, cursor=None)
    marks = zip(cursor.pop("streams"), streams, strict=True)
    cursor["streams"] = [StreamMark(**mark, state=own) for mark, own in marks]
    return Checkpoint(**state, sampler_state=None, cursor=Cursor(**cursor, sampler_state=sampler))


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def check_fits(
    saved: Checkpoint, sampling: Sampling, options: Options, length: int | None, awaited: bool
) -> None:
    """Raise if this loader cannot go on from `saved` exactly; else adapt it to this rank."""
    cursor = saved.cursor
    if saved.length != length:
        raise ValueError(
            f"the state is from a dataset of length {saved.length} and this one has length "
            f"{length}; to start an epoch of the new data, use set_epoch() instead"
        )
    if saved.seed != options.seed:
        raise ValueError(
            f"the state was saved with seed={saved.seed} and this loader has seed={options.seed}; "
            "make the loader with the same seed"
        )
    if cursor is not None and cursor.order != sampling.order:
        raise ValueError(
            f"the state is from a pass in {cursor.order!r} order and this loader's is "
            f"{sampling.order!r}; make it with the same shuffle, sampler and shard arguments"
        )
    states = cursor.generators if cursor else saved.generators
    if len(states) != len(sampling.generators(options)):
        raise ValueError(
            f"the state has {len(states)} generator(s) and this loader has "
            f"{len(sampling.generators(options))}; make it with the same generator= and sampler"
        )
    if cursor is None:
        return
    # An async stream, or one that is read serially, has one reader at any worker count.
    workers = options.num_workers or 1
    if cursor.streams and not awaited and workers not in (len(cursor.streams), cursor.workers):
        raise ValueError(streams_differ(len(cursor.streams), workers))
    if (cursor.rank, cursor.world) != (sampling.rank, sampling.world):
        _move(cursor, sampling)
    cursor.in_order &= options.in_order


def streams_differ(saved: int, now: int) -> str:
    return (
        f"the state is from {saved} reader(s) of an iterable dataset and this loader has {now}. "
        f"Each reader has a stream of its own, so resume with num_workers={saved}"
    )


def _move(cursor: Cursor, sampling: Sampling) -> None:
    """Ranks that deliver in order are in step, so one rank's cursor tells where all are."""
    if not cursor.in_order:
        raise ValueError(
            f"the state is from rank {cursor.rank} of {cursor.world} with in_order=False, where "
            "each rank's progress differs; load each rank's own state, at the same world size"
        )
    if cursor.world != sampling.world:
        if sampling.order == "stream" or (sampling.world > 1 and not sampling.split):
            raise ValueError(
                f"the state is from world size {cursor.world} and this loader has "
                f"{sampling.world}; only a map-style dataset split by shard= can change it"
            )
        cursor.start += cursor.anchor * cursor.world
        cursor.done, cursor.anchor, cursor.samples = [], 0, 0
    if not sampling.split:
        cursor.head = None  # it describes the other rank's sampler
    cursor.rank, cursor.world = sampling.rank, sampling.world
