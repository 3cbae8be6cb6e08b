"""A loader's progress at one moment. `_checkpoint.formats` has its stored forms."""

from dataclasses import dataclass
from typing import Any

from aioloader._plan.cursor import Cursor


@dataclass(frozen=True, slots=True)
class Checkpoint:
    length: int | None
    seed: int | None
    epoch: int
    """The epoch that `cursor` is in or, without one, the next to begin."""
    base_seed: int | None
    generators: list[Any]
    sampler_state: Any
    cursor: Cursor | None
    apart: bool = False
    dataset_epoch: int | None = None
    """What the loader last told the dataset."""
    dataset_state: Any = None
    carried: tuple[Any, ...] = ()
    """The states of persistent workers' copies, between passes."""
    files: int | None = None
    """The identity of a sharded dataset."""
