"""One workload: a sweep finds the peers' best settings, then the finalists take turns."""

import statistics
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from . import measure
from .contenders import CONTENDERS, preload
from .isolate import ChildFailed
from .results import OURS, PEER, Figure, Result, describe
from .rows import BARE, DATALOADER, SERIAL, THREADS, Row
from .settings import Entry, candidates
from .workloads import Workload

CLOSE = 0.85
"""A runner-up with this share of the leader's rate in the sweep gets a second, longer trial."""
PATIENCE = 4 / 3
"""A final run is cut off, and rated so far, after this many times the fastest one's length."""


@dataclass
class Contest:
    workload: Workload
    rows: Sequence[Row]
    """Rows that differ only in aioloader's arguments, and so share the peers' figures."""
    contenders: Collection[str]
    rounds: int
    seconds: float
    notes: list[str] = field(default_factory=list)

    def run(self, environment: str) -> dict[str, Result]:
        able = [name for name in CONTENDERS if self._can_run(name)]
        fields = {
            role: [e for e in entries if e.contender in able]
            for role, entries in self._fields().items()
        }
        winners = {role: best for role, entries in fields.items() if (best := self._sweep(entries))}
        figures = self._final(winners) if winners else {}
        ours = {row.name: figures.pop(row.name, None) for row in self.rows}
        return {
            name: Result(figures | ({OURS: figure} if figure else {}), self.notes, environment)
            for name, figure in ours.items()
        }

    def _can_run(self, contender: str) -> bool:
        if contender not in self.contenders:
            return False
        if reason := preload(contender):
            self.notes.append(f"{contender} not run ({reason})")
        return reason is None

    def _fields(self) -> dict[str, list[Entry]]:
        """Who competes for each role in the final."""
        pilot = 1 if self.workload.kind == "tail" else 0.4  # Ours only helps to size the final.
        fields = {row.name: [Entry(OURS, row.options, pilot)] for row in self.rows}
        for entry in candidates(self.workload.kind, training=self.workload.step is not None):
            role = {"DataLoader": DATALOADER, "bare": BARE}.get(entry.contender, PEER)
            fields.setdefault(role, []).append(entry)
        references = {
            SERIAL: Entry("DataLoader", {"num_workers": 0}),
            THREADS: Entry(OURS, {"executor": "thread"}),
        }
        for role, entry in references.items():
            if any(role in row.references for row in self.rows):
                fields[role] = [entry]
        return fields

    def _sweep(self, entries: list[Entry]) -> tuple[Entry, float] | None:
        endless = 1000 * self.workload.longest_epoch
        trials = [(e, self._time("sweep", e, endless, e.trial * self.seconds)) for e in entries]
        ranked = sorted((t for t in trials if t[1]), key=lambda trial: -trial[1])
        close = [(entry, rate) for entry, rate in ranked[:2] if rate >= CLOSE * ranked[0][1]]
        if len(close) > 1 and any(entry.trial < 1 for entry, _ in close):
            limit = min(1, 2 * max(entry.trial for entry, _ in close)) * self.seconds
            close = [(entry, self._time("again", entry, endless, limit)) for entry, _ in close]
        return max(close, key=lambda trial: trial[1], default=None)

    def _final(self, winners: dict[str, tuple[Entry, float]]) -> dict[str, Figure]:
        samples = max(rate for _, rate in winners.values()) * self.seconds
        roles = list(winners)
        rates: dict[str, list[float]] = {role: [] for role in roles}
        for turn in range(self.rounds):
            first = turn % len(roles)
            for role in roles[first:] + roles[:first]:
                entry, _ = winners[role]
                rates[role].append(self._time("final", entry, samples, PATIENCE * self.seconds))
        return {
            role: Figure(entry.contender, entry.setting, statistics.median(rates[role]))
            for role, (entry, _) in winners.items()
            if all(rates[role])
        }

    def _time(self, stage: str, entry: Entry, samples: float, limit: float) -> float:
        """The rate, or zero and a note if the run failed."""
        label = f"{entry.contender}({describe(entry.setting)})"
        batches = partial(CONTENDERS[entry.contender], **entry.setting)
        try:
            rate = measure.rate(self.workload, batches, samples, limit)
        except ChildFailed as error:
            rate = 0.0
            if (note := f"{label} failed ({error})") not in self.notes:
                self.notes.append(note)
        print(f"{self.rows[0].name:<19}{stage} {rate:>11,.0f}/s  {label}", file=sys.stderr)
        return rate
