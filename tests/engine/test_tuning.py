"""The tuning policies, against simulated stores and workloads. Nothing here sleeps."""

import math
import random

import pytest

from aioloader._tuning import gil, policies
from aioloader._tuning.gil import GilWatch
from aioloader._tuning.limit import ConcurrencyLimit, Measurement


class World:
    """Samples wait, then compute on `cores` cores, from a store that serves `slots` at once."""

    def __init__(self, wait, cpu, cores=1, slots=math.inf, refuses_above=math.inf):
        vars(self).update(wait=wait, cpu=cpu, cores=cores, slots=slots, refuses=refuses_above)
        self.noise = random.Random(0)

    def rate(self, width):
        limits = (self.cores / self.cpu, self.slots / (self.wait or 1e-9))
        return min(width / (self.wait + self.cpu), *limits)

    def run(self, width, seconds, pressed=True):
        """Return the share of the best possible rate that the last width gives."""
        while seconds > 0:
            rate = self.rate(width.limit)
            latency = width.limit / rate * self.noise.uniform(0.93, 1.07)
            length = max(0.03, 1.5 * latency)
            retried = max(0.0, 1 - self.refuses / width.limit)
            width.observe(Measurement(length, latency, self.cpu, rate * self.cpu, pressed, retried))
            seconds -= length
        return self.rate(width.limit) / self.rate(width.most)


class NativeClient(World):
    """Most of a fetch's CPU time is on the client's threads. `other` work uses cores too."""

    def __init__(self, wait, other=0):
        super().__init__(wait, cpu=0.0002, cores=2 - other)

    def widths(self, width, windows):
        for _ in range(windows):
            rate = self.rate(width.limit)
            latency = width.limit / rate * self.noise.uniform(0.97, 1.03)
            load = (rate * self.cpu + 2 - self.cores) / 2
            on_loop = self.cpu / 6
            width.observe(Measurement(0.1, latency, on_loop, rate * on_loop, True, load=load))
            yield width.limit


def on_loop():
    return ConcurrencyLimit(32, 1024, 32, cores=None)


def on_threads(cores=2):
    return ConcurrencyLimit(min(cores, 4), 256, 32, cores)


@pytest.mark.parametrize("make", [on_loop, on_threads])
def test_a_slow_store_is_saturated_within_a_second(make):
    width = make()
    assert World(0.03, 0.0003).run(width, 1) > 0.99
    assert width.limit < 300


def test_fetches_that_only_queue_for_a_full_loop_are_taken_back():
    width, world = ConcurrencyLimit(230, 1024, 32, None, base=0.03), World(0.03, 0.0003)
    assert world.run(width, 2) > 0.99
    assert width.limit < 190


@pytest.mark.parametrize("cores", [2, 16, 64])
def test_computing_gets_a_thread_a_core(cores):
    width = on_threads(cores)
    World(0, 0.008, cores).run(width, 1)
    assert cores <= width.limit <= 1.5 * cores


def test_cheap_samples_get_one_thread_only_under_the_gil():
    for has_gil, expected in ((True, 1), (False, 2)):
        width = ConcurrencyLimit(2, 256, 32, 2, has_gil)
        World(0, 2e-6, 1 if has_gil else 2).run(width, 1)
        assert width.limit == expected


def test_a_consumer_that_never_waits_gets_no_more():
    width = on_loop()
    World(0.03, 0.0003).run(width, 2, pressed=False)
    assert width.limit == 32


def test_a_changing_workload_is_followed():
    width = on_threads()
    for world, most in (
        (World(0, 0.008, 2), 3),
        (World(0.1, 0.008, 2), 64),
        (World(0.5, 0.008, 2), 256),
        (World(0, 0.008, 2), 3),
    ):
        assert world.run(width, 40) > 0.95
        assert width.limit <= most


def test_a_native_client_gets_what_fills_the_cores_and_keeps_it():
    widths = list(NativeClient(0.03).widths(ConcurrencyLimit(128, 1024, 32, None), 1000))
    assert 300 <= min(widths) <= max(widths) <= 360


def test_one_lucky_window_does_not_widen_a_lane_that_fills_the_cores():
    width = ConcurrencyLimit(128, 1024, 32, None)
    *_, settled = NativeClient(0.03).widths(width, 20)
    width.observe(Measurement(0.1, 0.03, 3e-5, 0.2, True, load=0.6))
    assert width.limit == settled


