"""Stand-ins for the search for the best width, whose real choices depend on timing."""

import itertools

from aioloader._pass.queues import Queues
from aioloader._tuning.width import UNLIMITED, WidthSearch


class Script(WidthSearch):
    """Takes the next of `widths` at each batch, round and round."""

    def __init__(self, *widths):
        super().__init__(width=widths[0])
        self.widths = itertools.cycle(widths)

    def wanted(self):
        return 1, 0.0

    def observe(self, stretch, bounds):
        self.width = next(self.widths)


FLAPPING = (0, 0, 2, 0, 1, UNLIMITED, 0)


def follow(monkeypatch, *widths):
    search = Queues.search
    monkeypatch.setattr(Queues, "search", lambda self: search(self) and Script(*widths))
