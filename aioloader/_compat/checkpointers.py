"""Tells from the call stack whether torch.distributed.checkpoint is asking for a state."""

import sys
from collections.abc import Collection
from types import FrameType

_PACKAGE = "torch.distributed.checkpoint."


def keys_being_loaded() -> Collection[str] | None:
    """The keys in the checkpoint, if the caller is `dcp.load`, which wants a state to fill in."""
    frame = _frame_in("state_dict_loader")
    reader = frame and frame.f_locals.get("storage_reader")
    return None if reader is None else reader.read_metadata().state_dict_metadata.keys()


def dcp_is_saving() -> bool:
    return _frame_in("state_dict_saver") is not None


def _frame_in(module: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _PACKAGE + module:
        frame = frame.f_back
    return frame
