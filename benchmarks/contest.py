"""One workload: a sweep finds the peers' best settings, then the finalists take turns.

A machine's speed drifts by more than the differences measured here, so rates are compared only
within a short round.
"""

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial

from . import measure
from .commits import Commit
from .contenders import CONTENDERS, preload
from .isolate import ChildFailed
from .results import AT, OURS, PEER, Figure, Result, describe
from .rows import BARE, CROWDED, DATALOADER, POOL, SERIAL, THREADS, Row
from .settings import Entry, candidates
from .workloads import Workload

CLOSE = 0.85
"""A runner-up with this share of the leader's rate in the sweep gets a second, longer trial."""
SHORTEST_TRIAL = 0.4

Run = Callable[[], float]
Place = tuple[str | None, str]
"""The row that a finalist runs for, or None if it runs for them all, and its role."""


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
    commits: Mapping[Commit, Collection[str]] = field(default_factory=dict)
    """Earlier commits, each with the names of the rows that it enters."""
    notes: list[str] = field(default_factory=list)

    def run(self, environment: str) -> dict[str, Result]:
        able = [name for name in self.entrants() if self._can_run(name)]
        finalists = self._ours() if OURS in able else {}
        for role, entries in self._fields().items():
            if winner := self._sweep([entry for entry in entries if entry.contender in able]):
                finalists[None, role] = winner
        figures = self._final(finalists)
        return {
            row.name: Result(
                {role: each for (name, role), each in figures.items() if name in (None, row.name)},
                self.notes,
                environment,
            )
            for row in self.rows
        }

    def entrants(self) -> list[str]:
        entered = {entry.contender for entries in self._fields().values() for entry in entries}
        return [name for name in self.contenders if name in {OURS, *entered}]

    def _can_run(self, contender: str) -> bool:
        if reason := preload(contender):
            self.notes.append(f"{contender} not run ({reason})")
        return reason is None

    def _ours(self) -> dict[Place, Entry]:
        entries: dict[Place, Entry] = {}
        for row in self.rows:
            entries[row.name, OURS] = Entry(OURS, row.options)
            for commit, names in self.commits.items():
                if row.name in names:
                    entries[row.name, AT + commit.name] = Entry(OURS, row.options, commit=commit)
        return entries

    def _fields(self) -> dict[str, list[Entry]]:
        """Who competes for each role that the rows share."""
        fields: dict[str, list[Entry]] = {}
        for entry in candidates(self.workload.kind, training=self.workload.step is not None):
            role = {"DataLoader": DATALOADER, "bare": BARE}.get(entry.contender, PEER)
            fields.setdefault(entry.role or role, []).append(entry)
        references = {
            SERIAL: Entry("DataLoader", {"num_workers": 0}),
            THREADS: Entry(OURS, {"executor": "thread"}),
            POOL: Entry("pool", {"threads": len(os.sched_getaffinity(0))}),
        }
        for role, entry in references.items():
            if any(role in row.references for row in self.rows):
                for others in fields.values():  # it runs once a round, under this role
                    others[:] = [e for e in others if e[:2] != entry[:2]]
                fields[role] = [entry]
        return self._settled(fields)

    def _settled(self, fields: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
        """Keep each role's earlier winner, and only the faster of DataLoader's two roles."""
        figures, won = self.earlier.figures, {}
        for role in fields.keys() & figures.keys():
            setting = figures[role].contender, figures[role].setting
            if same := [entry for entry in fields[role] if entry[:2] == setting]:
                won[role] = same
        rivals = [role for role in (DATALOADER, CROWDED) if role in won]
        faster = max(rivals, key=lambda role: figures[role].rate, default=None)
        slower = {DATALOADER, CROWDED} - {faster} if faster else set()
        return {role: won.get(role, fields[role]) for role in fields if role not in slower}

    def _sweep(self, entries: list[Entry]) -> Entry | None:
        if len(entries) < 2:
            return entries[0] if entries else None
        trials = [(entry, self._trial("sweep", entry, entry.trial)) for entry in entries]
        ranked = sorted((t for t in trials if t[1]), key=lambda trial: -trial[1])
        close = [(entry, rate) for entry, rate in ranked[:2] if rate >= CLOSE * ranked[0][1]]
        if len(close) > 1 and any(entry.trial < 1 for entry, _ in close):
            share = min(1, 2 * max(entry.trial for entry, _ in close))
            close = [(entry, self._trial("again", entry, share)) for entry, _ in close]
        return max(close, key=lambda trial: trial[1])[0] if close else None

    def _trial(self, stage: str, entry: Entry, share: float) -> float:
        workload, batches = self.workload, _batches(entry)
        limit = max(share * self.seconds, SHORTEST_TRIAL)
        run = partial(measure.opening_rate, workload, batches, limit)
        if workload.steady:
            run = partial(measure.steady_rate, workload, batches, SHORTEST_TRIAL)
        return self._time(stage, entry, run)

    def _final(self, finalists: dict[Place, Entry]) -> dict[Place, Figure]:
        places = list(finalists)
        rates: dict[Place, list[float]] = {place: [] for place in places}
        with ExitStack() as children:
            runs = {place: self._round(entry, children) for place, entry in finalists.items()}
            for turn in range(self.rounds if places else 0):
                first = turn % len(places)
                for place in places[first:] + places[:first]:
                    if all(rates[place]):  # A contender that has failed is not run again.
                        rates[place].append(self._time("final", finalists[place], runs[place]))
        return {
            place: Figure(entry.contender, entry.setting, rates[place])
            for place, entry in finalists.items()
            if all(rates[place])
        }

    def _round(self, entry: Entry, children: ExitStack) -> Run:
        arguments = self.workload, _batches(entry), self.seconds
        version = entry.commit.imported if entry.commit else nullcontext

        def in_fresh_process() -> float:
            with version():
                return measure.opening_rate(*arguments)

        if not self.workload.steady:
            return in_fresh_process
        with version():
            return children.enter_context(measure.epochs(*arguments))

    def _time(self, stage: str, entry: Entry, run: Run) -> float:
        """The rate, or zero and a note if the run failed."""
        name = AT + entry.commit.name if entry.commit else entry.contender
        label = f"{name}({describe(entry.setting)})"
        try:
            rate = run()
        except ChildFailed as error:
            rate = 0.0
            if (note := f"{label} failed ({error})") not in self.notes:
                self.notes.append(note)
        print(f"{self.rows[0].name:<22}{stage} {rate:>11,.0f}/s  {label}", file=sys.stderr)
        return rate


def _batches(entry: Entry) -> measure.Batches:
    return partial(CONTENDERS[entry.contender], **entry.setting)
