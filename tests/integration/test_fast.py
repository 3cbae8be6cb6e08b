"""`vision.fast` against the stock steps, one image at a time."""

import io
import math
import pickle
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

from aioloader import AioLoader
from aioloader.vision import _decoding, _geometry, fast
from aioloader.vision._transform import Fused
from tests.integration.images import MEAN, STD, encode, levels_apart, picture
from tests.support import Numbers, run_script

BICUBIC, NEAREST = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.NEAREST
FLOATS = v2.ToDtype(torch.float32, scale=True)
BOTH = pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])

KNOWN = {
    "v1 training": [
        v1.RandomResizedCrop(24),
        v1.RandomHorizontalFlip(),
        v1.ToTensor(),
        v1.Normalize(MEAN, STD),
    ],
    "v1 evaluation": [v1.Resize(32), v1.CenterCrop(25), v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "v1 bicubic": [v1.RandomResizedCrop((20, 30), interpolation=BICUBIC), v1.PILToTensor()],
    "v1 on tensors": [
        v1.PILToTensor(),
        v1.Resize((30, 40)),
        v1.ConvertImageDtype(torch.float32),
        v1.RandomCrop(20),
        v1.Normalize(torch.tensor(MEAN), 0.5),
    ],
    "v1 nested": [v1.Compose([v1.RandomVerticalFlip(), v1.Resize(30, max_size=35)]), v1.ToTensor()],
    "v1 to Pillow": [v1.RandomResizedCrop(24), v1.RandomHorizontalFlip()],
    "v2 training": [
        v2.ToImage(),
        v2.ToDtype(torch.uint8, scale=True),
        v2.RandomResizedCrop(24),
        v2.RandomHorizontalFlip(0.3),
        FLOATS,
        v2.Normalize(MEAN, STD),
    ],
    "v2 evaluation": [v2.Resize(32), v2.CenterCrop(25), v2.ToImage(), FLOATS, v2.ToPureTensor()],
    "v2 unscaled": [v2.PILToTensor(), v2.RandomCrop(30), v2.ToDtype(torch.float32)],
    "v2 on floats": [v2.ToImage(), FLOATS, v2.RandomResizedCrop(24), v2.Normalize([0.5], [0.5])],
    "crop that never fits": [v2.RandomResizedCrop(24, (0.9, 1), (3, 4)), v2.PILToTensor()],
    "crop that is too tall": [v1.RandomResizedCrop(24, (0.9, 1), (0.2, 0.3)), v1.PILToTensor()],
    "a model's preset": [ResNet50_Weights.DEFAULT.transforms(crop_size=24, resize_size=28)],
}


class Inverts(v1.RandomHorizontalFlip):
    def forward(self, image):
        return ImageOps.invert(image)


def hooked():
    step = v1.CenterCrop(30)
    step.register_forward_hook(lambda module, inputs, output: ImageOps.invert(output))
    return step


PARTLY_KNOWN = {
    "between": [
        v1.RandomResizedCrop(24),
        v1.ColorJitter(0.3, 0.3),
        v1.RandomHorizontalFlip(),
        v1.ToTensor(),
        v1.Normalize(MEAN, STD),
        v1.RandomErasing(),
    ],
    "first": [v2.RandomRotation(30), v2.RandomResizedCrop(24), v2.ToImage(), FLOATS],
    "greyscale": [v1.Grayscale(), v1.Resize(24), v1.ToTensor(), v1.Normalize(0.5, 0.5)],
    "another mode": [lambda image: image.convert("RGBA"), v1.Resize(24), v1.ToTensor()],
    "an array": [np.array, v1.ToTensor(), v1.RandomCrop(20)],
    "a subclass": [Inverts(), v1.ToTensor()],
    "a hook": [hooked(), v1.ToTensor()],
    "nearest": [v1.Resize(24, NEAREST), v1.ToTensor()],
    "no antialiasing": [v2.ToImage(), v2.Resize(12, antialias=False)],
    "padding after normalising": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomCrop(40, 20)],
    "a fill for floats": [v1.ToTensor(), v1.Pad(9, fill=1)],
    "negative padding": [v1.Pad(-3), v1.ToTensor()],
    "doubles": [v2.ToImage(), v2.ToDtype(torch.float64, scale=True), v2.Normalize(MEAN, STD)],
    "normalised twice": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Normalize(0.5, 2)],
    "both versions": [v2.ToImage(), v1.Resize(24), v1.ConvertImageDtype(torch.float32)],
}


