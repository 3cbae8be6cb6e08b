"""Datasets as tutorials write them: in memory, with a few small library calls for each sample."""

import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from .datasets import Virtual

Pair = tuple[Any, Any]


def cifar() -> Callable[[int], Dataset]:
    """torchvision's own class, over random pixels in place of the download."""
    from torchvision import transforms
    from torchvision.datasets import CIFAR10, VisionDataset

    def build(length: int) -> Dataset:
        augment = [
            transforms.RandomCrop(32, 4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
        ]
        dataset = CIFAR10.__new__(CIFAR10)
        VisionDataset.__init__(dataset, "", transform=transforms.Compose(augment))
        dataset.data = np.random.default_rng(0).integers(256, size=(length, 32, 32, 3), dtype="u1")
        dataset.targets = [index % 10 for index in range(length)]
        return dataset

    return build


class Windows(Virtual):
    """Forecasting: 96 steps of a series, scaled by their mean and deviation, and the next 24."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.series = torch.randn(length + 120, 7)

    def __getitem__(self, index: int) -> Pair:
        past, future = self.series[index : index + 96], self.series[index + 96 : index + 120]
        mean, deviation = past.mean(0), past.std(0)
        return (past - mean) / deviation, (future - mean) / deviation


class Frame(Virtual):
    def __init__(self, frame: Any) -> None:
        super().__init__(len(frame))
        self.frame = frame

    def __getitem__(self, index: int) -> Pair:
        row = torch.tensor(self.frame.iloc[index].to_numpy(), dtype=torch.float32)
        return row[:-1], row[-1]


def frame() -> Callable[[int], Frame]:
    from pandas import DataFrame

    columns = [f"column{number}" for number in range(21)]
    return lambda rows: Frame(DataFrame(np.random.default_rng(0).random((rows, 21)), None, columns))


class Jittered(Virtual):
    """Sensor readings, scaled at random and given noise."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.readings = np.random.default_rng(0).random((length, 64), dtype=np.float32)

    def __getitem__(self, index: int) -> Pair:
        x = self.readings[index] * np.random.uniform(0.8, 1.2) + np.random.normal(0, 0.01, 64)
        return np.clip(x - x.mean(), -1, 1).astype(np.float32), index % 10


class Audio(Virtual):
    """The log-power spectrogram, in 64 bands, of a random second of a 16 kHz recording."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.clips = torch.randint(-(2**15), 2**15, (64, 32_000), dtype=torch.int16)
        self.window, self.bands = torch.hann_window(400), torch.rand(64, 201)

    def __getitem__(self, index: int) -> Pair:
        start = int(torch.randint(16_000, ()))
        wave = self.clips[index % 64, start : start + 16_000] / 2**15
        power = torch.stft(wave, 400, 160, window=self.window, return_complex=True).abs().square()
        return (self.bands @ power + 1e-6).log(), index % 35


class Text(Virtual):
    """Reviews of 20 to 200 words, split by a regular expression and looked up in a vocabulary."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        draw = np.random.default_rng(0)
        self.vocabulary = {f"word{number}": number for number in range(1, 20_000)}
        self.reviews = [
            " ".join(f"Word{number}," for number in draw.zipf(1.3, draw.integers(20, 200)))
            for _ in range(512)
        ]

    def __getitem__(self, index: int) -> Pair:
        words = re.findall(r"\w+", self.reviews[index % 512].lower())
        return torch.tensor([self.vocabulary.get(word, 0) for word in words]), index % 2


def pad(samples: list[Pair]) -> Pair:
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Masked(Virtual):
    """BERT's masking: a draw for each of 96 tokens, and more for the 15% that are chosen."""

    MASK, VOCABULARY = 103, 30_000

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.sentences = np.random.default_rng(0).integers(self.VOCABULARY, size=(512, 96)).tolist()

    def __getitem__(self, index: int) -> Pair:
        tokens = list(self.sentences[index % 512])
        labels = [-100] * len(tokens)
        for at, token in enumerate(tokens):
            if random.random() < 0.15:
                labels[at] = token
                if (choice := random.random()) < 0.8:
                    tokens[at] = self.MASK
                elif choice < 0.9:
                    tokens[at] = random.randrange(self.VOCABULARY)
        return torch.tensor(tokens), torch.tensor(labels)


class Graphs(Virtual):
    """Molecule-sized graphs, with a tenth of the edges dropped and the degree as a feature."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        sizes = torch.randint(10, 50, (512,)).tolist()
        self.graphs = [(torch.randn(n, 9), torch.randint(n, (2, 2 * n))) for n in sizes]

    def __getitem__(self, index: int) -> Pair:
        nodes, edges = self.graphs[index % 512]
        edges = edges[:, torch.rand(edges.shape[1]) > 0.1]
        degree = torch.bincount(edges[0], minlength=len(nodes))
        return (torch.cat([nodes, degree[:, None]], 1), edges), index % 2


def join(samples: list[Pair]) -> Pair:
    """One graph of many parts, as graph libraries batch them."""
    graphs, labels = zip(*samples, strict=True)
    nodes, edges = zip(*graphs, strict=True)
    starts = np.cumsum([0, *map(len, nodes[:-1])]).tolist()
    shifted = [each + start for each, start in zip(edges, starts, strict=True)]
    return (torch.cat(nodes), torch.cat(shifted, 1)), torch.tensor(labels)
