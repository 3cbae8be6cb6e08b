"""Where `_pass/run.py` finds this message."""

from aioloader._plan.cursor import readers_differ as readers_differ
