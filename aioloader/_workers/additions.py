"""What one worker has added to memos and counters, until that is passed on to the originals."""

from typing import Any

from aioloader._workers.memos import Memos
from aioloader._workers.views import View


class Additions:
    def __init__(self, memos: Memos | None) -> None:
        self._memos = memos
        self.stored: dict[int, View] = {}
        """By id, the views that this job has stored something in."""
        self._tallies: list[tuple[Any, Any, Any]] = []
        """Each has a counter, what it held at first, and the worker's copy."""

    def note_stored(self, view: View) -> None:
        self.stored[id(view)] = view

    def note_counter(self, counter: Any, before: Any, own: Any) -> None:
        self._tallies.append((counter, before, own))

    def publish(self, allowed: bool) -> None:
        """End the job. If `allowed`, other workers get the entries that it has added to memos."""
        views, self.stored = list(self.stored.values()), {}
        found = [view._entries() for view in views]
        allowed = allowed and None not in found
        if allowed and self._memos is not None:
            self._memos.publish(entry for entries in found for entry in entries or ())
        for view in views:
            view._end_job(allowed)

    def hand_in_counts(self, views: list[View], allowed: bool) -> None:
        """If `allowed`, add what has been counted since the last call to the originals."""
        counting = [view for view in views if view._counts and view._copy is None]
        tallies = self._tallies + [(view._source, {}, view._own) for view in counting]
        for counter, before, own in tallies:
            if allowed and self._memos is not None:
                self._memos.add(counter, before, own)
            before.update(own)
        for view in counting:
            view._own.clear()
