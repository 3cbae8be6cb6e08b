"""What Lightning does with a loader's checkpoint, which only its call stack shows."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

STATE_LEFT_OUT = (
    "Lightning does not restore a loader from a checkpoint saved at the end of an epoch, so this "
    "one starts as in epoch 0. Before fit(), call loader.load_state_dict(checkpoint['loops']"
    "['fit_loop']['state_dict']['combined_loader'][0])"
)


def holds_a_batch() -> bool:
    """Whether the caller is Lightning, saving a checkpoint before it has trained on that batch.

    It holds one back from a loader that has no length, to know which is the last.
    """
    return bool(getattr(_of_caller("on_save_checkpoint", "_data_fetcher"), "batches", None))


def ranks_saving() -> int:
    """How many ranks are saving a checkpoint together, if the caller is Lightning. Otherwise 0.

    `Trainer.save_checkpoint` ends in a barrier, but a rank that has raised may save alone.
    """
    if _of_caller("on_exception", "save_on_exception") is not None:
        return 0
    if _of_caller("on_save_checkpoint", "_combined_loader") is None:
        return 0
    return int(_of_caller("save_checkpoint", "world_size") or 0)


def reads_ahead_of(loader: object) -> bool:
    """Whether the caller is in a Lightning loop that holds the batch after its current one."""
    for fetcher in _of_callers(("run", "advance"), "_data_fetcher"):
        combined = getattr(fetcher, "_combined_loader", None)
        if any(each is loader for each in getattr(combined, "flattened", ())):
            return bool(getattr(fetcher, "batches", None))
    return False


def leaves_state_out() -> bool:
    """Whether the caller is Lightning, resuming without the loader state in its checkpoint."""
    return bool(_of_caller("setup_data", "_combined_loader_states_to_load"))


def _of_caller(method: str, attribute: str) -> Any:
    return next(_of_callers((method,), attribute), None)


def _of_callers(methods: tuple[str, ...], attribute: str) -> Iterator[Any]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in methods:
            value = getattr(frame.f_locals.get("self"), attribute, None)
            if value is not None:
                yield value
        frame = frame.f_back
