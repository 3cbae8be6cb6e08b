import pytest

from tests.released.surface import assert_still_there


@pytest.mark.parametrize("module", ["accelerate", "ray", "transformers"])
def test_released_names_and_arguments_remain(module):
    assert_still_there(f"aioloader.integrations.{module}")


def test_released_vision_names_remain():
    assert_still_there("aioloader.vision")
