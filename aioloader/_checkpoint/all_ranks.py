"""States that hold every process's own, for checkpointers that would keep only one rank's.

Such a state has the processes' states in a tuple under `"ranks"`, or each in a tuple of its own
under `"aioloader_process_N"`. torch.distributed.checkpoint stores a tuple whole. It takes a dict
apart, and then loads only the keys that a fresh loader's state has.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

from aioloader._checkpoint.elastic import shared_out
from aioloader._checkpoint.formats import Stored, decode
from aioloader._checkpoint.named_parts import with_these_parts
from aioloader._compat import checkpointers, lightning
from aioloader._pass.spec import Spec
from aioloader._plan.checkpoint import Checkpoint
from aioloader._plan.libraries import in_process_group
from aioloader._plan.sampling import Sampling

_PROCESS = re.compile(r"(?:^|\.)aioloader_process_(\d+)$")
_nested = ContextVar("nested", default=False)


def process() -> tuple[int, int]:
    """This process's rank and the world size, whatever share of the data it reads."""
    return (dist.get_rank(), dist.get_world_size()) if in_process_group() else (0, 1)


def own(save: Callable[[], Stored]) -> Stored:
    """What `save` gives where no loader that it asks looks at who is calling."""
    before = _nested.set(True)
    try:
        return save()
    finally:
        _nested.reset(before)


def gathered(state: Stored) -> tuple[Stored, ...]:
    """Every process's `state`. It is a collective."""
    states = [state] * process()[1]
    if len(states) > 1:
        dist.all_gather_object(states, state)
    return tuple(states)


def for_caller(save: Callable[[], Stored]) -> Stored:
    """This process's state, in the form that the checkpointer that asks for it can restore."""
    state, (rank, world) = own(save), process()
    if _nested.get():
        return state
    if world > 1 and lightning.ranks_saving() == world:
        return state | {"ranks": gathered(state)}
    if checkpointers.dcp_is_saving():
        return {f"aioloader_process_{rank}": (state,)}
    # A checkpoint with no such keys was saved as a plain dict.
    found = map(_PROCESS.search, checkpointers.keys_being_loaded() or ())
    return {f"aioloader_process_{match[1]}": (state,) for match in found if match} or state


def states_in(state: Any) -> Sequence[Any] | None:
    """The processes' states in order, if `state` holds several."""
    if not isinstance(state, Mapping):
        return None
    if isinstance(ranks := state.get("ranks"), list | tuple) and ranks:
        return ranks
    found = {int(match[1]): state[key] for key in state if (match := _PROCESS.match(str(key)))}
    return [found[number][0] for number in sorted(found)] or None


def chosen(given: Any, spec: Spec) -> Checkpoint:
    """The checkpoint to go on from, given one state, all processes' in one, or a list by rank."""
    found: Checkpoint | list[Checkpoint]
    if isinstance(given, list | tuple) and spec.shape.sharded:
        found = [decode(state) for state in given]
    elif stored := states_in(given):
        found = _relevant([decode(state) for state in stored], spec.sampling)
    else:
        found = decode(given)
    if isinstance(found, Checkpoint):
        return with_these_parts(found, spec)
    return shared_out([with_these_parts(state, spec) for state in found], spec)


def _relevant(states: Sequence[Checkpoint], sampling: Sampling) -> Checkpoint | list[Checkpoint]:
    """Of all processes' states: the one to go on from, or a list to share out, one for each rank.

    Processes that hold parts of one model replica have read the same share.
    """
    places = [state.cursor and (state.cursor.rank, state.cursor.world) for state in states]
    world = max((place[1] for place in places if place), default=len(states))
    if sampling.catalog is not None and (sampling.split or (any(places) and world > 1)):
        if None in places:
            return list(states[:: max(1, len(states) // world)])
        return list(dict(zip(places, states, strict=True)).values())
    mine, wanted = process()[0] % len(states), (sampling.rank, sampling.world)
    if places[mine] not in (None, wanted) and wanted in places:
        mine = places.index(wanted)
    return states[mine]
