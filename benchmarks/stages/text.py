"""Tokenising, shuffling and packing text, against Hugging Face datasets' `map` recipe."""

import os
import re
import sysconfig
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from aioloader import AioLoader, Pack, Shuffle

from ..fixtures import Fixtures
from ..isolate import ChildFailed, in_child
from ..lines import Line
from ..measure import kept
from ..results import describe
from . import fastest, versus

TOKENIZER = "openai-community/gpt2"
CHARACTERS = 2_500_000
BLOCK, BATCH_SIZE, WINDOW = 1024, 8, 1000

Tokenize = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes a row or a batch of rows."""


def text(fixtures: Fixtures) -> Iterator[Line]:
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    try:
        # The parent never calls it: its pool of threads would not survive a fork.
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=CHARACTERS)
    except OSError as error:
        raise ChildFailed(f"{TOKENIZER} could not be loaded ({type(error).__name__})") from error

    def tokenize(rows: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer(rows["text"], return_attention_mask=False)["input_ids"]}

    documents = {"text": _documents()}
    total = in_child(lambda: sum(map(len, tokenize(documents)["input_ids"])))
    rate = partial(_rate, partial(datasets.Dataset.from_dict, documents), tokenize, total)
    cores = len(os.sched_getaffinity(0))
    recipes = [
        *(("streaming", _streaming, {"num_workers": n}) for n in sorted({0, 1, cores})),
        *(("map-style", _mapped, {"num_proc": n, "num_workers": 0}) for n in (None, cores)),
        ("map-style", _mapped, {"num_proc": None, "num_workers": cores}),
    ]
    peers = {
        f"{form}, `{describe(setting)}`": partial(rate, partial(recipe, **setting))
        for form, recipe, setting in recipes
    }
    best = fastest(peers)
    yield Line(
        f"`transform=[tokenize, Shuffle({WINDOW}), Pack({BLOCK})]` and datasets' `map` ({best}), "
        f"{total:,} tokens in {len(documents['text']):,} documents",
        versus(partial(rate, _aioloader), peers[best], "tokens"),
    )


def _documents() -> list[str]:
    """The standard library's source, cut before each class, function and method."""
    documents: list[str] = []
    room = CHARACTERS
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text("utf-8")
        documents += filter(None, re.split(r"\n\n(?= *(?:class|def) )", source))
        if (room := room - len(source)) <= 0:
            break
    return documents


def _rate(
    build: Callable[[], Any], tokenize: Tokenize, total: int, loader: Callable[..., Iterator[Any]]
) -> float:
    dataset, tokens = build(), 0
    start = time.perf_counter()
    for batch in kept(loader(dataset, tokenize)):
        if (ids := batch["input_ids"]).shape[1:] != (BLOCK,):
            raise AssertionError(f"a batch of shape {ids.shape}")
        tokens += ids.numel()
        elapsed = time.perf_counter() - start
    if not 0.95 * total <= tokens <= total:  # The recipe drops a remainder with each `map` batch.
        raise AssertionError(f"{tokens:,} tokens delivered of {total:,}")
    return tokens / elapsed


def _aioloader(dataset: Any, tokenize: Tokenize) -> Iterator[Any]:
    yield from AioLoader(dataset, BATCH_SIZE, transform=[tokenize, Shuffle(WINDOW), Pack(BLOCK)])


def _group_texts(rows: dict[str, Any]) -> dict[str, Any]:
    ids = list(chain.from_iterable(rows["input_ids"]))
    return {"input_ids": [ids[at : at + BLOCK] for at in range(0, len(ids) - BLOCK + 1, BLOCK)]}


def _streaming(dataset: Any, tokenize: Tokenize, num_workers: int) -> Iterator[Any]:
    blocks = (
        dataset.to_iterable_dataset(num_shards=max(1, num_workers))
        .map(tokenize, batched=True, remove_columns="text")
        .map(_group_texts, batched=True)
        .shuffle(seed=0, buffer_size=WINDOW)
    )
    yield from _dataloader(blocks, num_workers, collate_fn=_stack)


def _stack(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """On a mapped stream, `with_format("torch")` makes a tensor of each token, which is slow."""
    return {"input_ids": torch.from_numpy(np.array([row["input_ids"] for row in rows]))}


def _mapped(
    dataset: Any, tokenize: Tokenize, num_proc: int | None, num_workers: int
) -> Iterator[Any]:
    """Given fingerprints, `map` does not hash the tokenizer, which a long run would not notice."""
    options = {"batched": True, "num_proc": num_proc, "keep_in_memory": True}
    tokens = dataset.map(tokenize, remove_columns="text", new_fingerprint="tokens", **options)
    blocks = tokens.map(_group_texts, new_fingerprint="blocks", **options)
    yield from _dataloader(blocks.with_format("torch"), num_workers, shuffle=True)


def _dataloader(blocks: Any, num_workers: int, **options: Any) -> DataLoader:
    if num_workers:
        options["multiprocessing_context"] = "fork"
        warnings.filterwarnings("ignore", "This DataLoader will create")
    return DataLoader(blocks, BATCH_SIZE, num_workers=num_workers, **options)
