"""A rank may iterate alone, and ranks that iterate together are still compared."""

import pytest

from tests.integration.jobs import run_job


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_job("lone_ranks", tmp_path_factory.mktemp("ranks"), ranks=2)


@pytest.mark.parametrize("name", ["shuffle", "sampler", "stream", "pipe"])
def test_rank_0_reads_its_share_alone_and_training_goes_on(ranks, name):
    assert len(ranks[0]["alone"][name]) == 4
    assert sorted(ranks[0]["together"][name] + ranks[1]["together"][name]) == list(range(8))


def test_a_lone_pass_is_not_compared_with_the_others_training(ranks):
    assert sorted(n for rank in ranks for n in rank["together"]["no barrier"]) == list(range(8))


def test_another_rank_reads_a_pipe_alone_and_is_told_how_not_to_wait(ranks):
    error, (warning,) = ranks[1]["second"]
    assert error is None and "Give the loader a seed=" in warning


@pytest.mark.parametrize("fact", ["seed", "length", "epoch"])
def test_ranks_that_differ_are_stopped_however_far_apart_they_start(ranks, fact):
    errors, warnings = zip(*(rank[fact] for rank in ranks), strict=True)
    assert any(f"disagree on the {fact}" in (error or "") for error in errors)
    assert any(warnings) == (fact != "seed")
