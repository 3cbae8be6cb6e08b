"""What the loader adds to, and takes from, exceptions raised by other code."""

import asyncio
import os
import sys
import warnings
from types import FrameType

BUGS = (AssertionError, TypeError, NameError, AttributeError, ImportError, MemoryError)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WRONG_LOOP_SIGNS = (
    "different loop",
    "different event loop",
    "Event loop is closed",
    "should be used inside a task",
)
_WRONG_LOOP_NOTE = (
    "aioloader: a client made on one event loop seems to be used on another. Create it in the "
    "dataset's `async def __aenter__` and close it in `__aexit__`, which run on the loop that "
    "fetches; or iterate with `async for` and event_loop='auto' on the loop that made it."
)


def warn(message: str) -> None:
    """Issue a RuntimeWarning that points at the first caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"aioloader: {message}", RuntimeWarning, stacklevel=level)


def on_wrong_loop(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(s in str(error) for s in _WRONG_LOOP_SIGNS)


def annotated(error: BaseException, where: str) -> BaseException:
    """Return `error` ready for the consumer, with a note that says `where` it was raised."""
    if isinstance(error, StopIteration | StopAsyncIteration | asyncio.CancelledError):
        # Raised as they are, these would end the consumer's loop or task in silence.
        cause, error = error, RuntimeError(f"{type(error).__name__} was raised {where}")
        error.__cause__ = cause
    notes = [f"aioloader: raised {where}"]
    if on_wrong_loop(error):
        notes.append(_WRONG_LOOP_NOTE)
    # An exception object may be raised many times; only the newest place applies.
    theirs = [n for n in getattr(error, "__notes__", ()) if not n.startswith("aioloader: raised")]
    vars(error)["__notes__"] = theirs + [note for note in notes if note not in theirs]
    return error


def drop_frames(error: BaseException) -> None:
    """Remove the tracebacks of `error` and of all it is chained to, and so their locals."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            error.__traceback__ = None
            linked = (error.__cause__, error.__context__, *error.args)
            pending += [other for other in linked if isinstance(other, BaseException)]
            if isinstance(error, BaseExceptionGroup):
                pending += error.exceptions