def compose(steps):
    return (v2 if isinstance(steps[0], v2.Transform) else v1).Compose(steps)


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def under_a_loader(transform, inputs, **options):
    """With a last draw, which shows that as many were made before it."""
    dataset = Numbers(len(inputs), lambda index: (transform(inputs[index]), torch.rand(1).item()))
    return list(AioLoader(dataset, None, seed=3, collate_fn=tuple, num_workers=0, **options))


def directly(transform, inputs):
    torch.manual_seed(3)
    return [(transform(each), torch.rand(1).item()) for each in inputs]


def assert_alike(got, expected, levels=0.5):
    for (image, drawn), (stock, stock_drawn) in zip(got, expected, strict=True):
        assert type(image) is type(stock)
        assert drawn == stock_drawn
        assert levels_apart(image, stock) <= levels


@pytest.fixture(params=["simplejpeg", "Pillow"] if sys.version_info < (3, 13) else ["Pillow"])
def decoder(request, monkeypatch):
    """Those that the extra installs."""
    if request.param == "Pillow":
        monkeypatch.setattr(_decoding, "_simplejpeg", None)
    else:
        assert _decoding._simplejpeg is not None


@pytest.mark.parametrize("run", [under_a_loader, directly])
@pytest.mark.parametrize("name", [*KNOWN, *PARTLY_KNOWN])
def test_it_gives_what_the_stock_steps_give(name, run):
    stock = compose((KNOWN | PARTLY_KNOWN)[name])
    files = [encode(picture(size, n)) for n, size in enumerate([(64, 48), (45, 71), (50, 50)] * 4)]
    images = [opened(data) for data in files]
    expected = run(stock, images)
    assert_alike(run(fast(stock), files), expected)
    assert_alike(run(fast(stock), images), expected)


@pytest.mark.parametrize("name", KNOWN)
def test_the_usual_steps_become_one(name):
    assert [type(part) for part in fast(compose(KNOWN[name]))._plan.parts] == [Fused]


lengths = st.integers(1, 14)
paddings = st.integers(0, 3) | st.sampled_from([(2,), (1, 3), [0, 1, 2, 3]])
modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
fills = st.sampled_from([0, 200, (1, 2, 3)])
exact_steps = st.one_of(
    st.tuples(
        st.just("RandomCrop"), st.tuples(lengths, lengths), paddings, st.just(True), fills, modes
    ),
    st.tuples(st.just("CenterCrop"), st.tuples(lengths, lengths)),
    st.tuples(st.just("Pad"), paddings, fills, modes),
    st.tuples(st.sampled_from(["RandomHorizontalFlip", "RandomVerticalFlip"])),
)


@BOTH
@settings(max_examples=120)
@given(st.tuples(lengths, lengths), st.lists(exact_steps, max_size=3))
def test_crops_pads_and_flips_are_exact(library, size, steps):
    steps = [getattr(library, name)(*arguments) for name, *arguments in steps]
    stock, images = library.Compose([*steps, library.PILToTensor()]), [picture(size)] * 3
    assert_alike(directly(fast(stock), images), directly(stock, images), levels=0)


@BOTH
@settings(max_examples=60)
@given(st.tuples(lengths, lengths), lengths | st.tuples(lengths, lengths), st.sampled_from("LR"))
def test_resizes_agree_at_any_size(library, size, target, mode):
    steps = [library.RandomHorizontalFlip(), library.RandomVerticalFlip(), library.Resize(target)]
    stock, images = library.Compose(steps), [picture(size).convert(mode.replace("R", "RGB"))] * 4
    assert_alike(directly(fast(stock), images), directly(stock, images), levels=1)


