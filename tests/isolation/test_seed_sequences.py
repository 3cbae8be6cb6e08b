"""Seeds that are made for a whole chunk equal those that are made one by one."""

import pickle

import numpy as np

from aioloader._rng.seed_sequences import prepare
from aioloader._util.seeds import derive, derive_each


def test_derived_seeds_are_the_same():
    positions = [0, 1, 7, 10**12]
    expected = [derive(5, position, "rng", "100%d/é") for position in positions]
    assert derive_each(5, positions, "rng", "100%d/é") == expected


def test_a_prepared_sequence_is_numpys():
    def uses(seed):
        generator = np.random.Generator(np.random.PCG64(seed))
        copy = pickle.loads(pickle.dumps(generator))
        users = generator, *generator.spawn(2), copy
        return [each.random() for each in users], generator.bit_generator.seed_seq.entropy

    seeds = [0, 1, 2**32 - 1, 2**32, 2**63 - 1, *derive_each(0, range(50))]
    assert list(map(uses, prepare(seeds))) == list(map(uses, seeds))
