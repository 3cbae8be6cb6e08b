"""torch.compile and torch.jit.script work as before once the loader has patched the libraries."""

import pytest

from tests.support import run_script

SCRIPT = """
    import asyncio, random, sys
    from random import uniform

    import numpy as np
    import torch
    from torch.utils.data import get_worker_info

    from aioloader import AioLoader
    from tests.isolation.tools import samples, seed_all
    from tests.support import AsyncNumbers, Numbers

    def with_random(x):
        return x + random.random() + random.randint(1, 1000) + random.uniform(1, 2)

    def with_name(x):
        return x + uniform(1, 2)

    def with_numpy(x):
        return x + torch.from_numpy(np.random.rand(4)) + torch.from_numpy(np.random.randn(4))

    def with_torch(x):
        x = x + torch.rand(1) + torch.randint(9, (1,))
        return torch.nn.functional.dropout(x + torch.rand(4)) + torch.randn_like(x)

    def with_seeding(x):
        torch.manual_seed(3)
        return x + torch.rand(4)

    def with_states(x):
        state = torch.get_rng_state()
        first = torch.rand(4)
        torch.set_rng_state(state)
        random.seed(1), np.random.seed(1)
        return x + first + torch.rand(4) + random.random() + (get_worker_info() is None)

    WHOLE = [with_random, with_name, with_numpy, with_torch]

    def outcomes(function):
        seed_all(0)
        return [function(torch.ones(4)).tolist() for _ in range(3)]

    def everything():
        found = {}
        for function in [*WHOLE, with_seeding, with_states]:
            for backend in ("eager", "aot_eager"):
                torch.compiler.reset()
                compiled = torch.compile(function, backend=backend, fullgraph=function in WHOLE)
                found[function.__name__, backend] = outcomes(compiled)
        for function in (with_torch, with_seeding):
            found[function.__name__, "script"] = outcomes(torch.jit.script(function))
        return found

    def in_a_loader(function):
        dataset = Numbers(6, lambda _: tuple(function(torch.ones(4)).tolist()))
        runs = [samples(dataset, seed=1, num_workers=n) for n in (1, 0, 3)]
        assert runs[0] == runs[1] == runs[2], (function, runs)
        assert len(set(runs[0])) == 6, (function, runs)

    if sys.argv[1] == "loader first":
        samples(Numbers(1))
        assert "torch._dynamo" not in sys.modules
        print(everything())
    else:
        before = everything()
        print(before)
        torch.compiler.reset()
        early = [torch.compile(f, backend="eager", fullgraph=True) for f in WHOLE]
        drawn = [outcomes(function) for function in early]
        samples(Numbers(1))
        assert [outcomes(function) for function in early] == drawn
        assert everything() == before

    torch.compiler.reset()
    for function in WHOLE:
        in_a_loader(torch.compile(function, backend="eager", fullgraph=True))
    in_a_loader(torch.compile(with_torch, backend="aot_eager", fullgraph=True))
    in_a_loader(torch.jit.script(with_torch))

    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))

    async def train():
        # The trainer's thread is also the one that fetches here.
        step = torch.compile(branches, backend="aot_eager", fullgraph=True)
        async for batch in AioLoader(AsyncNumbers(9), sampler=range(1, 9)):
            assert step(batch) == branches(batch) == batch + 1
        assert batch == 8

    asyncio.run(train())
"""


@pytest.fixture(scope="module")
def unpatched(tmp_path_factory):
    """What compiled functions give before any patch. The script checks them again afterwards."""
    return run_script(SCRIPT, tmp_path_factory.mktemp("compile"), "compiler first")


def test_compiler_used_before_the_loader(unpatched):
    out, err = unpatched
    assert "('with_numpy', 'aot_eager')" in out
    assert "aioloader:" not in err


def test_compiler_first_used_after_the_loader(unpatched, tmp_path):
    out, err = run_script(SCRIPT, tmp_path, "loader first")
    assert out == unpatched[0]
    assert "aioloader:" not in err


def test_a_graph_break_does_not_expose_the_routing_to_the_compiler(tmp_path):
    _, err = run_script(
        """
        import random, numpy as np, torch
        from aioloader import rng
        from tests.isolation.tools import samples

        def breaks(index):
            drawn = []
            for _ in range(3):
                if torch.rand(1) < 0.5:
                    drawn += [torch.empty(1).uniform_(1, 2).item(), *torch.randn(2).tolist()]
                state = torch.get_rng_state()
                drawn += [torch.randint(9, (1,)).item(), random.random(), rng().random()]
                drawn.append(float(np.random.rand()))
                torch.set_rng_state(state)
            return drawn

        forms = breaks, torch.compile(breaks, backend="eager")
        plain, compiled = (samples(range(12), transform=f, seed=0, num_workers=1) for f in forms)
        assert compiled == plain
        """,
        tmp_path,
    )
    assert "aioloader/_rng" not in err