@pytest.mark.parametrize("isolate_rng", [True, False])
def test_random_resized_crops_are_torchvisions_own(isolate_rng):
    step, image = v1.RandomResizedCrop(8), torch.empty(1, 3000, 4000)
    (ours,) = fast(v1.Compose([step]))._plan.parts[0].geometry

    def crops(draw):
        torch.manual_seed(0)
        return under_a_loader(draw, range(1500), isolate_rng=isolate_rng)

    theirs = crops(lambda _: step.get_params(image, step.scale, step.ratio))
    assert crops(lambda _: ours._crop(3000, 4000)) == theirs


def test_a_side_that_is_almost_a_tie_rounds_as_in_torchvision():
    for log_ratio in torch.linspace(-0.28, 0.28, 200):
        ratio = log_ratio[None].exp().item()
        area = 100.5**2 / math.sqrt(ratio * math.exp(log_ratio.item()))
        expected = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        assert _geometry._sides(area, log_ratio.item()) == expected


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(picture(), exif=exif)


ODD_FILES = {
    "usual": lambda: encode(picture((61, 47))),
    "greyscale": lambda: encode(picture().convert("L")),
    "CMYK": lambda: encode(picture().convert("CMYK")),
    "progressive": lambda: encode(picture(), progressive=True),
    "4:4:4": lambda: encode(picture(), subsampling=0),
    "4:2:2": lambda: encode(picture(), subsampling=1),
    "stored as RGB": lambda: encode(picture(), keep_rgb=True),
    "rotated": rotated,
    "with a tail": lambda: encode(picture()) + b"more",
    "with stray bytes": lambda: encode(picture()).replace(b"\xff\xda", b"\0\0\xff\xda", 1),
    "one pixel": lambda: encode(picture((1, 1))),
    "two frames": lambda: encode(picture(), "MPO", save_all=True, append_images=[picture((9, 9))]),
    "PNG": lambda: encode(picture(), "PNG"),
    "PNG with alpha": lambda: encode(picture().convert("RGBA"), "PNG"),
    "palette": lambda: encode(picture().convert("P"), "GIF"),
    "WebP": lambda: encode(picture(), "WEBP"),
}


@pytest.mark.parametrize("name", ODD_FILES)
def test_odd_files_give_pillows_pixels(name, decoder):
    data, stock = ODD_FILES[name](), v1.Compose([v1.PILToTensor()])
    assert torch.equal(fast(stock)(data), stock(opened(data)))


def test_a_later_step_still_sees_the_exif_data(decoder):
    stock = v1.Compose([v1.Resize(24), ImageOps.exif_transpose, v1.ToTensor()])
    assert fast(stock)(rotated()).shape == stock(opened(rotated())).shape == (3, 32, 24)


@pytest.mark.parametrize("kept", [0, 2, 100, 0.7, -20])
@pytest.mark.parametrize("size", [(64, 48), (1000, 600)])
def test_a_truncated_file_is_an_error(size, kept, decoder):
    data = encode(picture(size, grain=0))
    data = data[: kept if type(kept) is int else int(kept * len(data))]
    with pytest.raises(OSError, match=f"cannot decode an image of {len(data):,} bytes"):
        fast(v1.Compose([v1.Resize(24)]))(data)