def test_other_work_on_the_cores_does_not_keep_a_slow_store_narrow():
    *_, settled = NativeClient(0.5, other=1.8).widths(ConcurrencyLimit(128, 1024, 32, None), 40)
    assert 500 <= settled <= 600


def test_it_backs_off_from_a_store_that_queues():
    width = on_loop()
    World(0.03, 0.0002).run(width, 2)
    assert width.limit > 150
    assert World(0.03, 0.0002, slots=8).run(width, 8) > 0.99
    assert width.limit <= 24


def test_it_backs_off_from_a_store_that_refuses_and_comes_back():
    width = on_loop()
    World(0.03, 0.0002, refuses_above=10).run(width, 3)
    assert 6 <= width.limit <= 14
    assert World(0.03, 0.0002).run(width, 10) > 0.99


def test_a_stall_opens_up_only_before_latency_is_known():
    width = on_threads()
    for idle, expected in ((0, 2), (0.001, 32), (0, 64), (0.001, 128), (0.001, 128)):
        width.stall(idle)
        assert width.limit == expected
    width = on_loop()
    World(0.03, 0.002).run(width, 2)
    before = width.limit
    width.stall(idle=1)
    assert width.limit == before


def test_computing_is_not_taken_for_waiting_after_a_hiccup():
    width = on_threads()
    World(0, 0.004, 2).run(width, 1)
    width.stall(idle=0.01)
    assert width.limit == 2
    width.stall(idle=0.1)
    assert width.limit == 32


def test_the_way_down_to_a_thread_a_core_never_leaves_a_core_idle():
    width, world = ConcurrencyLimit(32, 256, 32, 2), World(0, 0.004, 2)
    assert min(world.run(width, 0.01) for _ in range(20)) == 1
    assert width.limit == 2


def test_the_gil_watch():
    watch = GilWatch()
    for delay, cores_used in [(1e-4, 1.0), (0.005, 1.9), (0.005, 0.1)] * 5:
        watch.probe(0, delay, cores_used, 0.005)
        assert not watch.bound
    for _ in range(3):
        watch.probe(0, 0.005, 1.0, 0.005)
    assert watch.bound
    watch.refute(now=0)
    for now, bound in ((0.5, False), (6, True)):
        for _ in range(3):
            watch.probe(now, 0.005, 1.0, 0.005)
        assert watch.bound == bound
    for _ in range(6):
        watch.probe(7, 1e-4, 1.0, 0.005)
    assert not watch.bound


def test_a_late_wake_on_a_busy_machine_is_not_blamed_on_the_gil():
    late = [gil.Tick(0, 0.03, 0.005, 1.0, sleeps).gil_delay for sleeps in (0, 1, 3)]
    assert late == [0.005, 0, 0.005]


def test_a_sleeping_step_needs_no_protection():
    assert not gil.step_needs_gil(wall=0.1, cpu=1e-4)
    assert gil.step_needs_gil(wall=0.467, cpu=0.003)


def test_chunks_shrink_as_samples_cost_more():
    assert [policies.chunk_size(cost, 0.002) for cost in (0, 1e-4, 0.03)] == [256, 20, 1]


def test_the_hedge_threshold_follows_recent_latencies():
    dice = random.Random(0)
    usual = [dice.lognormvariate(math.log(0.03), 0.4) for _ in range(990)]
    threshold = policies.hedge_after(usual + [1.0] * 10)
    assert threshold < 0.1
    assert sum(latency > threshold for latency in usual) < 40
    assert policies.hedge_after(usual[:5]) == math.inf
    assert [policies.may_hedge(4, fetches) for fetches in (99, 100)] == [False, True]


def test_backoff_grows_with_jitter_up_to_a_cap():
    assert [policies.backoff(attempt, 1) for attempt in (1, 2, 3, 9999)] == [0.05, 0.1, 0.2, 5]
    assert policies.backoff(1, 0) == 0.025


@pytest.mark.parametrize("make", [on_loop, on_threads])
@pytest.mark.parametrize(("wait", "bundle"), [(0.03, 4), (2.0, 1)])
def test_reads_are_bundled_only_once_they_are_seen_to_fill_the_cpu(make, wait, bundle):
    """To begin bundling holds delivery up for a few latencies."""
    width = make()
    for _ in range(2):
        width.stall(idle=0.001)
    assert width.bundle == 1
    World(wait, 0.0003).run(width, 40 * wait)
    assert width.bundle == bundle
