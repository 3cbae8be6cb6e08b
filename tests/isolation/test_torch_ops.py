"""No random op of torch reaches the global generator."""

import pytest
import torch
import torch.nn.functional as F

from aioloader import AioLoader
from aioloader._rng.torch_draws import _KEY_NAME, RANDOM_OPS
from tests.isolation.tools import Passes, samples
from tests.support import AsyncNumbers, Numbers, plain

aten = torch.ops.aten


def half():
    return torch.full((32,), 0.5)


def out():
    return torch.empty(32)


def attention():
    x = torch.ones(1, 1, 8, 8)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def under_a_mode():
    with Passes():
        return [torch.rand(9), out().uniform_()]


CALLS = {
    "_sample_dirichlet": lambda: torch._sample_dirichlet(half()),
    "_standard_gamma": lambda: torch._standard_gamma(half()),
    "bernoulli": lambda: [torch.bernoulli(half()), torch.bernoulli(half(), out=out())],
    "bernoulli_": lambda: [out().bernoulli_(0.5), out().bernoulli_(half())],
    "binomial": lambda: torch.binomial(half() * 20, half()),
    "cauchy_": lambda: out().cauchy_(),
    "exponential_": lambda: out().exponential_(),
    "geometric_": lambda: out().geometric_(0.5),
    "log_normal_": lambda: out().log_normal_(),
    "multinomial": lambda: [torch.multinomial(half(), 9, again) for again in (True, False)],
    "normal": lambda: [
        torch.normal(*arguments, **extra)
        for arguments in [(half(), 1.0), (0.0, half()), (half(), half()), (0.0, 1.0, (32,))]
        for extra in ({}, {"out": out()})
    ],
    "normal_": lambda: out().normal_(),
    "poisson": lambda: torch.poisson(half()),
    "random_": lambda: [out().random_(), out().random_(9), out().random_(3, 9)],
    "randperm": lambda: torch.randperm(32),
    "rrelu_with_noise": lambda: F.rrelu(-half(), training=True),
    "rrelu_with_noise_": lambda: F.rrelu(-half(), training=True, inplace=True),
    "uniform_": lambda: out().uniform_(),
    # These draw through the ops above.
    "native_dropout": lambda: torch.native_dropout(half(), 0.5, True)[0],
    "factories": lambda: [torch.rand(9), torch.randn(9), torch.randint(99, (9,))],
    "likes": lambda: [
        torch.rand_like(out()),
        torch.randn_like(out()),
        torch.randint_like(out(), 9),
    ],
    "dropouts": lambda: [F.alpha_dropout(half(), 0.5, True), F.dropout1d(half()[:, None])],
    "attention": attention,
    "gumbel": lambda: F.gumbel_softmax(half()),
    "init": lambda: [torch.nn.Linear(4, 4).weight.detach(), torch.nn.init.trunc_normal_(out())],
    "vmap": lambda: torch.vmap(F.dropout, randomness="different")(half()[:, None]),
    "dispatch mode": under_a_mode,
    "default generator": lambda: torch.rand(9, generator=torch.default_generator),
}

NEVER_DRAW_ON_CPU = {
    "_fused_sdp_choice",  # only picks a kernel
    "_scaled_dot_product_flash_attention_for_cpu",  # refuses dropout
}


def seeded_cpu_kernels():
    """Ops with a CPU kernel of their own that are tagged as seeded or take a generator."""
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        if space != "aten" or not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            continue
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        takes_one = any("Generator" in str(argument.type) for argument in op._schema.arguments)
        if takes_one or torch.Tag.nondeterministic_seeded in op.tags:
            yield packet, name, takes_one


def test_every_seeded_op_is_accounted_for():
    samples(Numbers(1))
    kernels = list(seeded_cpu_kernels())
    assert {packet for packet, _, takes_one in kernels if takes_one} == set(RANDOM_OPS)
    for packet, name, takes_one in kernels:
        assert packet in CALLS or packet in NEVER_DRAW_ON_CPU
        assert torch._C._dispatch_has_kernel_for_dispatch_key(name, _KEY_NAME) == takes_one


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_op_draws_from_the_sample_what_it_would_draw_from_the_global_generator(call):
    before = torch.get_rng_state()
    dataset = Numbers(2, lambda _: (torch.initial_seed(), plain(call())))
    got = samples(dataset, seed=1, num_workers=2)
    assert torch.equal(torch.get_rng_state(), before)
    assert got[0][1] != got[1][1]
    for seed, drawn in got:
        torch.manual_seed(seed)
        assert plain(call()) == drawn


def test_a_generator_made_in_the_sample_is_used_as_it_is():
    def read(index):
        return torch.rand(2, generator=torch.Generator().manual_seed(index)).tolist()

    assert samples(Numbers(3, read)) == [read(index) for index in range(3)]


def test_autograd_and_other_devices_work_as_usual():
    def read(_):
        x = torch.ones(64, requires_grad=True)
        y = F.dropout(x)
        y.sum().backward()
        return torch.equal(x.grad, y.detach()), torch.rand(2, device="meta").shape

    assert samples(Numbers(1, read)) == [(True, (2,))]


def normalised(_=None):
    """These ops have a CPU kernel and also a generic one, which rounds differently."""
    x = torch.randn(4, 16, 33, generator=torch.Generator().manual_seed(0))
    return plain([F.layer_norm(x, (33,)), F.group_norm(x, 4)])


async def test_other_ops_run_the_same_kernels_as_outside_the_loader():
    expected = normalised()
    assert samples(Numbers(1, normalised)) == [expected]
    assert [normalised() async for _ in AioLoader(AsyncNumbers(9))] == [expected] * 9


def test_draws_stay_routed_after_one_that_torch_refuses():
    def read(index):
        with pytest.raises(RuntimeError):
            out().uniform_(2, 1)
        return torch.rand(3).tolist()

    usual = samples(Numbers(4, lambda _: torch.rand(3).tolist()), seed=0, num_workers=0)
    assert samples(Numbers(4, read), seed=0, num_workers=0) == usual