def test_pillow_can_be_told_to_accept_truncated_files(decoder, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data, stock = encode(picture())[:-300], v1.Compose([v1.PILToTensor()])
    assert torch.equal(fast(stock)(data), stock(opened(data)))


def test_pillows_limit_on_pixels_applies(decoder, monkeypatch):
    data, transform = encode(picture((64, 48))), fast(v1.ToTensor())
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    with pytest.warns(Image.DecompressionBombWarning):
        transform(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError, match="cannot decode"):
        transform(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert transform(data).shape == (3, 48, 64)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("name", ["v1 training", "v1 evaluation", "v1 bicubic"])
def test_a_large_jpeg_is_decoded_at_a_reduced_scale(name, mode, decoder, monkeypatch):
    stock, data = compose(KNOWN[name]), encode(picture((1003, 701), grain=0).convert(mode))
    expected = directly(stock, [opened(data)] * 4)
    resize, widths = Image.Image.resize, []
    monkeypatch.setattr(
        Image.Image, "resize", lambda i, *a: widths.append(i.width) or resize(i, *a)
    )
    assert_alike(directly(fast(stock), [data] * 4), expected, levels=2)
    assert len(widths) == 4 and max(widths) <= 502


def test_fine_detail_is_decoded_in_full(decoder):
    stripes = np.indices((800, 800)).sum(0) % 12 < 6
    data = encode(Image.fromarray(stripes).convert("RGB"), quality=20)
    stock = v1.Compose([v1.RandomCrop(790), v1.Resize(190), v1.ToTensor()])
    assert_alike(directly(fast(stock), [data] * 2), directly(stock, [opened(data)] * 2), 0.1)


@BOTH
@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_label_is_passed_around_the_steps(library, kind):
    steps = [library.Resize((8, 9)), lambda image: image.convert("L"), library.PILToTensor()]
    image, label = fast(library.Compose(steps))((kind(encode(picture())), 7))
    assert (image.shape, label) == ((1, 8, 9), 7)


def test_v2_still_takes_an_image_and_a_label():
    known = KNOWN["v2 training"]
    for steps, label in ((known, 7), ([*known, v2.Lambda(lambda x: x + 1, int)], 8)):
        transform = fast(v2.Compose(steps))
        for image, got in (transform(picture(), 7), transform((picture(), 7))):
            assert (image.shape, got) == ((3, 24, 24), label)


def test_a_mask_moves_with_its_image():
    stock = v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.ToImage()])
    data, mask = encode(picture((64, 48))), tv_tensors.Mask(torch.arange(48 * 64).view(48, 64))
    ((expected, _),) = directly(lambda image: stock(image, mask), [opened(data)])
    for got, _ in [directly(lambda x: fast(stock)(x, mask), [x])[0] for x in (data, opened(data))]:
        assert all(map(torch.equal, got, expected))
        assert type(got[1]) is tv_tensors.Mask


def test_a_tensor_takes_the_stock_steps():
    stock, tensors = compose(KNOWN["v2 training"]), [v1.PILToTensor()(picture())] * 3
    assert_alike(directly(fast(stock), tensors), directly(stock, tensors), levels=0)


def test_the_default_dtype_is_followed():
    torch.set_default_dtype(torch.float64)
    try:
        assert fast(compose(KNOWN["v1 training"]))(encode(picture())).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@BOTH
def test_a_crop_larger_than_the_image_is_refused(library):
    with pytest.raises(ValueError, match=r"larger than the image.*pad_if_needed"):
        fast(library.Compose([library.RandomCrop(60), library.PILToTensor()]))(picture((64, 48)))


def test_three_means_do_not_fit_a_greyscale_image():
    with pytest.raises(RuntimeError, match="shape"):
        fast(compose(KNOWN["v1 training"]))(picture().convert("L"))


def test_it_can_be_pickled_and_made_fast_again():
    transform, files = fast(compose(KNOWN["v2 training"])), [encode(picture())] * 3
    assert fast(transform) is transform
    assert repr(transform).startswith("fast(Compose(")
    twin = pickle.loads(pickle.dumps(transform))
    assert_alike(directly(twin, files), directly(transform, files), levels=0)


@pytest.mark.parametrize("wrong", [None, [v1.ToTensor()], "folder", len, v1.Compose])
def test_anything_else_is_refused(wrong):
    with pytest.raises(TypeError, match="put the steps in a plain Compose"):
        fast(wrong)


def test_the_deprecated_v2_conversion_is_known():
    with warnings.catch_warnings(action="ignore"):
        stock = v2.Compose([v2.ToTensor()])
    assert torch.equal(fast(stock)(encode(picture(), "PNG")), stock(picture()))


def test_without_torchvision_the_error_names_the_extra(tmp_path):
    source = """
import sys
sys.modules["PIL"] = sys.modules["torchvision"] = None
try:
    import aioloader.vision
except ModuleNotFoundError as error:
    print(error)
"""
    assert "[vision] extra" in run_script(source, tmp_path)[0]
