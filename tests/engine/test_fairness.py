"""What one tenant, or one call with many samples, may take while others want it too."""

import math
from collections import Counter

import pytest

from kvtide.engine.scheduling.costs import StepCosts
from kvtide.kv import keys
from tests.engine.fake import Client, ask, make_engine, text


def flood(count, max_tokens=60, length=10, **fields):
    return [ask(text(length, seed), max_tokens, **fields) for seed in range(count)]


def seats(client):
    return Counter(runner.group.request.tenant for runner in client.engine.scheduler.running)


@pytest.mark.parametrize(
    ("hog", "other"),
    [({"tenant": "a"}, "b"), ({"tenant": "a", "priority": -(10**9)}, "b"), ({"call": "batch"}, "")],
    ids=["tenant", "priority", "call"],
)
@pytest.mark.parametrize(("num_blocks", "num_seats"), [(64, 8), (12, 64)], ids=["seats", "blocks"])
def test_a_newcomer_starts_at_once_however_often_and_no_answer_changes(hog, other, num_blocks, num_seats):
    client, many = Client(make_engine(num_blocks, max_num_seqs=num_seats)), flood(30, **hog)
    client.add(*many)
    for seed in range(20):
        client.step(2)
        client.add(short := ask(text(40, 100 + seed), 1, tenant=other))
        client.step()
        assert short in client.finish_order
    assert all(map(client.run().is_right, many))


def test_a_lone_tenant_has_every_seat_and_several_have_equal_shares():
    client = Client(make_engine(max_num_seqs=12))
    for tenant, expected in ("a", 12), ("b", 6), ("c", 4):
        client.add(*flood(20, tenant=tenant))
        client.step(3)
        assert set(seats(client).values()) == {expected}
    assert client.engine.stats.preemptions == 6 + 4


def test_tenants_take_turns_at_one_seat():
    client = Client(make_engine(max_num_seqs=1)).run(*flood(3, 2, tenant="a"), *flood(3, 2, tenant="b"))
    assert "".join(request.tenant for request in client.finish_order) == "ababab"


def test_a_large_call_keeps_some_seats_under_a_stream_of_small_ones():
    client, many = Client(make_engine(max_num_seqs=8)), flood(10, 5, call="batch")
    client.add(*many)
    for seed in range(30):
        client.add(*(ask(text(5, seed), 20) for _ in range(2)))
        client.step()
    assert set(many) <= set(client.finish_order)


def test_samples_that_wait_for_their_prompt_hold_nobody_up():
    client, short = Client(make_engine(max_num_batched_tokens=64)), ask(text(5, 1), 1)
    client.add(ask(text(400), n=100), short)
    client.step()
    assert client.finish_order == [short]


@pytest.mark.parametrize("hog", [{"length": 10}, {"length": 20, "priority": -5}, {"length": 400}])
def test_another_tenant_gets_half_of_each_step(hog):
    client, other = Client(make_engine(512, max_num_batched_tokens=32)), ask(text(64, 99), 1, tenant="b")
    client.add(*flood(31, 200, tenant="a", **hog))
    client.step(40)
    client.add(other)
    client.step(4)
    assert client.finish_order == [other]


def test_slow_steps_of_bulk_work_shrink_and_most_while_somebody_wants_little():
    engine = make_engine(256, costs=StepCosts(0.01, (0.002,)))
    run, sizes = engine.backend.run, []
    engine.backend.run = lambda step: sizes.append(len(step.tokens)) or run(step)
    client = Client(engine)
    client.add(ask(text(3000)))
    client.step(2)
    client.add(ask(text(4, 1), 2))
    client.step(3)
    assert sizes == pytest.approx([90, 90, 30 + 4, 30 + 1, 90], abs=3)


def test_a_paused_call_draws_nothing_gives_way_and_goes_on_with_the_same_answer():
    client, slow = Client(make_engine(4)), ask(text(70), 30, call="stream")
    client.add(slow)
    client.step(3)
    client.engine.scheduler.set_paused("stream", True)
    client.step(3)
    assert client.engine.pause == math.inf
    client.add(other := ask(text(100, 1)))
    client.step(10)
    assert (len(client.tokens(slow)), client.finish_order) == (3, [other])
    client.engine.scheduler.set_paused("stream", False)
    assert client.run().is_right(slow)


def test_a_prompt_is_hashed_once_and_its_biases_kept_once_for_all_samples(monkeypatch):
    digests, digest = [], keys._digest
    monkeypatch.setattr(keys, "_digest", lambda *given, **named: digests.append(1) or digest(*given, **named))
    engine = make_engine()
    client = Client(engine)
    client.add(ask(text(4 * 32), 1, n=16, logit_bias={1: 2, 3: 4}))
    tables = {sequence.edits.after(0).ctypes.data for sequence in engine.scheduler.shares.waiting}
    client.run()
    assert (len(digests), len(tables)) == (1 + 4, 1)
