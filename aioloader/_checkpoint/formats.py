"""The stored forms of a loader's progress, field by field.

docs/reproducibility.md describes them. Format 2 is format 1 with `more`, and is written only where
there is more to say. Format 3 has fields in `more` that a reader of format 2 must not pass over.
Other code's states may hold anything, so they stand in `foreign`, apart from what the
checksums cover. Hints stand at the top level. A reader that does not know one may pass over it.
"""

import copy
import json
import zlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from aioloader._checkpoint import shard_fields
from aioloader._plan.checkpoint import Checkpoint, NamedPart
from aioloader._plan.cursor import (
    Cursor,
    Progress,
    ReaderMark,
    SamplerMark,
    Snapshot,
    SourceProgress,
)
from aioloader._plan.held import Fetched, Group, Held, settled
from aioloader._plan.next_seeds import NextSeeds

VERSION = 3
_CHECKED = ("length", "seed", "epoch", "base_seed", "generators", "cursor", "apart")
_SINCE_FORMAT_3 = {"groups", "parts", *shard_fields.SINCE_FORMAT_3}
_LARGE = ("held", "groups", "shards", "held_sizes")

Stored = dict[str, Any]


def encode(saved: Checkpoint) -> Stored:
    state: Stored = {
        "length": saved.length,
        "seed": saved.seed,
        "epoch": saved.epoch,
        "base_seed": saved.base_seed,
        "generators": saved.generators,
        "cursor": None,
        "apart": saved.apart,
    }
    foreign: Stored = {"sampler": saved.sampler_state, "streams": []}
    seeds = saved.next_seeds
    hints = _given(next_seeds=seeds and {"seeds": list(seeds.seeds), "landmark": seeds.landmark})
    more: Stored = {"dataset_epoch": saved.dataset_epoch, "files": saved.files}
    more["parts"] = [[list(p.path), p.fingerprint, p.share, p.by_size] for p in saved.parts] or None
    more_foreign: Stored = {"dataset": saved.dataset_state, "carried": list(saved.carried) or None}
    if (cursor := saved.cursor) is not None:
        progress = settled(cursor.progress)
        source, marks = progress.source, progress.source.streams
        state["cursor"] = _encode_cursor(cursor, progress)
        foreign["sampler"] = source.sampler.state
        foreign["streams"] = [mark.snapshot and mark.snapshot.dataset for mark in marks]
        foreign |= _given(sampler_iterator=source.sampler.iterator)
        digests = [[m.digest, m.last, m.snapshot.digest if m.snapshot else 0] for m in marks]
        hints = _given(digests=digests or None, unopened=cursor.unopened or None)
        more |= _encode_more(cursor, progress)
        iterators = [mark.snapshot and mark.snapshot.iterator for mark in marks]
        more_foreign["iterators"] = iterators if any(i is not None for i in iterators) else None
        more_foreign["copies"] = list(source.copies) or None
        if source.shards is not None:
            addresses = progress.held.fetches[0].indices if progress.held else ()
            fields, tallies = shard_fields.encode(source.shards, addresses)
            more, hints = more | fields, hints | tallies
        elif progress.held is not None:
            fetches = progress.held.fetches
            more_foreign["indices"] = [
                [_encode_index(i) for i in fetched.indices] for fetched in fetches
            ]
    # The fields that grow with the samples held are new objects already, and need no copy.
    fresh = {name: more.pop(name) for name in _LARGE if name in more}
    state, more, foreign, more_foreign = copy.deepcopy((state, more, foreign, more_foreign))
    more |= fresh
    stored = {"version": 1, **state, "checksum": _checksum(state), **hints}
    more, more_foreign = _given(**more), _given(**more_foreign)
    if more or more_foreign:
        version = 2 if _SINCE_FORMAT_3.isdisjoint(more) else 3
        stored |= {"version": version, "more": more, "more_checksum": _checksum(more)}
    return stored | {"foreign": foreign | more_foreign}


