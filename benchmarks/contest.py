"""One workload: a sweep finds the peers' best settings, then the finalists take turns.

A machine's speed drifts by more than the differences measured here, so rates are compared only
within a short round.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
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
SHORTEST_TRIAL = 0.4

Run = Callable[[], float]


@dataclass
class Contest:
    workload: Workload
    rows: Sequence[Row]
    """Rows that differ only in aioloader's arguments, and so share the peers' figures."""
    contenders: Collection[str]
    rounds: int
    seconds: float
    earlier: Result = field(default_factory=Result)
    """The settings that won there are not swept for again."""
    notes: list[str] = field(default_factory=list)

    def run(self, environment: str) -> dict[str, Result]:
        fields = self._fields()
        able = [name for name in self.entrants() if self._can_run(name)]
        fields = {role: [e for e in fields[role] if e.contender in able] for role in fields}
        winners = {role: best for role, entries in fields.items() if (best := self._sweep(entries))}
        figures = self._final(winners) if winners else {}
        ours = {row.name: figures.pop(row.name, None) for row in self.rows}
        return {
            name: Result(figures | ({OURS: figure} if figure else {}), self.notes, environment)
            for name, figure in ours.items()
        }

    def entrants(self) -> list[str]:
        entered = {entry.contender for entries in self._fields().values() for entry in entries}
        return [name for name in self.contenders if name in entered]

    def _can_run(self, contender: str) -> bool:
        if reason := preload(contender):
            self.notes.append(f"{contender} not run ({reason})")
        return reason is None

    def _fields(self) -> dict[str, list[Entry]]:
        """Who competes for each role in the final."""
        pilot = 1 if self.workload.kind == "tail" else 0.4  # Ours only helps to size the final.
        fields = {row.name: [Entry(OURS, row.options, pilot)] for row in self.rows}
        for entry in candidates(self.workload.kind, training=self.workload.step is not None):
            role = {"DataLoader": DATALOADER, "bare": BARE}.get(entry.contender, PEER)
            fields.setdefault(entry.role or role, []).append(entry)
        references = {
            SERIAL: Entry("DataLoader", {"num_workers": 0}),
            THREADS: Entry(OURS, {"executor": "thread"}),
        }
        for role, entry in references.items():
            if any(role in row.references for row in self.rows):
                for others in fields.values():  # it runs once a round, under this role
                    others[:] = [e for e in others if e[:2] != entry[:2]]
                fields[role] = [entry]
        for role, figure in self.earlier.figures.items():
            won = [e for e in fields.get(role, ()) if e[:2] == (figure.contender, figure.setting)]
            fields |= {role: won} if won else {}
        return fields

    def _sweep(self, entries: list[Entry]) -> tuple[Entry, float] | None:
        trials = [(entry, self._trial("sweep", entry, entry.trial)) for entry in entries]
        ranked = sorted((t for t in trials if t[1]), key=lambda trial: -trial[1])
        close = [(entry, rate) for entry, rate in ranked[:2] if rate >= CLOSE * ranked[0][1]]
        if len(close) > 1 and any(entry.trial < 1 for entry, _ in close):
            share = min(1, 2 * max(entry.trial for entry, _ in close))
            close = [(entry, self._trial("again", entry, share)) for entry, _ in close]
        return max(close, key=lambda trial: trial[1], default=None)

    def _trial(self, stage: str, entry: Entry, share: float) -> float:
        workload, batches = self.workload, _batches(entry)
        limit = max(share * self.seconds, SHORTEST_TRIAL)
        run = partial(measure.rate, workload, batches, 1000 * workload.longest_epoch, limit)
        if workload.steady:
            run = partial(measure.steady_rate, workload, batches, SHORTEST_TRIAL)
        return self._time(stage, entry, run)

    def _final(self, winners: dict[str, tuple[Entry, float]]) -> dict[str, Figure]:
        fastest = max(rate for _, rate in winners.values())
        roles = list(winners)
        rates: dict[str, list[float]] = {role: [] for role in roles}
        with ExitStack() as children:
            runs = {role: self._round(*winners[role], fastest, children) for role in roles}
            for turn in range(self.rounds):
                first = turn % len(roles)
                for role in roles[first:] + roles[:first]:
                    rates[role].append(self._time("final", winners[role][0], runs[role]))
        return {
            role: Figure(entry.contender, entry.setting, rates[role])
            for role, (entry, _) in winners.items()
            if all(rates[role])
        }

    def _round(self, entry: Entry, rate: float, fastest: float, children: ExitStack) -> Run:
        workload, batches, seconds = self.workload, _batches(entry), self.seconds
        if not workload.steady:
            return partial(measure.rate, workload, batches, fastest * seconds, PATIENCE * seconds)
        return children.enter_context(measure.epochs(workload, batches, rate * seconds))

    def _time(self, stage: str, entry: Entry, run: Run) -> float:
        """The rate, or zero and a note if the run failed."""
        label = f"{entry.contender}({describe(entry.setting)})"
        try:
            rate = run()
        except ChildFailed as error:
            rate = 0.0
            if (note := f"{label} failed ({error})") not in self.notes:
                self.notes.append(note)
        print(f"{self.rows[0].name:<19}{stage} {rate:>11,.0f}/s  {label}", file=sys.stderr)
        return rate


def _batches(entry: Entry) -> measure.Batches:
    return partial(CONTENDERS[entry.contender], **entry.setting)
