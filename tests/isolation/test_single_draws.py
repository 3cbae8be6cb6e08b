"""Single uniform numbers take a shortcut past torch's generator."""

from functools import partial

import numpy as np
import pytest
import torch

from aioloader import AioLoader
from tests.isolation.tools import Passes, forks, samples, stock
from tests.support import Numbers, plain


def chi_square(values, cells):
    counts = np.bincount(values, minlength=cells)
    assert len(counts) == cells
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum()


def several(_=None):
    return [
        torch.rand(1).item(),
        torch.empty(()).uniform_(-2, 3).item(),
        torch.randint(9, ()).item(),
    ]


def test_they_are_uniform_and_independent_within_and_between_samples():
    def read(_):
        fractions = [torch.rand(1).item(), (torch.empty(1).uniform_(-2, 3).item() + 2) / 5]
        return [int(6 * x) for x in fractions] + [torch.randint(-2, 4, (1,)).item() + 2]

    drawn = np.array(samples(Numbers(6000, read), seed=0, batch_size=500))
    # 300 is passed once in 10,000 times at 215 degrees of freedom.
    assert chi_square(drawn @ [36, 6, 1], 216) < 300
    for column in drawn.T:
        assert chi_square(column.reshape(-1, 3) @ [36, 6, 1], 216) < 300


def test_they_repeat_at_any_worker_count_and_leave_the_trainer_alone():
    before = torch.get_rng_state()
    runs = [samples(Numbers(40, several), seed=3, num_workers=n, batch_size=n + 1) for n in (0, 4)]
    assert runs[0] == runs[1] != samples(Numbers(40, several), seed=4)
    assert len({tuple(sample) for sample in runs[0]}) == 40
    assert torch.equal(torch.get_rng_state(), before)


def test_the_upper_bound_is_never_drawn():
    dataset = Numbers(50, lambda _: torch.empty(1).uniform_(1, 1 + 2**-23).item())
    assert set(samples(dataset)) == {1}


def test_seeding_and_saved_states_govern_later_draws():
    def read(index):
        several()
        state, first = torch.get_rng_state(), several()
        torch.set_rng_state(state)
        assert several() == first
        torch.manual_seed(index)
        return several()

    assert samples(Numbers(3, read)) == [read(index) for index in range(3)]


def test_saving_and_restoring_is_invisible():
    """`torch.compile` does it in whichever sample happens to come first."""

    def read(_, forked):
        drawn = several()
        if forked:
            with torch.random.fork_rng(devices=[]):
                several(), torch.rand(2), torch.initial_seed(), torch.manual_seed(1), several()
        return drawn + several() + torch.rand(2).tolist()

    runs = [samples(Numbers(3, partial(read, forked=f)), seed=0) for f in (False, True)]
    assert runs[0] == runs[1]


def test_a_saved_state_works_in_another_stage_and_in_a_plain_generator():
    def read(_):
        return torch.get_rng_state(), several(), torch.rand(2).tolist()

    def redo(sample):
        torch.set_rng_state(sample[0].clone())
        own = torch.Generator().set_state(sample[0])
        return (several(), torch.rand(2, generator=own).tolist()) == sample[1:]

    assert samples(Numbers(3, read), transform=redo) == [True] * 3


@forks
def test_a_stream_draws_what_it_would_in_a_worker_process():
    class Draws(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(several, range(4))

    torch.manual_seed(0)
    expected = stock(Draws(), batch_size=None, num_workers=1)
    torch.manual_seed(0)
    assert plain(list(AioLoader(Draws(), batch_size=None, num_workers=1))) == expected


@pytest.mark.parametrize("mode", [Passes, torch.inference_mode, lambda: torch.device("cpu")])
def test_a_mode_does_not_change_them(mode):
    def read(_):
        with mode():
            return several()

    assert samples(Numbers(3, read), seed=0) == samples(Numbers(3, several), seed=0)


def test_only_the_element_of_a_view_is_written():
    def read(_):
        row = torch.zeros(3)
        row[1].uniform_(5, 6)
        return row.floor().tolist()

    assert samples(Numbers(1, read)) == [[0, 5, 0]]


def test_other_tensors_and_generators_are_left_to_torch():
    def read(_):
        each = torch.vmap(lambda x: x.uniform_(), randomness="different")(torch.zeros(9, 1))
        own = torch.rand(1, generator=torch.Generator().manual_seed(0))
        return len(each.unique()), own.item(), torch.rand(1, device="meta").shape

    assert samples(Numbers(1, read)) == [read(0)]


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.empty(1).uniform_(2, 1),
        lambda: torch.empty(1).uniform_(0, 1e39),
        lambda: torch.empty(1, requires_grad=True).uniform_(),
        lambda: torch.randint(3, 3, (1,)),
        lambda: torch.randint(300, (1,), dtype=torch.uint8),
    ],
)
def test_errors_are_torchs_own(call):
    with pytest.raises(RuntimeError) as outside:
        call()
    with pytest.raises(RuntimeError) as inside:
        samples(Numbers(1, lambda _: call()))
    assert str(inside.value) == str(outside.value)
