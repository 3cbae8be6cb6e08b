"""What users stored with the second release goes on meaning the same. Never change the record."""

import json
import lzma
from pathlib import Path

import pytest

from tests.released import record, record2
from tests.released.cases import epoch
from tests.released.cases2 import ELASTIC, NAMES, WORLDS, make, write_files
from tests.released.test_format1 import unpacked

RECORD = json.loads(lzma.decompress(Path(__file__).with_name("format2.json.xz").read_bytes()))

pytestmark = pytest.mark.filterwarnings(
    "ignore:steps= ended the last pass", "ignore:.* ranks get unequal shares"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_order_and_draws(name, folder):
    with make(name, folder) as loader:
        assert [epoch(loader, number) for number in range(3)] == RECORD[name]["epochs"]


@pytest.mark.parametrize("name", NAMES)
def test_every_state_resumes(name, folder):
    first, second, _ = RECORD[name]["epochs"]
    for done, state in RECORD[name]["states"]:
        number, due = (0, first[done:]) if done < len(first) else (1, second[done - len(first) :])
        with make(name, folder) as loader:
            loader.load_state_dict(state)
            got = epoch(loader, number)
            if not got and name.startswith("shared file"):  # other ranks may have had more to read
                got = epoch(loader, number)
            assert got == due, done


@pytest.mark.parametrize("name", NAMES)
def test_states_still_hold_what_format_2_holds(name, folder):
    """How far the source had read ahead depends on timing, so only its fields are compared."""
    with make(name, folder) as loader:
        written = [json.loads(json.dumps(state)) for _, state in record.states(loader)]
    for (done, then), now in zip(RECORD[name]["states"], written, strict=False):
        assert now["version"] == then["version"], done
        assert now.get("more", {}).keys() == then.get("more", {}).keys(), done
        assert (now["cursor"] or {}).keys() == (then["cursor"] or {}).keys(), done
        fields = then.keys() - {"cursor", "checksum", "more", "more_checksum", "foreign", "digests"}
        fields = fields if "held" in then.get("more", {}) else then.keys()
        assert unpacked({key: now[key] for key in fields}) == unpacked(
            {key: then[key] for key in fields}
        ), done


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_loader_opens_and_goes_on(name, folder):
    pickles = RECORD[name]["pickles"]
    with record2.unpickled(pickles["after two epochs"], folder) as loader:
        assert epoch(loader, 2) == RECORD[name]["epochs"][2]
    with (
        record2.unpickled(pickles["after one batch"], folder) as loader,
        make(name, folder) as resumed,
    ):
        resumed.load_state_dict(loader.state_dict())
        assert epoch(resumed, 0) == RECORD[name]["epochs"][0][1:]


@pytest.mark.parametrize(("before", "after"), WORLDS)
@pytest.mark.parametrize("name", ELASTIC)
def test_all_ranks_states_resume_at_another_world_size(name, before, after, folder):
    then = RECORD[f"{name}/{before} to {after}"]
    assert record2.resumed(name, folder, then["states"], after) == then["ranks"]
