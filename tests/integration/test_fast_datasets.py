"""`vision.fast` on datasets, under every way of reading them."""

import copy
import functools
import io
import pickle
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    StackDataset,
    Subset,
    default_collate,
)
from torchvision import transforms as v1
from torchvision.datasets import CIFAR10, CIFAR100, MNIST, ImageFolder, VisionDataset
from torchvision.transforms import v2

from aioloader import AioLoader
from aioloader.datasets import ObjectFolder
from aioloader.vision import fast
from aioloader.vision._transform import Fused
from tests.integration.images import MEAN, STD, encode, levels_apart, picture
from tests.support import Numbers, plain

TAIL = [v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
TRAINING = v1.Compose([v1.RandomResizedCrop(16), *TAIL])
SMALL = v1.Compose([v1.RandomCrop(12, 4), *TAIL])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for number in range(12):
        path = root / "abc"[number % 3] / f"{number:02}.jpg"
        path.parent.mkdir(exist_ok=True)
        image = picture((40 + number, 50), number).convert("L" if number == 4 else "RGB")
        path.write_bytes(encode(image, "PNG" if number == 5 else "JPEG"))
    return root


def in_memory(kind=CIFAR10, transform=SMALL, length=12, side=12, **options):
    """torchvision's own class, without its download."""
    dataset = kind.__new__(kind)
    VisionDataset.__init__(dataset, "", transform=transform, **options)
    dataset.data = np.random.default_rng(0).integers(256, size=(length, side, side, 3), dtype="u1")
    dataset.targets = [index % 5 for index in range(length)]
    if kind is MNIST:
        dataset.data = torch.tensor(dataset.data[..., 0])
        dataset.targets = torch.tensor(dataset.targets)
    return dataset


@pytest.fixture(params=["folder", "cifar"])
def stock(request, root):
    return ImageFolder(root, TRAINING) if request.param == "folder" else in_memory()


def load(dataset, batch_size=5, **options):
    return list(AioLoader(dataset, batch_size, shuffle=True, seed=1, **options))


def assert_alike(got, expected):
    assert len(got) == len(expected) > 0
    for (images, labels), (stock_images, stock_labels) in zip(got, expected, strict=True):
        assert type(images) is type(stock_images)
        assert levels_apart(images, stock_images) <= 0.1
        assert plain(labels) == plain(stock_labels)


def finished(sample):
    image, label = sample
    assert (type(image), image.dtype, type(label)) == (torch.Tensor, torch.float32, int)
    return image + torch.rand(1), label


def collate_finished(samples):
    return default_collate([finished(sample) for sample in samples])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 0},
        {"num_workers": 3},
        {"batch_size": None},
        {"collate_fn": collate_finished},
        {"transform": finished},
        {"on_error": "drop", "retries": 1},
        {"isolate_rng": False, "num_workers": 0},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_loader_gives_the_stock_batches(stock, options):
    torch.manual_seed(0)
    expected = load(stock, **options)
    torch.manual_seed(0)
    assert_alike(load(fast(stock), **options), expected)


def test_the_bytes_do_not_depend_on_how_it_is_read(stock):
    dataset = fast(stock)
    images = [
        torch.cat([images for images, _ in load(dataset, **options)])
        for options in ({}, {"batch_size": 1}, {"num_workers": 2}, {"transform": tuple})
    ]
    assert all(torch.equal(each, images[0]) for each in images)


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_dataloader_reads_it(stock, workers):
    def batches(dataset):
        torch.manual_seed(0)
        return list(DataLoader(dataset, 5, shuffle=True, num_workers=workers))

    assert_alike(batches(fast(stock)), batches(stock))


