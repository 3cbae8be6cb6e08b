"""The scheduler alone: no thread, no dataset, and a clock that the test moves."""

import pytest

from aioloader import AioLoader
from aioloader._engine.admission import RunsOn
from aioloader._engine.errors import ErrorPolicy
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.protocols import Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Block, Job, Outcome, Route
from aioloader._options import Options
from aioloader._stats.meters import Advice, Meters, StageInfo
from aioloader._tuning.limit import ConcurrencyLimit
from aioloader._tuning.load import Learnt
from aioloader._tuning.pacer import Pacer


class Collate(Step):
    whole = True


class Puppet(Worker):
    stopping = False
    given_up = None

    def give_up(self, stuck):
        self.given_up = stuck


class Rig:
    """A fetch, a stage and collating. Each queue runs two jobs of one sample at once."""

    def __init__(self, limit=10**6, pacer=None, in_order=True, **options):
        self.now, self.woken, self.rung = 0.0, [], 0
        self.fetches = StageQueue(RunsOn.THREADS, 2, Learnt(None), pacer=pacer)
        self.queues = [StageQueue(RunsOn.THREADS, 2, Learnt(None)), self.fetches]
        fetch, stage = Step(("fetch",), self.fetches), Step(("stage",), self.queues[0])
        fetch.retries = options.get("retries", 0)
        self.route = Route(0, (fetch, stage), Collate(("collate",), stage.queue), repeatable=True)
        advice = Advice(dict.fromkeys(("fetch", "stage", "collate"), StageInfo("")))
        self.scheduler = Scheduler(
            [Lookahead(self.queues, 2, limit, in_order=in_order)],
            self.queues,
            ErrorPolicy(Options.of(AioLoader([], **options)), 0, [99]),
            Meters(0.0, limit, advice, None),
            self.ring,
            lambda: self.now,
        )
        self.scheduler.attach(self, self.queues)

    def ring(self):
        assert not self.scheduler.lock._is_owned()
        self.rung += 1

    def wake(self, queue, name):
        self.woken.append(queue)

    def add(self, *blocks):
        for number, indices in enumerate(blocks):
            self.scheduler.add(Block(number, self.route, indices, indices))

    def start(self, queues=None):
        return self.scheduler.exchange(Puppet("worker", queues or self.queues))

    def finish(self, job, error=None, size=0.0):
        """Return the job that its worker goes on with."""
        values = job.block.values if job.step.whole else [job.block.indices[job.slots[0]]]
        outcome = Outcome((), error=error) if error else Outcome(values, size)
        return self.scheduler.exchange(job.worker, job, outcome)

    def run(self, job):
        while job is not None:
            job = self.finish(job)

    def batches(self):
        return [block.value for block in iter(lambda: self.scheduler.take(0), None)]


def told(job):
    return job and (job.step.name, [job.block.indices[slot] for slot in job.slots])


def test_jobs_start_earliest_first_within_the_limit_and_later_steps_before_earlier():
    rig = Rig()
    rig.add([0, 1], [2, 3])
    assert set(rig.woken) == {rig.fetches}
    first, second, third = rig.start(), rig.start(), rig.start()
    assert [told(first), told(second), third] == [("fetch", [0]), ("fetch", [1]), None]
    assert told(rig.finish(second)) == ("stage", [1])


def test_the_worker_that_finishes_a_block_collates_it():
    rig = Rig()
    rig.add([0], [1])
    assert told(rig.finish(rig.finish(rig.start()))) == ("collate", [0])


def test_a_job_that_makes_its_batch_has_the_samples_in_their_order():
    rig = Rig()
    rig.queues[0].chunk = 2
    rig.add([0, 1])
    first, second = rig.start(), rig.start()
    assert rig.finish(second) is None
    job = rig.finish(first)
    assert (told(job), job.collates) == (("stage", [0, 1]), True)
    assert rig.scheduler.exchange(job.worker, job, Outcome([0, 1], batch=Outcome("batch"))) is None
    assert rig.batches() == ["batch"]


@pytest.mark.parametrize(("in_order", "early"), [(True, []), (False, [[1]])])
def test_the_consumer_is_woken_only_for_a_batch_that_it_may_take(in_order, early):
    rig = Rig(in_order=in_order)
    rig.add([0], [1])
    slow, quick = rig.start(), rig.start()
    rig.scheduler.sleep(rig.scheduler.events)
    rig.run(quick)
    assert (rig.rung, rig.batches()) == (len(early), early)
    rig.run(slow)
    assert (rig.rung, early + rig.batches()) == (1, [[0], [1]] if in_order else [[1], [0]])


