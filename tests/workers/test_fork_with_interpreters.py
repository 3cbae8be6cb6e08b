import pytest

from tests.support import run_script


@pytest.mark.interpreters
def test_a_fork_in_the_middle_of_a_pass_leaves_parent_and_child_working(tmp_path):
    out, _ = run_script(
        """
        import os
        from aioloader import AioLoader

        settings = {"transform": abs, "executor": "interpreter", "num_workers": 1}
        loader = AioLoader(range(-40, 0), None, **settings)
        batches = iter(loader)
        first = next(batches)
        if os.fork() == 0:
            os._exit(sum(loader) != 820)
        print(os.wait()[1], first + sum(batches))
        """,
        tmp_path,
    )
    assert out == "0 820\n"