def _encode_cursor(cursor: Cursor, progress: Progress) -> Stored:
    source = progress.source
    return {
        "epoch": cursor.epoch,
        "key": cursor.key,
        "worker_seed": cursor.worker_seed,
        "order": cursor.order,
        "rank": cursor.rank,
        "world": cursor.world,
        "in_order": cursor.in_order,
        "start": cursor.start,
        "done": [list(span) for span in source.done],
        "anchor": source.anchor,
        "samples": source.samples,
        "exhausted": source.sampler.exhausted,
        "errors": progress.errors,
        "sampler_epoch": cursor.sampler_epoch,
        "shuffle_seed": cursor.shuffle_seed,
        "draws": cursor.draws,
        "apart": cursor.apart,
        "generators": cursor.generators,
        "head": cursor.head,
        "streams": [{"items": mark.items, "ended": mark.ended} for mark in source.streams],
        "turn": source.turn,
        "workers": cursor.workers,
    }


def _encode_more(cursor: Cursor, progress: Progress) -> Stored:
    readers = [_encode_reader(mark) for mark in progress.source.streams]
    groups = _GroupTable()
    held = progress.held and {
        "snapshots": groups.encode(progress.held.snapshots),
        "pending": list(progress.held.pending),
        "positions": [list(fetched.positions) for fetched in progress.held.fetches],
    }
    return {
        "share": cursor.share and list(cursor.share),
        "pipe_seed": cursor.pipe_seed,
        "even": None if cursor.even else False,
        "steps": progress.steps if cursor.counts_steps else None,
        "layout": list(cursor.layout) or None,
        "held": held,
        "groups": groups.stored or None,
        "readers": readers if any(readers) else None,
    }


class _GroupTable:
    """Stores each `Group` once, and `{"group": its number}` in every key that names it."""

    def __init__(self) -> None:
        self.stored: list[Any] = []
        self._numbers: dict[int, int] = {}

    def encode(self, keys: Any) -> Any:
        if type(keys) is Group:
            if id(keys) not in self._numbers:
                self.stored.append(self.encode(tuple(keys)))
                self._numbers[id(keys)] = len(self.stored) - 1
            return {"group": self._numbers[id(keys)]}
        return [key if type(key) is int else self.encode(key) for key in keys]


def _decode_keys(keys: Any, groups: list[Group]) -> Any:
    if isinstance(keys, dict):
        return groups[keys["group"]]
    return tuple([key if type(key) is int else _decode_keys(key, groups) for key in keys])


def _encode_reader(mark: ReaderMark) -> Stored:
    """Only what differs from format 1's snapshot, which is of the dataset alone, at the mark."""
    reader = _given(round=mark.round or None)
    if (snapshot := mark.snapshot) is not None:
        at = [snapshot.items, snapshot.ended, snapshot.round]
        usual = at == [mark.items, mark.ended, mark.round] and snapshot.dataset is not None
        reader |= _given(
            snapshot=None if usual else at,
            generators=snapshot.generators or None,
            opening=[snapshot.first, *sorted(snapshot.opening)] if snapshot.opening else None,
        )
    return reader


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
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the state is damaged: {why}; load an earlier checkpoint") from None


def _decode(stored: Stored) -> Checkpoint:
    has_more = stored["version"] > 1 or "more" in stored
    more, foreign = stored["more"] if has_more else {}, stored["foreign"]
    if stored["checksum"] != _checksum({name: stored[name] for name in _CHECKED}) or (
        has_more and stored["more_checksum"] != _checksum(more)
    ):
        raise ValueError("its checksum does not match its contents")
    cursor = None if stored["cursor"] is None else _decode_cursor(stored, more, foreign)
    seeds = stored.get("next_seeds")
    return Checkpoint(
        length=stored["length"],
        seed=stored["seed"],
        epoch=stored["epoch"],
        base_seed=stored["base_seed"],
        generators=stored["generators"],
        sampler_state=None if cursor else foreign["sampler"],
        cursor=cursor,
        apart=stored["apart"],
        dataset_epoch=more.get("dataset_epoch"),
        dataset_state=foreign.get("dataset"),
        carried=tuple(foreign.get("carried", ())),
        files=more.get("files"),
        parts=tuple(NamedPart(tuple(path), *rest) for path, *rest in more.get("parts", ())),
        next_seeds=seeds and NextSeeds(tuple(seeds["seeds"]), seeds["landmark"]),
    )


