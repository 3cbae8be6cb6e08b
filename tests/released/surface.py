"""Compares public names and arguments with those on record."""

import json
from pathlib import Path

from tests.released.record import surface

RELEASES = [json.loads(path.read_text()) for path in Path(__file__).parent.glob("surface*.json")]


def assert_still_there(*modules):
    """A released call must bind as before: any new parameter comes last and has a default."""
    releases = [
        {key: value for key, value in release.items() if key.split(":")[0] in modules}
        for release in RELEASES
    ]
    assert any(releases)
    for released in releases:
        _assert_binds(released)


def _assert_binds(released):
    now = surface([key for key in released if "." not in key.split(":")[1]])
    assert released.keys() - now.keys() == set()
    for address, parameters in released.items():
        if parameters is None:
            continue
        positional = [p for p in parameters if p[1].startswith("POSITIONAL")]
        assert now[address][: len(positional)] == positional, address
        assert [p for p in parameters if p not in now[address]] == [], address
        added = [p for p in now[address] if p not in parameters]
        assert all(default is not None for _, _, default in added), address
