import warnings

import pytest
import torch

from tests.integration.patching import both
from tests.isolation.tools import forks
from tests.support import plain

with warnings.catch_warnings(action="ignore"):  # it uses torch.jit.script as it is imported
    from torch_geometric import loader as loaders
    from torch_geometric.data import Data, TemporalData
    from torch_geometric.sampler import BaseSampler, SamplerOutput

pytestmark = forks
NODES = 12


def ring(nodes):
    numbers = torch.arange(nodes)
    return Data(numbers.float()[:, None], torch.stack([numbers, numbers.roll(-1)]))


class Successors(BaseSampler):
    """The library's own neighbour sampler needs a compiled extension."""

    def sample_from_nodes(self, seeds):
        count, nodes = len(seeds.node), torch.cat([seeds.node, (seeds.node + 1) % NODES])
        rows = torch.arange(count)
        return SamplerOutput(nodes, rows, rows + count, seeds.node, metadata=(seeds.input_id, None))

    def sample_from_edges(self, seeds, neg_sampling=None):
        raise NotImplementedError

    @property
    def edge_permutation(self):
        return None


def nodes(per_worker, **settings):
    return loaders.NodeLoader(ring(NODES), Successors(), filter_per_worker=per_worker, **settings)


def events(**settings):
    numbers = torch.arange(NODES)
    data = TemporalData(src=numbers, dst=numbers.flip(0), t=numbers)
    return loaders.TemporalDataLoader(data, **settings)


LOADERS = {
    "graphs": lambda **s: loaders.DataLoader([ring(n) for n in range(2, 14)], batch_size=4, **s),
    "nodes": lambda **s: nodes(True, batch_size=4, **s),
    "nodes, wrapped iterator": lambda **s: nodes(False, batch_size=4, **s),
    "partitions": lambda **s: loaders.RandomNodeLoader(ring(NODES), 3, **s),
    "events": lambda **s: events(batch_size=4, **s),
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_batches_are_the_same_over_epochs(name, persistent):
    def read():
        loader = LOADERS[name](shuffle=True, num_workers=2, persistent_workers=persistent)
        batches = [batch for _ in range(2) for batch in loader]
        assert len(batches) == 6
        loader._iterator = None  # left to the collector, each worker process takes 5 s to end
        return [(type(batch).__name__, plain(batch.to_dict())) for batch in batches]

    ours, stock = both(read)
    assert ours == stock
