import pytest

from aioloader.__main__ import main
from tests.released.surface import assert_still_there


def test_released_names_and_arguments_remain():
    assert_still_there("aioloader", "aioloader.datasets")


@pytest.mark.parametrize(
    ("command", "words"), [([], ["demo", "check"]), (["check"], ["module:function", "--batches"])]
)
def test_released_commands_and_flags_remain(capsys, command, words):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    shown = capsys.readouterr().out
    assert [word for word in words if word not in shown] == []
