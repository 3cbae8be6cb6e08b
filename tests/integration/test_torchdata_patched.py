import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import aioloader
from aioloader import AioLoader
from tests.isolation.tools import forks
from tests.support import flat

pytestmark = [forks, pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")]


def test_statefuldataloader_is_named_once_and_still_resumes():
    first, second = (StatefulDataLoader(range(6), 2, num_workers=1) for _ in range(2))
    with aioloader.patch():
        with pytest.warns(RuntimeWarning, match="StatefulDataLoader runs as it would"):
            next(iter(first))
        second.load_state_dict(first.state_dict())
        assert flat(second) == [2, 3, 4, 5]


def test_it_converts_with_its_own_samplers():
    with pytest.warns(RuntimeWarning, match="has its own __iter__"):
        loader = AioLoader.from_dataloader(StatefulDataLoader(range(6), 2, shuffle=True))
    assert sorted(flat(loader)) == sorted(flat(loader)) == list(range(6))
