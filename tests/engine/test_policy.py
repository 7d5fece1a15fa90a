"""The policy needs neither a cache nor a model."""

from dataclasses import dataclass

import pytest

from kvtide.engine.scheduling.costs import StepCosts
from kvtide.engine.scheduling.policy import Policy
from kvtide.engine.shares import Shares
from tests.engine.fake import FREE_ROWS, ask


@dataclass(eq=False)
class Simulated:
    call: object
    rank: tuple
    num_pending: int
    num_uncached: int = 0
    num_computed: int = 0
    num_drawn: int = 0
    num_to_draw: int | None = None
    is_running: bool = False
    last_token_time: float | None = None
    num_ready = property(lambda self: self.num_pending)


def test_a_simulation_drives_it_and_asking_twice_changes_nothing():
    shares, policy = Shares(), Policy(max_tokens=64)
    for arrival, (tenant, length) in enumerate([("a", 500), ("a", 1), ("a", 90), ("b", 10)]):
        call = shares.call_of(ask([1], tenant=tenant))
        shares.enqueue(Simulated(call, (*call.rank, arrival, 0), length))
    admitted = []
    for runner in policy.candidates(shares):
        shares.seat(runner)
        admitted.append(runner.num_pending)
    assert admitted == [500, 10, 1, 90]
    chunks = policy.split(shares.running, FREE_ROWS)
    assert {chunk.sequence.num_pending: chunk.num_known for chunk in chunks} == {1: 1, 10: 10, 90: 53}
    assert policy.split(shares.running, FREE_ROWS) == chunks
    assert [runner.num_pending for runner in policy.victims(shares.running)] == [90, 1, 10, 500]


KNEE_AT_8 = StepCosts(4e-3, (1e-5, 1e-5, 1e-5, 5e-4))
KNEE_AT_256 = StepCosts(6e-3, (1e-7,) * 8 + (2.4e-5,))
OVERHEAD = StepCosts(2e-3, (5e-4,))


def prompt_tokens(costs, *, decoding=2, prompts=1, left=None, waiter="", weighs=True):
    """In a step with this many replies under way, and this many prompts of 600 tokens."""
    shares = Shares()
    for arrival, is_reply in enumerate([True] * decoding + [False] * prompts):
        call = shares.call_of(ask([1], tenant="" if is_reply else waiter))
        state = {"num_computed": 100, "num_drawn": 20, "num_to_draw": left} if is_reply else {}
        shares.enqueue(runner := Simulated(call, (*call.rank, arrival, 0), 1 if is_reply else 600, **state))
        shares.seat(runner)
    chunks = Policy(max_tokens=512, weighs=weighs).split(shares.running, costs)
    assert sum(chunk.sequence.num_pending == 1 for chunk in chunks) == decoding
    return sum(chunk.num_known for chunk in chunks) - decoding


@pytest.mark.parametrize(("costs", "knee"), [(KNEE_AT_8, 8), (KNEE_AT_256, 256)], ids=["cpu", "gpu"])
def test_beside_replies_a_step_takes_the_rows_that_its_machine_gives_for_nothing(costs, knee):
    assert prompt_tokens(costs) == knee - 2
    assert prompt_tokens(costs, decoding=0) == 512
    assert prompt_tokens(costs, weighs=False) == 510


def test_chunks_grow_with_those_who_wait_for_them_and_shrink_for_replies_that_will_end_soon():
    assert prompt_tokens(OVERHEAD, decoding=8) < prompt_tokens(OVERHEAD, decoding=8, prompts=8) < 504
    assert prompt_tokens(OVERHEAD, left=5) < prompt_tokens(OVERHEAD, left=5000) == 510


def test_a_tenant_gains_no_weight_by_its_number_of_replies():
    own, other = (prompt_tokens(OVERHEAD, decoding=8, waiter=tenant) for tenant in ("", "b"))
    assert other >= 2 * own


def test_a_prompt_advances_in_every_step_whatever_the_costs():
    assert prompt_tokens(StepCosts(1e-9, (1e-3,)), decoding=1, left=1) >= 4
    assert prompt_tokens(StepCosts(1e-9, (1e-3,)), decoding=40, left=1) >= 40


@pytest.mark.parametrize(("depth", "num_tokens"), [(0, 177), (4000, 66)])
def test_a_long_prompts_steps_shrink_as_its_attention_grows(depth, num_tokens):
    shares = Shares()
    call = shares.call_of(ask([1]))
    shares.enqueue(runner := Simulated(call, (*call.rank, 0, 0), 4000, num_uncached=8000, num_computed=depth))
    shares.seat(runner)
    (chunk,) = Policy(max_tokens=256).split(shares.running, StepCosts(5e-3, (1.01e-3,), pair=4e-7))
    assert chunk.num_known == num_tokens
