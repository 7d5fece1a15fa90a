"""The contract that every retention policy meets, whatever it is told about the rows."""

import numpy as np
import pytest

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS
from kvtide.kv.retention.base import Schedule
from kvtide.kv.retention.dms import DMS
from kvtide.kv.retention.packing import MAX_SHARE, Packing, select
from tests.engine.fake_heads import POLICIES

NUM_HEADS = 6
EVIDENCE = {
    "even": lambda rng, shape: rng.random(shape),
    "skewed": lambda rng, shape: rng.random(shape) * 4.0 ** np.arange(shape[0])[:, None],
    "tied": lambda rng, shape: rng.integers(2, size=shape),
    "not finite": lambda rng, shape: rng.choice([np.nan, np.inf, -np.inf, 1], shape),
}

FADING = DMS(28, "fading", np.linspace(1, 0, NUM_HEADS, dtype=np.float32))

each_policy = pytest.mark.parametrize("policy", [*POLICIES.values(), FADING], ids=[*POLICIES, "fading"])


def stages(schedule, evidence, count=6, num_heads=NUM_HEADS):
    """Compact slots that hold (head, position). Yield the packing, and each head's positions before and after."""
    rng = np.random.default_rng(0)
    blocks = rng.permutation(2 * schedule.num_blocks)[: schedule.num_blocks].tolist()
    pool = np.full((2 * schedule.num_blocks * num_heads * BLOCK_TOKENS, 2), -1)
    packing = Packing.dense(schedule, num_heads)

    def slots(head, num_rows):
        pages = packing.locate(packing.grid[head], np.array(blocks) * len(packing.counts))
        return (pages[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[: num_rows + packing.surplus[head]]

    def positions(num_rows):
        assert all((pool[slots(head, num_rows), 0] == head).all() for head in range(num_heads))
        return [pool[slots(head, num_rows), 1].tolist() for head in range(num_heads)]

    for stage in range(count):
        end = packing.num_dropped + schedule.budget
        new = range(end - schedule.interval if stage else 0, end)
        for head in range(num_heads):
            pool[slots(head, schedule.budget)[-len(new) :]] = [(head, position) for position in new]
        before, known = positions(schedule.budget), packing.new_evidence()
        known[:] = evidence(rng, known.shape)
        known[np.arange(known.shape[1]) >= schedule.budget + packing.surplus[:, None]] = 0
        packing, repacking = packing.compact(known, np.array(blocks) * len(packing.counts))
        for source, target in zip(*repacking.moves(), strict=True):
            pool[target] = pool[source]
        for block in blocks[schedule.num_packed :]:  # these have gone back to the pool
            pool.reshape(2 * schedule.num_blocks, -1)[block] = -1
        yield packing, before, positions(schedule.budget - schedule.interval)


@each_policy
@pytest.mark.parametrize("budget", [64, 160, 512])
@pytest.mark.parametrize("evidence", EVIDENCE.values(), ids=EVIDENCE)
def test_the_first_and_the_latest_rows_stay_and_all_that_stay_fill_their_blocks_in_order(policy, budget, evidence):
    schedule = Schedule(policy, budget)
    for _, before, after in stages(schedule, evidence):
        assert sum(map(len, after)) == NUM_HEADS * (budget - schedule.interval)
        for had, has in zip(before, after, strict=True):
            assert has == sorted(set(has) & set(had))
            assert has[:FIRST_ROWS] == list(range(FIRST_ROWS))
            assert has[-policy.recent :] == had[-policy.recent :]


@each_policy
def test_scores_depend_on_the_evidence_alone_and_leave_it_as_it_is(policy):
    evidence = np.random.default_rng(0).random((NUM_HEADS, 96), np.float32)
    evidence.flags.writeable = False
    scores = policy.score(evidence)
    assert (scores.shape, scores.dtype) == (evidence.shape, np.float32)
    assert (policy.score(np.pad(evidence, ((0, 0), (0, 64))))[:, :96] == scores).all()
    assert (policy.score(evidence[::-1])[::-1] == scores).all()


@each_policy
def test_a_policy_that_slides_keeps_no_old_row_and_the_others_give_heads_what_they_need(policy):
    *_, (packing, _, after) = stages(Schedule(policy, 160), EVIDENCE["skewed"])
    if policy.slides:
        assert after == [[*range(FIRST_ROWS), *range(320 - 128 + FIRST_ROWS, 320)]] * NUM_HEADS
        assert packing.is_dense
    else:
        assert len(after[-1]) > 128 > len(after[0])


@each_policy
def test_a_packing_survives_as_bytes_and_damage_is_noticed(policy):
    schedule = Schedule(policy, 160)
    *_, (packing, _, _) = stages(schedule, EVIDENCE["skewed"])
    data = packing.to_bytes()
    again = Packing.from_bytes(schedule, NUM_HEADS, memoryview(data))
    assert again.num_dropped == packing.num_dropped
    assert (again.grid == packing.grid).all()
    assert (again.new_evidence() == packing.new_evidence()).all()
    assert np.array_equal(again.ages, packing.ages)
    for damaged in (data[:-1], b"\x09" + data[1:], data[:10] + b"\x7f" + data[11:], data[:34] + b"\x7f" + data[35:]):
        with pytest.raises(ValueError, match="packing"):
            Packing.from_bytes(schedule, NUM_HEADS, memoryview(damaged))


def test_a_row_keeps_its_age_through_compactions():
    for packing, _, after in stages(Schedule(FADING, 160), EVIDENCE["even"]):
        assert packing.ages.tolist() == [packing.num_dropped + 128 - position for rows in after for position in rows]


def test_a_head_gets_another_page_for_even_a_few_good_rows():
    scores = np.zeros((2, 96), np.float32)
    scores[0], scores[0, 10:50], scores[1, 10:13] = 0.5, 1, 2
    assert select(Schedule(POLICIES["dms"], 96), scores, np.array([96, 96]))[1, 10:13].all()


def test_no_head_takes_more_than_a_bounded_share():
    def one_matters(rng, shape):
        return (np.arange(shape[0]) == 0)[:, None]

    *_, (packing, _, _) = stages(Schedule(POLICIES["dms"], 96), one_matters, count=40, num_heads=40)
    assert packing.counts[0] == MAX_SHARE * 2
