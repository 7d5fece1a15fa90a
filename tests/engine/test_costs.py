"""Step costs are measured, on a clock that the tests set."""

import random

import pytest

from kvtide.engine.scheduling.costs import CostEstimator, StepCosts, Work
from tests.engine.fake import Client, ask, make_engine, text

CPU = StepCosts(4e-3, (5e-5, 1e-4, 4e-4, 5e-4), 1.5e-4, 1e-6, 3e-7)
GPU = StepCosts(6e-3, (1e-6,) * 7 + (2e-5, 3e-5), 2e-6, 4e-8, 1e-9)
EXPERTS = StepCosts(1e-2, (6e-3, 4e-3, 2e-3, 1e-3), 1.5e-4, 1e-6, 3e-7)


def step_of(decoding, rows, context):
    return Work(decoding + rows, decoding, (decoding + bool(rows)) * context, (decoding + rows) * context)


def feed(estimator, machine, count, measure=lambda at, seconds: seconds):
    rng = random.Random(0)
    for at in range(count):
        work = step_of(rng.choice([1, 2, 6, 24]), rng.choice([0, 0, 8, 40, 250]), rng.choice([100, 1500]))
        estimator.observe(work, measure(at, machine.seconds(work) * rng.uniform(0.97, 1.03)))


def assert_predicts(costs, machine):
    for work in step_of(1, 0, 50), step_of(4, 0, 50), step_of(16, 0, 2000), step_of(0, 256, 128), step_of(4, 60, 800):
        assert costs.seconds(work) == pytest.approx(machine.seconds(work), rel=0.1)


@pytest.mark.parametrize("machine", [CPU, GPU, EXPERTS], ids=["cpu", "gpu", "experts"])
@pytest.mark.parametrize("jump", [0, 3600, 0.05, -3600, -0.004])
def test_stalls_and_jumps_of_the_clock_leave_the_costs_right(machine, jump):
    feed(estimator := CostEstimator(), machine, 300, lambda at, seconds: seconds + jump * (at % 23 == 0))
    assert_predicts(estimator.costs, machine)


def test_a_slow_spell_is_followed_and_then_forgotten():
    feed(estimator := CostEstimator(), CPU, 300)
    feed(estimator, CPU, 500, lambda at, seconds: 10 * seconds)
    assert estimator.costs.seconds(step_of(4, 60, 800)) == pytest.approx(10 * CPU.seconds(step_of(4, 60, 800)), rel=0.1)
    feed(estimator, CPU, 500)
    assert_predicts(estimator.costs, CPU)


def test_a_long_reply_does_not_drown_what_prompts_cost():
    feed(estimator := CostEstimator(), GPU, 300)
    for context in range(1000):
        estimator.observe(step_of(1, 0, context), GPU.seconds(step_of(1, 0, context)))
    assert estimator.costs.for_rows(256) == pytest.approx(GPU.for_rows(256), rel=0.1)


def test_what_a_slow_spell_taught_fades_even_if_no_such_step_runs_again():
    estimator, plain, drafted = CostEstimator(), Work(1, 1, 100, 100), Work(8, 8, 100, 800)
    for work, slowdown in [(drafted, 20)] * 5 + [(plain, 1)] * 4200:
        estimator.observe(work, CPU.seconds(work) * slowdown)
    assert estimator.costs.seconds(drafted) == pytest.approx(CPU.seconds(drafted), rel=0.25)


def test_a_step_larger_than_any_yet_is_not_feared():
    estimator = CostEstimator()
    for rows in [0, 7, 63] * 5:
        estimator.observe(step_of(1, rows, 100), GPU.seconds(step_of(1, rows, 100)))
    assert estimator.costs.for_rows(256) / 256 < estimator.costs.for_rows(64) / 64 / 2


def test_steps_far_quicker_than_any_guess_leave_the_least_costs():
    estimator, large = CostEstimator(), step_of(1, 2047, 16_000)
    for work, seconds in [(step_of(1, 0, 100), 1e-2), (large, 1e-4)] * 3:
        estimator.observe(work, seconds)
    assert 0 < estimator.costs.seconds(large) < 0.1


@pytest.mark.parametrize("overlaps", [False, True])
def test_an_engine_times_its_steps_and_neither_idling_nor_the_step_before(overlaps):
    engine = make_engine(128, overlaps=overlaps, costs=None)
    submit, now, busy_until = engine.backend.submit, 0, 0

    class Timed:
        def __init__(self, step):
            nonlocal busy_until
            self._pending = submit(step)
            self._end = busy_until = max(now, busy_until) + CPU.seconds(Work.of(step))

        def result(self):
            nonlocal now
            now = max(now, self._end)
            return self._pending.result()

    engine.backend.submit, engine.cache.blocks.clock = Timed, lambda: now
    for seed in range(6):
        Client(engine).run(*(ask(text(100, 10 * seed + at), 8) for at in range(1 + seed % 2 * 3)))
        now += 60
    for work in step_of(1, 0, 100), step_of(4, 0, 100), step_of(1, 99, 50):
        assert engine.scheduler.estimator.costs.seconds(work) == pytest.approx(CPU.seconds(work), rel=0.05)
    assert bool(engine.backend.num_ahead) == overlaps


def test_a_step_that_is_over_once_it_is_launched_costs_its_launch():
    engine, now, seen = make_engine(overlaps=True, max_num_batched_tokens=64), 0, []
    submit = engine.backend.submit

    def launch(step):
        nonlocal now
        now += len(step.tokens)
        return submit(step)

    engine.backend.submit, engine.cache.blocks.clock = launch, lambda: now
    engine.scheduler.estimator.observe = lambda work, seconds: seen.append((work.rows, seconds))
    Client(engine).run(ask(text(192), 3))
    assert seen[1:] == [(64, 64), (64, 64), (1, 1), (1, 1)]
