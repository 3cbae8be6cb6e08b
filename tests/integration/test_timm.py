import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import FastCollateMixup, ImageDataset, create_loader

from tests.integration.patching import both
from tests.isolation.tools import forks
from tests.support import plain

# timm's reader leaves each file for the collector to close.
pytestmark = [forks, pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")]
CLASSES = 12


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Each image is a class of its own, so the labels show the order."""
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number in range(CLASSES):
        (folder / f"{number:02}").mkdir()
        pixels = random.integers(256, size=(24, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}" / "image.png")

    def make(**settings):
        settings = {"num_workers": 2, "device": torch.device("cpu"), **settings}
        return create_loader(ImageDataset(str(folder)), (3, 16, 16), 4, **settings)

    return make


@pytest.mark.parametrize("settings", [{}, {"is_training": True, "num_workers": 0, "re_prob": 0.5}])
def test_evaluation_and_training_without_workers_give_the_same_bytes(make, settings):
    def read():
        loader = make(**settings)
        return plain([list(loader), list(loader), torch.rand(())])

    ours, stock = both(read)
    assert ours == stock


@pytest.mark.parametrize("multi_epochs", [False, True])
def test_training_gives_the_same_bytes_and_keeps_the_trainers_draws(make, multi_epochs):
    def read():
        loader = make(
            is_training=True, auto_augment="rand-m9", use_multi_epochs_loader=multi_epochs
        )
        steps = [(x, y, torch.rand(())) for _ in range(3) for x, y in loader]
        distinct = len({image.numpy().tobytes() for x, _, _ in steps for image in x})
        return plain(steps), distinct

    ours, stock = both(read)
    assert ours == stock and ours[1] == 3 * CLASSES


def test_mixup_can_be_switched_off_between_epochs(make):
    def read():
        mixup = FastCollateMixup(mixup_alpha=50.0, label_smoothing=0.0, num_classes=CLASSES)
        loader = make(is_training=True, collate_fn=mixup, persistent_workers=True)
        mixed = [(y > 0).sum(1).tolist() for _, y in loader]
        loader.mixup_enabled = False
        return mixed, [y.tolist() for _, y in loader]

    ours, stock = both(read)
    assert ours == stock
    assert ours[0] == [[2] * 4] * 3
    assert {value for batch in ours[1] for row in batch for value in row} == {0, 1}
