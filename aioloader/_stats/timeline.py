"""Writes spans in the Trace Event format, which Perfetto opens."""

import json
import os
from typing import TextIO

from aioloader._stats.meters import Span


def write_timeline(spans: list[Span], file: TextIO) -> None:
    process = os.getpid()
    origin = min((span.began for span in spans), default=0.0)
    names = dict.fromkeys(span.track for span in spans)
    tracks = {name: number for number, name in enumerate(names, 1)}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": process, "tid": number, "args": {"name": name}}
        for name, number in tracks.items()
    ]
    events += (
        {
            "ph": "X",
            "name": span.name,
            "pid": process,
            "tid": tracks[span.track],
            "ts": round((span.began - origin) * 1e6, 3),
            "dur": round((span.ended - span.began) * 1e6, 3),
            "args": {"indices": f"{span.indices!r:.200}"},
        }
        for span in spans
    )
    json.dump({"traceEvents": events}, file)