@pytest.mark.parametrize("again", [fast, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_can_be_indexed(stock, again):
    twin = again(fast(stock))
    assert type(twin) is type(fast(stock))
    torch.manual_seed(0)
    expected = [stock[index] for index in (0, 4, -1)]
    torch.manual_seed(0)
    assert_alike([twin[index] for index in (0, 4, -1)], expected)


def test_the_original_is_left_alone(stock):
    before, kind = dict(vars(stock)), type(stock)
    dataset = fast(Subset(stock, [1, 2])).dataset
    assert isinstance(dataset, kind) and dataset.targets is stock.targets
    assert type(stock) is kind and vars(stock) == before


def test_it_reaches_through_subsets_and_concatenations(stock):
    inner = Subset(Subset(stock, np.arange(2, 12)), [7, 1, 3, -1])
    assert_alike(load(fast(inner)), load(inner))
    joined = ConcatDataset([inner, [stock[0]], stock])
    assert_alike(load(fast(joined)), load(joined))
    assert repr(fast(joined).datasets[0].dataset.dataset.transform).startswith("fast(")


def test_attributes_can_be_set_afterwards(stock):
    dataset = fast(stock)
    for each in (dataset, stock):
        each.target_transform = lambda label: label + 10
    assert_alike(load(dataset), load(stock))
    for each in (dataset, stock):
        each.transform = v1.Compose([lambda image: image.resize((5, 5)), v1.ToTensor()])
    assert_alike(load(dataset), load(stock))


def crop_smaller(dataset):
    dataset.transform.transforms[0].size = (8, 8)


def add_a_step(dataset):
    dataset.transform.transforms.insert(0, v1.RandomVerticalFlip(1))


def replace_the_steps(dataset):
    dataset.transform.transforms = [v1.CenterCrop(6), v1.RandomInvert(1), v1.ToTensor()]


def set_other_statistics(dataset):
    dataset.transform.transforms[-1].mean = torch.zeros(3)


def edit_the_statistics(dataset):
    dataset.transform.transforms[-1].std[0] = 1.0


def add_a_hook(dataset):
    dataset.transform.transforms[-1].register_forward_hook(lambda step, inputs, image: -image)


def change_a_copy(dataset):
    copy.copy(dataset.transform).transforms = []


def label_with_text(dataset):
    dataset.targets = list("abcdefghijkl")


@pytest.mark.parametrize(
    "change",
    [
        crop_smaller,
        add_a_step,
        replace_the_steps,
        set_other_statistics,
        edit_the_statistics,
        add_a_hook,
        change_a_copy,
        label_with_text,
    ],
)
def test_a_change_between_epochs_is_followed(stock, change):
    stock = copy.deepcopy(stock)
    normalise = stock.transform.transforms[-1]
    normalise.mean, normalise.std = torch.tensor(MEAN), list(STD)
    dataset = fast(copy.deepcopy(stock))
    assert_alike(load(dataset), load(stock))
    for each in (dataset, stock):
        change(each)
    got, expected = load(dataset, num_workers=2), load(stock)
    assert_alike(got, expected)
    assert type(got[0][1]) is type(expected[0][1])


@pytest.mark.parametrize("library", [v1, v2])
def test_steps_that_do_not_change_are_fused_once(root, library):
    stock = ImageFolder(root, library.Compose([library.RandomResizedCrop(16), *TAIL]))
    dataset = fast(stock)
    with mock.patch.object(Fused, "then", side_effect=AssertionError("fused again")):
        assert_alike(load(dataset, num_workers=2), load(stock))


class Views:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, image):
        return torch.stack([transform(image) for transform in self.transforms])


class Indirect(Dataset):
    """Reaches its transform by way of a method, a closure and a dict."""

    def __init__(self):
        self.transforms, self.label = {"train": TRAINING}, 0
        self.read = self.transformed
        self.labelled = lambda image: (image, self.label)

    def __len__(self):
        return 4

    def transformed(self, image):
        transform = self.transforms["train"]
        return transform(image) if isinstance(transform, v1.Compose) else None

    def __getitem__(self, index):
        return self.labelled(self.read(picture(seed=index)))


def applied(image, transform):
    return transform(image)


HELD = {
    "two views": lambda root: ImageFolder(root, Views(TRAINING, TRAINING)),
    "a partial": lambda root: ImageFolder(root, functools.partial(applied, transform=TRAINING)),
    "indirectly": lambda root: Indirect(),
}


@pytest.mark.parametrize("name", HELD)
def test_it_finds_a_transform_however_it_is_held(root, name):
    stock = HELD[name](root)
    with mock.patch.object(v1.Compose, "__call__", side_effect=AssertionError("the stock steps")):
        got = load(fast(stock))
    with mock.patch.object(Fused, "__call__", side_effect=AssertionError("the original changed")):
        assert_alike(got, load(stock))


def test_a_v2_crop_whose_ratio_is_changed_draws_as_torchvisions_does(root):
    stock = ImageFolder(root, v2.Compose([crop := v2.RandomResizedCrop(16), *TAIL]))
    dataset, crop.ratio = fast(stock), (0.5, 2.0)
    assert_alike(load(dataset), load(stock))


def test_the_copy_is_tied_together_as_the_original_is():
    stock = Indirect()
    first, second = fast(StackDataset(a=Subset(stock, [0]), b=Subset(stock, [1]))).datasets.values()
    first.dataset.label = 7
    assert (first[0][1], second[0][1], stock[0][1]) == (7, 7, 0)


class WithSizes(ImageFolder):
    def __getitem__(self, index):
        image = self.loader(self.samples[index][0])
        return self.transform(image), image.width


def test_a_loader_or_getitem_of_the_users_still_runs(root):
    own_loader = ImageFolder(root, TRAINING, loader=lambda path: picture(seed=len(path)))
    for dataset in (own_loader, WithSizes(root, TRAINING)):
        assert_alike(load(fast(dataset)), load(dataset))


def test_a_first_step_that_decodes_is_still_given_bytes(root):
    steps = v1.Compose([lambda data: Image.open(io.BytesIO(data)).convert("RGB"), TRAINING])
    dataset = ImageFolder(root, steps, loader=lambda path: Path(path).read_bytes())
    assert_alike(load(fast(dataset)), load(dataset))


class Brightens:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, image):
        return image + self.generator.random()


