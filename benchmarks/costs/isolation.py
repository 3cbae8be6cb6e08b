"""What keeping workers apart adds to a first batch, on datasets that hold something large."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
from torch.utils.data import DataLoader

from aioloader import AioLoader

from ..datasets import Virtual
from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line

ROUNDS = 5
MIB = 2**20
_WORKERS = {"default arguments": {}, "`num_workers=4`": {"num_workers": 4}}
_TEMPLATE = (
    "{% for message in messages %}"
    "<start> {{ message['role'] }} {{ message['content'] }} <end> "
    "{% endfor %}"
)


class Array(Virtual):
    def __init__(self) -> None:
        super().__init__(500_000)
        self.rows = np.ones((self.length, 1000), dtype=np.float32)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.rows[index] * 2


class Cached(Virtual):
    def __init__(self) -> None:
        super().__init__(2_000_000)
        self.cache: list[np.ndarray | None] = [None] * self.length

    def __getitem__(self, index: int) -> np.ndarray:
        if self.cache[index] is None:
            self.cache[index] = np.full(16, index)
        return self.cache[index]


class Chats(Virtual):
    def __init__(self) -> None:
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        super().__init__(10_000)
        words = ["<unk>", "<pad>", *(f"word{number}" for number in range(50_000))]
        backend = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="<pad>", chat_template=_TEMPLATE
        )

    def __getitem__(self, index: int) -> np.ndarray:
        text = " ".join(f"word{index + number}" for number in range(20))
        chat = [{"role": role, "content": text} for role in ("user", "assistant")]
        options = {"padding": "max_length", "truncation": True, "max_length": 64}
        return np.array(self.tokenizer.apply_chat_template(chat, return_dict=False, **options))


_DATASETS = {
    "a 2 GB array": Array,
    "a cache list of two million slots": Cached,
    "a tokenizer with a chat template": Chats,
}


def first_batch(fixtures: Fixtures) -> Iterator[Line]:
    for holding, build in _DATASETS.items():
        yield from in_child(partial(_lines, holding, build))


def _lines(holding: str, build: Callable[[], Any]) -> list[Line]:
    """The dataset is built once, and each loader is the first of a process forked from here."""
    dataset = build()
    plain = statistics.median(in_child(partial(_plain, dataset)) for _ in range(3))
    lines = [Line(f"First batch with {holding}, `DataLoader(num_workers=0)`", f"{plain:.0f} ms")]
    for label, options in _WORKERS.items():
        auto, shared = (
            partial(_first, dataset, **options, isolation=i) for i in ("auto", "shared")
        )
        rounds = np.array([(in_child(auto), in_child(shared)) for _ in range(ROUNDS)])
        (taken, grown), (least_taken, least_grown) = np.median(rounds, axis=0)
        added = rounds[:, 0, 0] - rounds[:, 1, 0]
        lines.append(
            Line(
                f'First batch with {holding} and {label}: as it is, and `isolation="shared"`',
                f"{taken:.0f} and {least_taken:.0f} ms, so {statistics.median(added):+.0f} ms "
                f"({min(added):+.0f} to {max(added):+.0f}); "
                f"memory grew by {grown:.0f} and {least_grown:.0f} MiB",
            )
        )
    return lines


def _first(dataset: Any, **options: Any) -> tuple[float, float]:
    """Milliseconds to the first batch, and the mebibytes of anonymous memory gained by then."""
    before, start = _anonymous(), time.perf_counter()
    with AioLoader(dataset, batch_size=32, **options) as loader:
        batches = iter(loader)
        next(batches)
        return 1000 * (time.perf_counter() - start), (_anonymous() - before) / MIB


def _plain(dataset: Any) -> float:
    start = time.perf_counter()
    next(iter(DataLoader(dataset, batch_size=32)))
    return 1000 * (time.perf_counter() - start)


def _anonymous() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
