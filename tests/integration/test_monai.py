import pytest
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor, decollate_batch
from monai.utils import set_determinism

from tests.integration.patching import both
from tests.isolation.tools import forks
from tests.support import plain

pytestmark = forks


@pytest.fixture(autouse=True)
def restore_determinism():
    yield
    set_determinism(None)


def records():
    images = torch.arange(8 * 36.0).view(8, 1, 6, 6)
    return [{"image": MetaTensor(image), "number": n} for n, image in enumerate(images)]


def augmentation():
    return transforms.Compose(
        [
            transforms.SpatialPadd("image", (8, 8)),
            transforms.RandFlipd("image", prob=0.5, spatial_axis=0),
            transforms.RandRotate90d("image", prob=0.8),
        ]
    )


def cached(data, transform):
    return CacheDataset(data, transform, num_workers=1, progress=False)


@pytest.mark.parametrize("kind", [Dataset, cached])
def test_without_workers_the_bytes_are_the_same(kind):
    def read():
        set_determinism(1)
        loader = DataLoader(kind(records(), augmentation()), batch_size=2, shuffle=True)
        return [plain(batch["image"]) for _ in range(2) for batch in loader]

    ours, stock = both(read)
    assert ours == stock


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Dataset, cached])
def test_workers_give_the_same_bytes_and_leave_the_cache_alone(kind, persistent):
    def read():
        set_determinism(1)
        dataset = kind(records(), augmentation())
        loader = DataLoader(dataset, 2, batch_size=2, shuffle=True, persistent_workers=persistent)
        samples = [s for _ in range(4) for batch in loader for s in decollate_batch(batch)]
        assert len({str(sample["image"].tolist()) for sample in samples}) > 16
        return [
            (
                s["number"],
                s["image"].tolist(),
                type(s["image"]),
                len(s["image"].applied_operations),
            )
            for s in samples
        ]

    ours, stock = both(read)
    assert ours == stock


@pytest.mark.parametrize("kind", [Dataset, cached])
def test_invertd_undoes_what_the_workers_did(kind):
    def read():
        transform = augmentation()
        invert = transforms.Invertd("prediction", transform, orig_keys="image")
        restored = []
        for batch in DataLoader(kind(records(), transform), 2, batch_size=2):
            batch["prediction"] = batch["image"].clone()
            restored += [invert(each)["prediction"].tolist() for each in decollate_batch(batch)]
        return restored

    ours, stock = both(read)
    assert ours == stock == [record["image"].tolist() for record in records()]