def test_an_unknown_steps_own_generator_still_follows_the_seed(root):
    stock, other = (ImageFolder(root, v1.Compose([TRAINING, Brightens()])) for _ in range(2))
    assert_alike(load(fast(other), num_workers=3), load(stock, num_workers=0))


BY_THE_BATCH = {
    "cifar": lambda: in_memory(),
    "a large batch": lambda: in_memory(
        CIFAR100, v1.Compose([v1.RandomCrop(160, 9), *TAIL]), side=160
    ),
    "evaluation": lambda: in_memory(transform=v1.Compose(TAIL[1:])),
    "v2": lambda: in_memory(
        transform=v2.Compose(
            [
                v2.ToImage(),
                v2.RandomVerticalFlip(),
                v2.RandomCrop((9, 14), (1, 3), padding_mode="reflect"),
                v2.RandomHorizontalFlip(),
                v2.CenterCrop(10),
            ]
        )
    ),
    "mnist": lambda: in_memory(MNIST, v1.ToTensor()),
    "augmented mnist": lambda: in_memory(MNIST, v1.Compose([v1.RandomCrop(12, 2), *TAIL[:2]])),
}


@pytest.mark.parametrize("name", BY_THE_BATCH)
def test_small_images_are_made_a_batch_at_a_time(name):
    dataset = BY_THE_BATCH[name]()
    with mock.patch.object(Fused, "__call__", side_effect=AssertionError("one at a time")):
        got = load(fast(dataset))
    assert_alike(got, load(dataset))
    assert all(images.is_contiguous() for images, _ in got)


@pytest.mark.parametrize(
    "steps", [[v1.Resize(20), *TAIL], [v1.RandomInvert(), *TAIL], [v1.RandomResizedCrop(8), *TAIL]]
)
def test_other_steps_on_small_images_run_one_at_a_time(steps):
    dataset = in_memory(transform=v1.Compose(steps))
    assert_alike(load(fast(dataset)), load(dataset))


def test_a_batch_of_pillow_images_fails_as_before():
    with pytest.raises(TypeError, match="default_collate"):
        load(fast(in_memory(transform=v1.Compose([v1.RandomCrop(8)]))))


def test_a_resumed_pass_draws_the_same(stock):
    first, second = (AioLoader(fast(stock), 4, shuffle=True, seed=1) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert plain(list(second)) == plain(list(batches))


def test_a_bad_index_fails_in_its_place():
    batches = iter(AioLoader(fast(in_memory()), 2, sampler=[0, 1, 2, 99, 4, 5]))
    assert next(batches)[1].tolist() == [0, 1]
    with pytest.raises(IndexError):
        next(batches)
    assert next(batches)[1].tolist() == [4, 0]


@pytest.mark.parametrize("steps", [TRAINING, v1.Compose([v1.RandomInvert(), TRAINING])])
@pytest.mark.parametrize("kept", [0, 200, 900])
def test_a_truncated_file_is_named(tmp_path, steps, kept):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "broken.jpg").write_bytes(encode(picture())[:kept])
    with pytest.raises(OSError, match=r"cannot decode .*broken\.jpg"):
        load(fast(ImageFolder(tmp_path, steps)))


def test_it_decodes_an_object_folders_bytes(root):
    def stock_steps(sample):
        return TRAINING(sample[0]), sample[1]

    expected = load(ImageFolder(root), transform=stock_steps)
    assert_alike(load(ObjectFolder(root), transform=fast(TRAINING)), expected)


class Closes(Dataset):
    def __init__(self):
        self.transform = TRAINING

    def __del__(self):
        pass


def test_a_dataset_that_it_cannot_help_is_refused(root):
    for dataset in (ImageFolder(root), ObjectFolder(root), Numbers(3)):
        with pytest.raises(TypeError, match=r"holds no torchvision Compose.*transform=fast"):
            fast(dataset)
    with pytest.raises(TypeError, match=r"__del__.*fast\(compose\)"):
        fast(Closes())
    with pytest.raises(TypeError, match=r"make the loader from fast\(dataset\)"):
        fast(DataLoader(ImageFolder(root, TRAINING)))


def advice(dataset, **options):
    loader = AioLoader(dataset, 4, num_workers=0, **options)
    list(loader)
    with mock.patch("aioloader._stats.report.verdict", return_value=[*options, "fetch"][0]):
        return loader.stats().advice


def test_stats_suggests_it_where_it_would_help(stock):
    assert "vision.fast(dataset)" in advice(Subset(stock, range(8)))
    assert "vision.fast(compose)" in advice([picture()] * 8, transform=TRAINING)
    assert "vision.fast" not in advice(fast(stock))
    assert "vision.fast" not in advice([picture()] * 8, transform=fast(TRAINING))
    assert "vision.fast" not in advice(stock.targets, transform=v1.Compose([float]))
    assert "vision.fast" not in advice([np.zeros((4, 4))] * 8, transform=v1.ToTensor())