def test_news_that_comes_before_the_consumer_sleeps_is_not_lost():
    rig = Rig()
    rig.add([0])
    events = rig.scheduler.events
    rig.run(rig.start())
    rig.scheduler.sleep(events)
    assert rig.rung == 1


def test_a_block_fails_with_its_first_slots_error():
    rig = Rig()
    rig.add([0, 1])
    first, second = rig.start(), rig.start()
    rig.finish(second, KeyError())
    assert rig.scheduler.take(0) is None
    rig.finish(first, OSError())
    fault = rig.scheduler.take(0).error
    assert (type(fault.error), fault.stage, fault.indices) == (OSError, "fetch", [0])


@pytest.mark.parametrize(("on_error", "values"), [("drop", [None, 1]), ("replace", [99, 1])])
def test_a_retry_waits_for_its_time_and_then_the_policy_applies(on_error, values):
    rig = Rig(retries=1, on_error=on_error)
    rig.add([0, 1])
    rig.run(rig.finish(rig.start(), OSError()))
    for rig.now, expected in ((0.02, None), (0.05, ("fetch", [0]))):
        rig.scheduler.retries.release(rig.now)
        job = rig.start()
        assert told(job) == expected
    rig.run(rig.finish(job, OSError()) or rig.start())
    assert rig.batches() == [values]


def test_starts_are_paced():
    rig = Rig(pacer=Pacer(10))
    rig.add([0, 1])
    assert [told(rig.start()) for rig.now in (1.0, 1.09, 1.1)] == [
        ("fetch", [0]),
        None,
        ("fetch", [1]),
    ]


@pytest.mark.parametrize("winner", [0, 1])
def test_the_first_of_a_hedged_pair_wins_and_the_other_is_ignored(winner):
    rig = Rig()
    rig.add([0])
    rig.scheduler.hedge(original := rig.start())
    pair = [original, rig.start()]
    rig.run(pair[winner])
    assert pair[1 - winner].worker.given_up is False
    assert rig.finish(pair[1 - winner], OSError()) is None
    assert (rig.batches(), rig.fetches.running) == ([[0]], 0)


def test_a_hedge_starts_though_the_stuck_job_fills_a_tuned_limit():
    rig = Rig()
    rig.fetches.learnt.limit = ConcurrencyLimit(1, 8, 8, 2)
    rig.fetches.configure(1, 1, 0.0, 0.0)
    rig.add([0])
    stuck = rig.start()
    for _ in range(2):
        rig.scheduler.hedge(stuck)
        copy = rig.start()
        assert told(copy) == ("fetch", [0])
    rig.run(copy)
    assert (rig.batches(), rig.fetches.running) == ([[0]], 0)


def test_over_the_byte_limit_only_the_first_block_goes_on_and_a_late_sample_is_let_go():
    rig = Rig(limit=100)
    rig.add([0], [1], [2], [3])
    only = [rig.fetches]
    first, second = rig.start(only), rig.start(only)
    third = rig.finish(second, size=10)
    assert rig.finish(third, size=500) is None
    assert (rig.scheduler.size, rig.start()) == (10, None)
    rig.finish(first, size=500)
    assert told(rig.start()) == ("stage", [0])


def test_after_a_stop_nothing_starts_and_nothing_is_held():
    rig = Rig()
    rig.add([0, 1, 2])
    job = rig.start()
    rig.scheduler.stop()
    assert rig.finish(job) is rig.start() is None
    assert not (rig.scheduler.running or rig.scheduler.segments[0].blocks or rig.fetches.jobs)


@pytest.mark.parametrize(("samples", "chunks"), [(8, [1, 1, 1, 1]), (64, [4, 4, 4, 4])])
def test_a_bundle_leaves_no_free_place_without_work(samples, chunks):
    queue = StageQueue(RunsOn.LOOP, 12, Learnt(None), bundles=True)
    queue.configure(12, 4, 0.0, 0.0)
    step, indices = Step(("fetch",), queue), list(range(samples))
    block = Block(0, Route(0, (step,)), indices, indices)
    queue.put(Job(block, 0, step, block.slots, queue))
    taken = [queue.take(queue.peek(), 0.0, Puppet("task", [queue])) for _ in chunks]
    assert [len(job.slots) for job in taken] == chunks
