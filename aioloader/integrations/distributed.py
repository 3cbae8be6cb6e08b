"""One checkpoint of a loader for all the ranks of a process group."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from aioloader import AioLoader
from aioloader._checkpoint import all_ranks

__all__ = ["AllRanks"]


class AllRanks:
    """Saves and loads all ranks' positions at once. Every rank must call it together.

    Its state is the same on every rank, so any checkpointer may keep one rank's copy. It loads at
    any world size that the loader allows.

    Args:
        loader: An AioLoader, or what the Accelerate adapter's `prepare` made of one.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        if not isinstance(getattr(loader, "loader", loader), AioLoader):
            raise TypeError(
                f"AllRanks needs an AioLoader, not a {type(loader).__name__}; pass the loader "
                "itself, and not its dataset, its iterator or another library's wrapper"
            )
        self.loader: Any = loader

    def state_dict(self) -> dict[str, Any]:
        """Gather what each rank has been delivered so far. It is a collective."""
        return {"ranks": all_ranks.gathered(all_ranks.own(self.loader.state_dict))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make this rank's next pass go on from `state_dict`. If it is refused, nothing changes."""
        self.loader.load_state_dict(state_dict)
