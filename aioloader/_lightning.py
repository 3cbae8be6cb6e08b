"""Lightning holds one batch back from a loader that has no length, to know which is the last."""

import sys
from types import FrameType


def holds_a_batch() -> bool:
    """Whether the caller is Lightning, saving a checkpoint before it has trained on that batch."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "on_save_checkpoint":
            fetcher = getattr(frame.f_locals.get("self"), "_data_fetcher", None)
            if fetcher is not None:
                return bool(getattr(fetcher, "batches", None))
        frame = frame.f_back
    return False
