"""Stock augmentations give the same bytes at any worker count and batch size."""

import pickle

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import get_worker_info
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from aioloader import AioLoader
from aioloader._util.tree import fingerprints
from tests.isolation.tools import global_states, samples
from tests.support import Numbers, Stream, plain

COUNT = 16
PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


def on_images(t):
    return [
        t.RandomResizedCrop(24),
        t.RandomHorizontalFlip(),
        t.ColorJitter(0.4, 0.4, 0.4, 0.1),
        t.RandomAffine(20, (0.1, 0.1)),
        t.RandomPerspective(),
        t.RandomApply([t.GaussianBlur(3)]),
        t.RandomChoice([t.RandAugment(), t.TrivialAugmentWide(), t.AutoAugment(), t.AugMix()]),
        t.RandomOrder([t.RandomGrayscale(), t.RandomRotation(30)]),
        t.ElasticTransform(sigma=2.0),
    ]


class Torchvision:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, _):
        return self.steps(Image.fromarray(PIXELS))


class Albumentations:
    def __init__(self, **settings):
        self.steps = A.Compose(
            [
                A.RandomResizedCrop((24, 24)),
                A.HorizontalFlip(),
                A.OneOf([A.GaussNoise(), A.MotionBlur(), A.ISONoise()], p=1),
                A.SomeOf([A.ColorJitter(), A.CoarseDropout(), A.RandomGamma()], 2),
                A.Affine(rotate=(-20, 20)),
                A.ElasticTransform(),
            ],
            **settings,
        )

    def __call__(self, _):
        return self.steps(image=PIXELS.copy(), mask=PIXELS[..., 0].copy())


def detection():
    steps = v2.Compose([v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop()])
    image = tv_tensors.Image(torch.from_numpy(PIXELS).permute(2, 0, 1))
    boxes = tv_tensors.BoundingBoxes([[4, 4, 28, 28]], format="XYXY", canvas_size=(32, 32))
    return lambda _: steps(image, boxes)


def on_tensors():
    return [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.GaussianNoise(), v2.RandomErasing()]


PIPELINES = {
    "v1": lambda: Torchvision(v1.Compose([*on_images(v1), v1.ToTensor(), v1.RandomErasing()])),
    "v2": lambda: Torchvision(v2.Compose([*on_images(v2), *on_tensors()])),
    "v2 detection": detection,
    "albumentations": Albumentations,
    "albumentations seeded": lambda: Albumentations(seed=137),
}


def digests(values):
    return [tuple(fingerprints(value)) for value in values]


@pytest.mark.parametrize("stage", ["fetch", "transform"])
@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
def test_same_bytes_at_any_worker_count_and_batch_size(make, stage):
    def run(pipeline, workers, size, seed=1):
        read, transform = (pipeline, None) if stage == "fetch" else (None, pipeline)
        settings = {"num_workers": workers, "batch_size": size, "transform": transform}
        return digests(samples(Numbers(COUNT, read), seed=seed, **settings))

    before, reused = global_states(), make()
    expected = run(reused, 0, 4)
    assert len(set(expected)) > COUNT // 2
    for workers, size in [(1, 1), (2, 3), (16, 1), (None, 16)]:
        assert run(make(), workers, size) == expected
    assert run(reused, 16, 2) == expected != run(reused, 2, 2, seed=2)
    assert global_states() == before


def test_an_image_folder_with_mixup(tmp_path):
    for index in range(COUNT):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.fromarray(np.roll(PIXELS, index)).save(tmp_path / f"{index % 2}/{index}.jpg")
    dataset = ImageFolder(tmp_path, v2.Compose([v2.RandomCrop(8), *on_tensors()]))
    mix = v2.RandomChoice([v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)])

    def run(workers):
        def collate(batch):
            return mix(*torch.utils.data.default_collate(batch))

        loader = AioLoader(dataset, 4, True, num_workers=workers, collate_fn=collate, seed=1)
        return plain(list(loader)), plain(list(loader))

    first, second = run(0)
    assert first != second
    assert run(2) == run(16) == (first, second)


def test_a_seeded_pipeline_is_unchanged_outside_the_loader():
    used, untouched = Albumentations(seed=137), Albumentations(seed=137)
    samples(Numbers(4, used), num_workers=2)
    copies = pickle.loads(pickle.dumps([used, untouched]))
    assert digests([used(0), used(0)]) == digests([untouched(0), untouched(0)])
    assert digests([copies[0](0)]) == digests([copies[1](0)])


@pytest.mark.parametrize("make", [PIPELINES["v2"], PIPELINES["albumentations seeded"]])
def test_a_stream_is_reproducible_at_one_worker_count(make):
    class Sharded(Stream):
        def __iter__(self):
            return ((get_worker_info().id, self.read(index)) for index in range(4))

    runs = [digests(samples(Sharded(4, make()), seed=1, num_workers=3)) for _ in range(2)]
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 12
