"""The policy needs neither a cache nor a model."""

from dataclasses import dataclass

from kvtide.engine.scheduling.costs import GUESS
from kvtide.engine.scheduling.policy import Policy
from kvtide.engine.shares import Shares
from tests.engine.fake import ask


@dataclass(eq=False)
class Simulated:
    call: object
    rank: tuple
    num_pending: int
    num_uncached: int = 0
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
    chunks = policy.split(shares.running, GUESS)
    assert {chunk.sequence.num_pending: chunk.num_known for chunk in chunks} == {1: 1, 10: 10, 500: 27, 90: 26}
    assert policy.split(shares.running, GUESS) == chunks
    assert [runner.num_pending for runner in policy.victims(shares.running)] == [90, 1, 10, 500]
