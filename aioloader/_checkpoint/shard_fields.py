"""The stored form of a rank's progress through `Shards` or a `Mix`, field by field."""

from collections.abc import Sequence
from typing import Any

from aioloader._plan.pieces import Address, PartProgress, Piece, Rows, ShardProgress, Stretch, Tally

SINCE_FORMAT_3 = ("part_keys", "balanced", "used", "held_sizes", "held_rows")

Stored = dict[str, Any]


def encode(shards: ShardProgress, held: Sequence[Address]) -> tuple[Stored, Stored]:
    """The fields for `more`, and the hints, which feed `stats()` alone.

    A field that says nothing beyond format 2 is `None`.
    """
    parts = [
        {
            "round": part.round,
            "queue": None if part.queue is None else _encode_pieces(part.queue[part.begun :]),
            "begun": part.begun if part.queue is None else 0,
            "lanes": _encode_pieces(part.lanes),
            "taken": part.taken,
        }
        for part in shards.parts
    ]
    addresses: list[list[Any]] = []
    sizes, batches, openers = [], [], []
    # A large window's addresses lie all over memory, so each is visited only once.
    for part, round, file, stamp, number, start, end, _, size, opens_round, rows in held:
        if rows:
            batches.append(_encode_rows(len(addresses), rows))
        if opens_round:
            openers.append(len(addresses))
        addresses.append([part, round, file, stamp, number, start, end])
        sizes.append(size)
    fields = {"seed": shards.seed, "shuffled": shards.shuffled, "parts": parts, "held": addresses}
    used = [part.used for part in shards.parts]
    more = {
        "shards": fields,
        "part_keys": list(shards.keys) or None,
        "balanced": list(shards.balanced) or None,
        "used": None if used == [part.taken for part in shards.parts] else used,
        "held_sizes": None if sizes.count(1) == len(sizes) else sizes,
        "held_rows": batches or None,
    }
    tallies = [[p.tally.samples, p.tally.size, p.tally.rounds] for p in shards.parts]
    return more, {"tallies": tallies, "round_openers": openers}


def decode(more: Stored, stored: Stored) -> tuple[ShardProgress, list[Address]]:
    """The progress, and the addresses of the samples that the stages held."""
    fields = more["shards"]
    counts = [part["taken"] for part in fields["parts"]]
    # A state without tallies can only say how many records were read since the last deal.
    estimates = [(p["taken"], p["taken"], p["round"] + bool(p["taken"])) for p in fields["parts"]]
    parts = tuple(
        PartProgress(
            round=part["round"],
            queue=None if part["queue"] is None else _decode_pieces(part["queue"]),
            begun=part["begun"],
            lanes=_decode_pieces(part["lanes"]),
            taken=part["taken"],
            used=used,
            tally=Tally(samples=samples, size=size, rounds=rounds),
        )
        for part, used, (samples, size, rounds) in zip(
            fields["parts"], more.get("used", counts), stored.get("tallies", estimates), strict=True
        )
    )
    sizes = more.get("held_sizes", [1] * len(fields["held"]))
    addresses = [
        Address(part=p, round=r, file=f, stamp=stamp, number=n, start=start, end=end, size=size)
        for (p, r, f, stamp, n, start, end), size in zip(fields["held"], sizes, strict=True)
    ]
    for place, key, stretches in more.get("held_rows", ()):
        rows = Rows(tuple(map(_decode_stretch, stretches)), key)
        addresses[place] = addresses[place]._replace(rows=rows)
    for place in stored.get("round_openers", ()):
        addresses[place] = addresses[place]._replace(opens_round=True)
    keys, balanced = tuple(more.get("part_keys", ())), tuple(more.get("balanced", ()))
    return ShardProgress(fields["seed"], fields["shuffled"], parts, keys, balanced), addresses


def _encode_rows(place: int, rows: Rows) -> list[Any]:
    return [place, rows.key, [[s.round, s.file, s.stamp, s.start, s.stop] for s in rows.stretches]]


def _decode_stretch(fields: list[Any]) -> Stretch:
    round, file, stamp, start, stop = fields
    return Stretch(round=round, file=file, stamp=stamp, start=start, stop=stop)


def _encode_pieces(pieces: Sequence[Piece]) -> list[list[Any]]:
    return [
        [p.round, p.file, p.number, p.offset, list(map(list, p.splits)), p.stamp] for p in pieces
    ]


def _decode_pieces(pieces: list[list[Any]]) -> tuple[Piece, ...]:
    return tuple(
        Piece(round=r, file=f, number=n, offset=at, splits=tuple(map(tuple, splits)), stamp=stamp)
        for r, f, n, at, splits, stamp in pieces
    )
