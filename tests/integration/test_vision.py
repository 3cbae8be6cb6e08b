"""torchvision's transforms get a stand-in for `torch`, which must change nothing but speed."""

import contextlib
import sys
from unittest import mock

import cloudpickle
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from aioloader._rng import single_draws
from aioloader._rng import torchvision_draws as vision
from tests.integration.test_augmentation import PIPELINES, digests
from tests.isolation.tools import Passes, samples
from tests.support import Numbers, plain, run_script

IMAGE = torch.arange(3 * 32 * 32.0).reshape(3, 32, 32) / 3072
BOTH = pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])


def usual(library):
    return library.Compose([library.RandomResizedCrop(8), library.RandomHorizontalFlip()])


@contextlib.contextmanager
def through_the_kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vision, "adapt", lambda modules: None)
        for name, module in sys.modules.copy().items():
            if name.startswith("torchvision.") and "torch" in vars(module):
                patch.setattr(module, "torch", torch)
        yield


@contextlib.contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@BOTH
def test_the_usual_draws_enter_no_kernel(library):
    samples(range(1))  # the first pass in a process makes a test draw
    with mock.patch.object(single_draws, "_address", wraps=single_draws._address) as entered:
        samples([IMAGE] * 8, transform=usual(library))
        assert not entered.called
        with through_the_kernels():
            samples([IMAGE] * 8, transform=usual(library))
        assert entered.called


@pytest.mark.parametrize("name", ["v1", "v2", "v2 detection"])
def test_the_draws_are_the_kernels_own(name):
    def run():
        dataset = Numbers(40, PIPELINES[name]())
        dataset.adapted = [v2.RandomZoomOut(), v2.RandomPhotometricDistort()]
        return digests(samples(dataset, seed=0, num_workers=2))

    with through_the_kernels():
        expected = run()
    assert run() == expected


@BOTH
@pytest.mark.parametrize("mode", [doubles, Passes, torch.inference_mode, torch.device("cpu")])
@pytest.mark.filterwarnings("ignore:aioloader. torch.set_default_dtype")
def test_they_are_under_a_mode_too(library, mode):
    class Reads(Numbers):
        steps = None

        def __getitem__(self, index):
            with mode() if callable(mode) else mode:
                return self.steps(IMAGE)

    dataset = Reads(8)
    dataset.steps = usual(library)
    with through_the_kernels():
        expected = plain(samples(dataset, seed=0, num_workers=1))
    assert plain(samples(dataset, seed=0, num_workers=1)) == expected


@BOTH
def test_seeding_in_a_sample_gives_torchs_own_draws(library):
    steps = usual(library)

    def read(index):
        torch.manual_seed(index)
        return steps(IMAGE)

    dataset = Numbers(8, read)
    dataset.steps = steps
    assert plain(samples(dataset)) == plain([read(index) for index in range(8)])


def test_each_draw_is_a_tensor_of_its_own():
    def read(_):
        drawn = [vision._stand_in().rand(1) for _ in range(50)]
        return drawn, [number.item() for number in drawn]

    kept = samples(Numbers(40, read), num_workers=8)
    assert all(torch.cat(drawn).tolist() == values for drawn, values in kept)
    assert len({number.data_ptr() for drawn, _ in kept for number in drawn}) == 2000


def test_the_stand_in_follows_later_changes_to_torch():
    module = vision._stand_in()
    assert module.exp is module.exp is torch.exp
    with mock.patch("torch.exp") as exp, mock.patch("torch.rand", return_value=7):
        assert (module.exp, module.rand(1)) == (exp, 7)


def test_a_lambda_from_an_adapted_module_still_pickles():
    samples([IMAGE], transform=v2.RandAugment())
    magnitudes, _ = v2.RandAugment._AUGMENTATION_SPACE["Rotate"]
    assert magnitudes.__globals__["torch"] is vision._stand_in()
    assert torch.equal(
        cloudpickle.loads(cloudpickle.dumps(magnitudes))(3, 8, 8), magnitudes(3, 8, 8)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.rand(1, dtype=torch.float64),
        lambda t: t.rand(1, 1),
        lambda t: t.rand(2),
        lambda t: t.rand(1, generator=torch.Generator().manual_seed(0)),
        lambda t: t.randint(2**40, (1,)),
        lambda t: t.randint(-3, 3, size=()),
        lambda t: t.randint(2, 9, (1,), dtype=torch.uint8),
        lambda t: t.randint(low=2, high=9, size=(1,)),
        lambda t: t.randint(torch.tensor(9), (3,)),
        lambda t: t.randint(3, 3, (1,)),
        lambda t: t.empty(1).uniform_(),
        lambda t: t.empty(1).uniform_(to=5),
        lambda t: t.empty(1).uniform_(2, 2),
        lambda t: t.empty(1).uniform_(2, 1),
        lambda t: t.empty(1).uniform_(torch.tensor(1.0), 2).uniform_(3, 4),
        lambda t: t.empty(2).uniform_(1, 2),
        lambda t: torch.vmap(lambda x: x + t.rand(1), randomness="different")(torch.ones(3)),
        lambda t: torch.func.grad(lambda x: (x * t.rand(1)).sum())(torch.ones(1)),
    ],
)
def test_other_calls_give_what_torch_gives(call):
    def outcome(module):
        try:
            return plain(samples(Numbers(2, lambda _: call(module)), seed=0))
        except RuntimeError as error:
            return str(error)

    assert outcome(vision._stand_in()) == outcome(torch)


def test_scripted_and_compiled_transforms_are_as_before(tmp_path):
    _, err = run_script(
        """
        import pickle, torch
        from torchvision import transforms as v1
        from torchvision.transforms import v2
        from tests.isolation.tools import samples

        image = torch.rand(3, 32, 32)
        graphs = []

        def make(library):
            steps = library.RandomResizedCrop(8), library.RandomHorizontalFlip()
            return torch.nn.Sequential(*steps, library.GaussianBlur(3))

        def backend(graph, inputs):
            graphs.append([node.target for node in graph.graph.nodes if node.op[:4] == "call"])
            return graph

        def forms(library):
            torch.compiler.reset()
            yield pickle.loads(pickle.dumps(make(library)))
            yield torch.jit.script(make(library))
            yield torch.compile(make(library), backend=backend)

        def outside():
            graphs.clear()
            torch.manual_seed(0)
            drawn = [form(image).tolist() for t in (v1, v2) for form in forms(t) for _ in range(2)]
            return drawn, graphs.copy()

        before = outside()
        for library in (v1, v2):
            samples([image], transform=make(library))
        assert v1.transforms.torch is not torch
        assert outside() == before

        for form in forms(v1):
            read = lambda _: form(image).tolist()
            first, again = (samples(range(3), transform=read, seed=0, num_workers=1) for _ in "ab")
            assert first == again and first[0] != first[1]
        """,
        tmp_path,
    )
    assert "aioloader/_rng" not in err
