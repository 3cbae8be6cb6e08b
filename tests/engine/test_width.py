"""The search for the best width, on simulated machines. Nothing here sleeps or starts a thread."""

import collections
import math
import random

import pytest

from aioloader._tuning import host
from aioloader._tuning.limit import ConcurrencyLimit, Measurement
from aioloader._tuning.width import Bounds, Stretch, WidthSearch

BATCH = 32
CORES = [2, 4, 16, 64, 128]


class Machine:
    """A sample takes `cpu` seconds, `held` of them under the GIL, and gives that up `swaps` times.

    Each swap costs 5 µs while another thread wants the GIL. The consumer's step takes `step`.
    """

    def __init__(self, cores, cpu, held=0.0, swaps=0, step=0.0, gil=True, seed=0):
        vars(self).update(cores=cores, cpu=cpu, held=held * gil, swaps=swaps * gil, step=step)
        self.noise = random.Random(seed)
        self.widest, self.gil = cores, gil

    def seconds(self, width):
        """For a batch."""
        if not width:
            return BATCH * self.cpu + self.step
        fights = 5e-6 * self.swaps * (width > 1)
        sample = max((self.cpu + fights) / min(width, self.cores), self.held + fights)
        return max(BATCH * sample + 1e-4, self.step)

    def run(self, search, seconds):
        """Return the share of the best possible rate, and the seconds spent at each width."""
        spent, batches = collections.Counter(), 0
        while spent.total() < seconds:
            width = min(self.widest, self.widest if search.width is None else search.width)
            count, least = search.wanted()
            count = max(count, math.ceil(least / self.seconds(width)))
            took = count * self.seconds(width) * self.noise.uniform(0.95, 1.05)
            waited, cpu = max(0.0, took - count * self.step), count * BATCH * self.cpu
            sleeps = count * BATCH * self.swaps * (width > 1)
            cpu += 5e-6 * sleeps
            stretch = Stretch(count, count * BATCH, took, waited, cpu, count * self.step, sleeps)
            search.observe(stretch, Bounds(width, self.widest, 2 + width // 4, gil=self.gil))
            spent[width] += took
            batches += count
        fastest = min(map(self.seconds, range(self.widest + 1)))
        return batches * fastest / spent.total(), spent


WORK = {
    "small ops": {"cpu": 50e-6, "held": 40e-6, "swaps": 12},
    "images": {"cpu": 2e-3, "held": 100e-6, "swaps": 4},
    "python": {"cpu": 300e-6, "held": 300e-6},
}


@pytest.mark.parametrize("cores", CORES)
@pytest.mark.parametrize("gil", [True, False])
@pytest.mark.parametrize("work", WORK)
def test_it_settles_within_a_second_near_the_best_rate(cores, gil, work):
    for seed in range(5):
        machine, search = Machine(cores, gil=gil, seed=seed, **WORK[work]), WidthSearch()
        machine.run(search, 1)
        assert machine.run(search, 60)[0] > 0.94  # fewer threads win a near tie


@pytest.mark.parametrize("cores", CORES)
def test_small_ops_that_fight_over_the_gil_run_inline(cores):
    machine, search = Machine(cores, **WORK["small ops"]), WidthSearch()
    machine.run(search, 1)
    assert search.best == 0


def test_without_the_gil_threads_that_fill_the_cores_are_never_stopped():
    machine = Machine(2, gil=False, **WORK["small ops"])
    assert list(machine.run(WidthSearch(), 30)[1]) == [2]


@pytest.mark.parametrize("cores", CORES)
def test_a_consumer_that_seldom_waits_keeps_its_threads(cores):
    machine = Machine(cores, step=0.05, **WORK["images"])
    share, spent = machine.run(WidthSearch(), 120)
    assert share > 0.97
    assert spent[0] < 0.05 * spent.total()


@pytest.mark.parametrize("step", [0, 0.002])
def test_one_thread_is_tried_only_beside_a_step(step):
    machine, search = Machine(2, step=step, **WORK["small ops"]), WidthSearch()
    assert bool(machine.run(search, 30)[1][1]) == bool(step)
    assert search.best == bool(step)


def test_a_stretch_with_a_pause_in_it_is_no_evidence():
    search, bounds = WidthSearch(warming=0), Bounds(2, 2, 4)
    search.observe(Stretch(1, 64, 0.01, 0.009, 0.02), bounds)
    search.observe(Stretch(9, 576, 5.0, 0.08, 0.18), bounds)
    assert (search.window, search.warming, search.width) == (Stretch(), 4, None)


def test_a_short_run_that_fills_the_cores_is_spared_a_trial():
    machine = Machine(2, cpu=2e-3, step=0.06)
    assert list(machine.run(WidthSearch(), 5)[1]) == [2]


def test_work_that_starts_on_the_consumer_is_spared_an_early_trial():
    search = WidthSearch(warming=0)
    search.observe(Stretch(4, 128, 0.1, 0.02, 0.02, 0.1), Bounds(0, 1, 0))
    assert search.width is None and search.rest > 0.5


def test_long_samples_that_fill_the_cores_with_passing_the_gil_are_not_spared():
    machine, search = Machine(2, cpu=1e-3, held=2e-4, swaps=300), WidthSearch()
    machine.run(search, 2)
    assert search.best == 0


def test_a_lone_thread_never_beats_a_consumer_that_only_waits():
    search, window = WidthSearch(warming=0), Stretch(4, 128, 0.04, 0.039, 0.04)
    search.observe(window, Bounds(1, 1, 0))
    assert search.width == 0
    search.observe(window._replace(samples=100), Bounds(0, 1, 0))  # Noise makes it look slower.
    assert search.best == search.width == 0


@pytest.mark.parametrize("cores", CORES)
def test_it_follows_work_that_changes(cores):
    search = WidthSearch()
    for work in ("small ops", "images", "small ops"):
        machine = Machine(cores, **WORK[work])
        machine.run(search, 90)
        assert machine.run(search, 60)[0] > 0.95


@pytest.mark.parametrize("cores", CORES)
@pytest.mark.parametrize("gil", [True, False])
@pytest.mark.parametrize("slots", [4, 50, math.inf])
def test_a_store_that_throttles_is_kept_full_and_not_flooded(cores, gil, slots):
    limit, wait, cpu = ConcurrencyLimit(min(cores, 4), 256, 32, cores, gil), 0.03, 3e-4

    def rate(width):
        return min(width / (wait + cpu), slots / wait, (1 if gil else cores) / cpu)

    for _ in range(100):
        latency = limit.limit / rate(limit.limit)
        limit.observe(Measurement(1.5 * latency, latency, cpu, rate(limit.limit) * cpu, True))
    assert rate(limit.limit) > 0.95 * rate(256)
    assert limit.limit <= max(3 * slots, limit.opening)


@pytest.mark.parametrize("cores", CORES)
@pytest.mark.parametrize("gil", [True, False])
def test_it_backs_off_from_a_store_that_refuses(cores, gil):
    limit, seen = ConcurrencyLimit(min(cores, 4), 256, 32, cores, gil), []
    for _ in range(200):
        refused = max(0.0, 1 - 10 / limit.limit)
        limit.observe(Measurement(0.05, 0.03, 3e-4, 0.01 * limit.limit, True, refused))
        seen.append(limit.limit)
    assert 6 <= min(seen[50:]) <= max(seen[50:]) <= 14


@pytest.mark.parametrize("cores", CORES)
@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("pinned", [False, True])
def test_the_ranks_on_a_host_use_its_cores_once(cores, ranks, pinned):
    allowed = max(1, cores // ranks) if pinned else cores
    share = host.share_of_cores(cores, allowed, math.inf, ranks)
    assert cores - ranks < share * ranks <= max(cores, ranks)
    machine, search = Machine(share, **WORK["images"]), WidthSearch()
    assert max(machine.run(search, 30)[1]) <= share
