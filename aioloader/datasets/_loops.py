"""What requests need of an event loop: clients that end with it, and threads that can be left."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from aioloader._runners.pool import Thread

T = TypeVar("T")

Maker = Callable[[], AsyncGenerator[T, None]]

_kept: dict[tuple[asyncio.AbstractEventLoop, Hashable], tuple[Any, object]] = {}


async def for_this_loop(make: Maker[T]) -> T:
    """The running loop's one value from `make`, which must reach its `yield` without waiting.

    A loop closes its async generators when it ends, and that cleans the value up.
    """
    key = asyncio.get_running_loop(), make

    async def keep() -> AsyncGenerator[T, None]:
        try:
            async for value in make():
                yield value
        finally:
            del _kept[key]

    if key not in _kept:
        keeper = keep()
        _kept[key] = await anext(keeper), keeper
    value: T = _kept[key][0]
    return value


async def on_thread(function: Callable[..., T], *args: Any) -> T:
    """Unlike with `asyncio.to_thread`, a call that is stuck does not keep Python from exiting."""
    future: Future[T] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

    thread = Thread("request", call)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        thread.give_up()
        raise
