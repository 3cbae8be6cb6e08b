"""Run 1,000 epochs and 10 million samples; fail if memory, threads or descriptors grow."""

import argparse
import asyncio
import logging
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any

import psutil

from aioloader import AioLoader

from . import publish

LENGTH = 12_000
BATCH_SIZE = 100
BAD_EVERY = 1_000
# What each may gain between the early and the late part of the run.
ALLOWANCE = {"RSS, MiB": 10, "threads": 0, "descriptors": 0}


def _sample(index: int) -> tuple[int, float]:
    return index, index / 2


class Flaky:
    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> tuple[int, float]:
        if index % BAD_EVERY == 0:
            raise OSError(f"sample {index} is damaged")
        return _sample(index)


class AsyncFlaky(Flaky):
    async def __getitem__(self, index: int) -> tuple[int, float]:
        await asyncio.sleep(0)
        return super().__getitem__(index)


class Stream:
    def __iter__(self) -> Iterator[tuple[int, float]]:
        return map(_sample, range(LENGTH))


class AsyncStream:
    async def __aiter__(self) -> AsyncIterator[tuple[int, float]]:
        for index in range(LENGTH):
            yield _sample(index)


def _loader(kind: int) -> AioLoader:
    dataset = (Flaky, AsyncFlaky, Stream, AsyncStream)[kind]()
    options = {"shuffle": True, "on_error": "replace"} if isinstance(dataset, Flaky) else {}
    return AioLoader(dataset, batch_size=BATCH_SIZE, **options)


def _size(batch: Any) -> int:
    if len(batch[0]) != BATCH_SIZE:
        raise AssertionError(f"a batch of {len(batch[0])} samples, not {BATCH_SIZE}")
    return BATCH_SIZE


def _consume(loader: AioLoader, stop_at: int | None) -> int:
    delivered = 0
    for batch in loader:
        delivered += _size(batch)
        if delivered == stop_at:
            break
    return delivered


async def _consume_async(loader: AioLoader, stop_at: int | None) -> int:
    delivered = 0
    async for batch in loader:
        delivered += _size(batch)
        if delivered == stop_at:
            break
    return delivered


def _epochs() -> Iterator[int]:
    """Run an epoch and give its sample count. The periods are coprime, so every mix occurs."""
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        kept = [stack.enter_context(_loader(kind)) for kind in range(4)]
        for epoch in count():
            # One loader in seven is new, and is dropped without being closed.
            loader = _loader(epoch % 4) if epoch % 7 == 0 else kept[epoch % 4]
            stop_at = LENGTH // 4 if epoch % 5 == 0 else None
            if epoch % 3 == 0:
                delivered = runner.run(_consume_async(loader, stop_at))
            else:
                delivered = _consume(loader, stop_at)
            if delivered != (stop_at or LENGTH):
                raise AssertionError(f"epoch {epoch} delivered {delivered} samples")
            del loader
            yield delivered


def _usage(process: psutil.Process) -> dict[str, float]:
    values = (process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())
    return dict(zip(ALLOWANCE, values, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--epochs", type=int, default=1000, help="at least 20 (1000)")
    parser.add_argument("--write", action="store_true", help="update the table in docs/")
    args = parser.parse_args()
    if args.epochs < 20:
        parser.error("--epochs must be at least 20")
    if args.write:
        publish.require_section("soak")
    logging.getLogger("aioloader").setLevel(logging.ERROR)  # Each replacement is logged.

    process, start = psutil.Process(), time.perf_counter()
    samples, history = 0, []
    for epoch, delivered in zip(range(1, args.epochs + 1), _epochs(), strict=False):
        samples += delivered
        history.append(_usage(process))
        if epoch % 100 == 0:
            print(f"epoch {epoch}: {samples:,} samples, {history[-1]}", file=sys.stderr)

    tenth = args.epochs // 10
    lines, grew = [], False
    for name, allowance in ALLOWANCE.items():
        # Pools are resized while running, so a single reading would say little.
        early = [usage[name] for usage in history[tenth : 2 * tenth]]
        late = [usage[name] for usage in history[-tenth:]]
        flat = statistics.median(late) <= max(early) + allowance
        grew |= not flat
        spans = (f"{statistics.median(v):,.0f} (at most {max(v):,.0f})" for v in (early, late))
        lines.append([name, *spans, "flat" if flat else "**grew**"])
    header = ["", f"epochs {tenth + 1} to {2 * tenth}", f"last {tenth} epochs", "result"]
    text = (
        f"{publish.table(header, lines)}\n\n"
        f"Medians of a reading after each epoch. {args.epochs:,} epochs and {samples:,} samples in "
        f"{time.perf_counter() - start:.0f} s, over sync and async datasets and streams, with "
        f"`for` and `async for`. One epoch in five is broken off, and one map-style sample in "
        f"{BAD_EVERY:,} fails and is replaced. {publish.environment()}."
    )
    print(text)
    if args.write:
        publish.write_section("soak", text)
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