def _decode_cursor(stored: Stored, more: Stored, foreign: Stored) -> Cursor:
    fields = stored["cursor"]
    absent = [None] * len(fields["streams"])
    readers = zip(
        fields["streams"],
        foreign["streams"],
        foreign.get("iterators", absent),
        more.get("readers", absent),
        stored.get("digests", absent),
        strict=True,
    )
    shards, addresses = shard_fields.decode(more, stored) if "shards" in more else (None, [])
    source = SourceProgress(
        done=_nested(tuple, fields["done"]),
        anchor=fields["anchor"],
        samples=fields["samples"],
        sampler=SamplerMark(
            foreign["sampler"], foreign.get("sampler_iterator"), fields["exhausted"]
        ),
        copies=tuple(foreign.get("copies", ())),
        streams=tuple(_decode_reader(*reader) for reader in readers),
        turn=fields["turn"],
        shards=shards,
    )
    held = None
    if "held" in more:
        held = _decode_held(more, [addresses] if shards else foreign["indices"])
    return Cursor(
        epoch=fields["epoch"],
        key=fields["key"],
        worker_seed=fields["worker_seed"],
        order=fields["order"],
        rank=fields["rank"],
        world=fields["world"],
        in_order=fields["in_order"],
        workers=fields["workers"],
        start=fields["start"],
        sampler_epoch=fields["sampler_epoch"],
        shuffle_seed=fields["shuffle_seed"],
        draws=fields["draws"],
        apart=fields["apart"],
        generators=fields["generators"],
        head=fields["head"],
        unopened=stored.get("unopened", False),
        share=_nested(tuple, more.get("share")),
        pipe_seed=more.get("pipe_seed"),
        even=more.get("even", True),
        counts_steps="steps" in more,
        layout=tuple(more.get("layout", ())),
        dataset_state=foreign.get("dataset"),
        progress=Progress(source, held, fields["errors"], more.get("steps", 0)),
    )


def _decode_reader(
    fields: Stored, dataset: Any, iterator: Any, more: Stored | None, digests: list[Any] | None
) -> ReaderMark:
    more = more or {}
    digest, last, at_snapshot = digests or (None, None, 0)
    mark = ReaderMark(fields["items"], None, fields["ended"], more.get("round", 0), digest, last)
    if dataset is None and "snapshot" not in more:
        return mark
    items, ended, round = more.get("snapshot", (mark.items, mark.ended, mark.round))
    first, *opening = more.get("opening", [0])
    generators = more.get("generators", {} if digests else None)
    return mark._replace(
        snapshot=Snapshot(
            items,
            dataset,
            iterator,
            ended,
            round,
            at_snapshot,
            generators,
            first,
            frozenset(opening),
        )
    )


def _decode_held(more: Stored, indices: list[list[Any]]) -> Held:
    held, groups = more["held"], list[Group]()
    for keys in more.get("groups", ()):
        groups.append(Group(_decode_keys(keys, groups)))
    fetches = (
        Fetched(positions, [_decode_index(index) for index in part], whole=number > 0)
        for number, (positions, part) in enumerate(zip(held["positions"], indices, strict=True))
    )
    return Held(_decode_keys(held["snapshots"], groups), tuple(held["pending"]), tuple(fetches))


def for_pickle(cursor: Cursor) -> Stored:
    """A pickled loader holds its cursors in the stored form, which later releases go on reading."""
    return encode(
        Checkpoint(None, None, 0, None, [], None, cursor, dataset_state=cursor.dataset_state)
    )


def from_pickle(old: Any) -> Cursor | None:
    """The first release pickled the cursor itself, whose attributes are format 1's fields."""
    if not isinstance(old, Cursor):
        return decode(old).cursor
    fields = {**vars(old), "streams": [vars(mark) for mark in vars(old)["streams"]]}
    states = [mark["state"] for mark in fields["streams"]]
    return _decode_cursor(
        {"cursor": fields}, {}, {"sampler": fields["sampler_state"], "streams": states}
    )


def _encode_index(index: Any) -> Any:
    """JSON would turn a tuple into a list, and refuses numpy's integers."""
    if type(index) is tuple:
        return {"a tuple": [_encode_index(part) for part in index]}
    return int(index) if isinstance(index, Integral) else index


def _decode_index(index: Any) -> Any:
    if isinstance(index, dict) and list(index) == ["a tuple"]:
        return tuple(map(_decode_index, index["a tuple"]))
    return index


def _nested(kind: Any, value: Any) -> Any:
    return kind(_nested(kind, part) for part in value) if isinstance(value, list | tuple) else value


def _given(**fields: Any) -> Stored:
    return {name: value for name, value in fields.items() if value is not None}


def _checksum(state: Stored) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True, check_circular=False).encode())
