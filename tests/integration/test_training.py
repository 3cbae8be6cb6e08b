"""Real photographs train a model, from a folder and from an HTTP store."""

import io

import pytest
import skimage.data
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from aioloader import AioLoader
from tests.store import HttpDataset, Store

AUGMENT = transforms.Compose(
    [
        transforms.RandomResizedCrop(16, scale=(0.5, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photographs")
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        (root / name).mkdir()
        photograph = Image.fromarray(getattr(skimage.data, name)()).resize((120, 90))
        for quality in range(60, 92, 2):
            photograph.save(root / name / f"{quality}.jpg", quality=quality)
    return root


class Learner:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 4))
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=0.02)
        self.right = []

    def step(self, images, labels):
        scores = self.model(images)
        self.optimiser.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels).backward()
        self.optimiser.step()
        self.right += (scores.argmax(1) == labels).tolist()

    @property
    def accuracy(self):
        return sum(self.right[-64:]) / 64


def test_an_unchanged_image_folder(folder):
    learner, loader = Learner(), AioLoader(ImageFolder(folder, AUGMENT), batch_size=8, shuffle=True)
    for _ in range(5):
        for batch in loader:
            learner.step(*batch)
    assert learner.accuracy > 0.9


def test_image_batches_equal_dataloaders(folder):
    dataset = ImageFolder(folder, transforms.ToTensor())
    for ours, theirs in zip(AioLoader(dataset, 16), DataLoader(dataset, 16), strict=True):
        assert all(map(torch.equal, ours, theirs))


async def test_an_aiohttp_dataset(folder):
    files = sorted(folder.glob("*/*.jpg"))

    def decode(raw):
        return AUGMENT(Image.open(io.BytesIO(raw[1:]))), raw[0]

    learner = Learner()
    with Store(content=lambda index: bytes([index // 16]) + files[index].read_bytes()) as store:
        async with AioLoader(HttpDataset(store, 64), 8, shuffle=True, transform=decode) as loader:
            for _ in range(5):
                async for batch in loader:
                    learner.step(*batch)
    assert learner.accuracy > 0.9
