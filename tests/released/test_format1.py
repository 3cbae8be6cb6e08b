"""What users stored with the first release goes on meaning the same. Never change the record."""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest

from tests.released import record
from tests.released.cases import NAMES, epoch, make

RECORD = json.loads(Path(__file__).with_name("format1.json").read_text())
CORRECTED = {"data pipe/unseeded"}
"""Its order was not DataLoader's. A pass that was under way still ends in the old order."""


def due(name, done):
    """The number and the remaining batches of the epoch that goes on after `done` batches."""
    first, second, _ = RECORD[name]["epochs"]
    return (0, first[done:]) if done < len(first) else (1, second[done - len(first) :])


@pytest.mark.parametrize("name", [name for name in NAMES if name not in CORRECTED])
def test_order_and_draws(name):
    with make(name) as loader:
        assert [epoch(loader, number) for number in range(3)] == RECORD[name]["epochs"]


@pytest.mark.parametrize("name", NAMES)
def test_every_state_resumes(name):
    for done, state in RECORD[name]["states"]:
        number, expected = due(name, done)
        if name in CORRECTED and len(expected) == len(RECORD[name]["epochs"][number]):
            continue
        with make(name) as loader:
            loader.load_state_dict(state)
            got = epoch(loader, number)
            if not got and name.startswith("distributed"):  # its finished epoch is an empty pass
                got = epoch(loader, number)
            assert got == expected, done


def unpacked(value):
    """Generators' states are compressed, and builds of zlib differ in their output."""
    if isinstance(value, dict):
        return {key: unpacked(part) for key, part in value.items()}
    if isinstance(value, list):
        return [unpacked(part) for part in value]
    if isinstance(value, str) and value.startswith("eA"):
        return zlib.decompress(base64.b64decode(value))
    return value


@pytest.mark.parametrize("name", [name for name in NAMES if name not in CORRECTED])
def test_states_still_hold_what_format_1_holds(name):
    with make(name) as loader:
        written = [json.loads(json.dumps(state)) for _, state in record.states(loader)]
    for (done, then), now in zip(RECORD[name]["states"], written, strict=False):
        fields = then.keys() - {"version", "checksum", "foreign"}
        assert unpacked({key: now[key] for key in fields}) == unpacked(
            {key: then[key] for key in fields}
        )
        assert now["foreign"]["sampler"] == then["foreign"]["sampler"]
        streams = zip(now["foreign"]["streams"], then["foreign"]["streams"], strict=True)
        assert all(old in (None, new) for new, old in streams)
        needs_more = "stateful stream" in name or "iterator" in name
        assert now["version"] == 1 or needs_more, done


@pytest.mark.parametrize("name", [name for name in NAMES if name not in CORRECTED])
def test_a_pickled_loader_opens_and_goes_on(name):
    def opened(when):
        return pickle.loads(zlib.decompress(base64.b64decode(RECORD[name]["pickles"][when])))

    with opened("after two epochs") as loader:
        assert epoch(loader, 2) == RECORD[name]["epochs"][2]
    with opened("after one batch") as loader, make(name) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert epoch(resumed, 0) == RECORD[name]["epochs"][0][1:]
