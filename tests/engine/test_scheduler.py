import math

import pytest

from kvtide.engine.scheduling.admission import MAX_OVERTAKES
from kvtide.engine.scheduling.costs import StepCosts, Work
from kvtide.engine.scheduling.policy import PLACES_PER_DOUBLING
from kvtide.support.errors import InvalidRequestError
from tests.engine.fake import Client, ask, make_engine, text


def test_two_seven_block_prompts_in_a_pool_of_ten_both_finish_without_recomputation():
    requests = [ask(text(7 * 32, seed), 40) for seed in range(2)]
    client = Client(make_engine(10)).run(*requests)
    assert all(map(client.is_right, requests))
    assert client.engine.stats.computed_tokens == 2 * (7 * 32 + 39)


def test_sequences_that_outgrow_the_pool_take_turns_with_bounded_recomputation():
    requests = [ask(text(40, seed), 200) for seed in range(3)]
    client = Client(make_engine(10)).run(*requests)
    assert all(map(client.is_right, requests))
    assert 0 < client.engine.stats.preemptions <= 4
    assert client.engine.stats.computed_tokens < 1.5 * 3 * 240


def test_a_prompt_larger_than_the_pool_is_refused_at_once():
    with pytest.raises(InvalidRequestError, match="the pool holds 128 tokens but this prompt has 129"):
        make_engine(4).prepare(ask(text(129)))


def test_a_sequence_may_fill_the_whole_pool_and_then_ends():
    request = ask(text(120), 1000)
    client = Client(make_engine(4)).run(request)
    assert len(client.tokens(request)) == 9
    assert client.deltas[request][-1].finish_reason == "length"


def test_small_requests_pass_a_large_one_but_cannot_starve_it():
    client = Client(make_engine(12))
    client.add(ask(text(100, 1), 20))
    client.step()
    large = ask(text(11 * 32, 2))
    client.add(large)
    for seed in range(3, 100):  # they overlap, so the pool never empties by itself
        client.add(ask(text(10, seed), 3))
        client.step()
    client.run()
    assert 1 < client.finish_order.index(large) <= 1 + PLACES_PER_DOUBLING * math.log2(11) + MAX_OVERTAKES
    assert client.is_right(large)


@pytest.mark.parametrize("ending", ["finish", "abort"])
def test_blocks_are_back_within_the_step_and_a_waiting_request_starts_in_the_next(ending):
    client = Client(make_engine(4))
    first, second = ask(text(100, 1), 3), ask(text(100, 2))
    client.add(first, second)
    client.step(2)
    assert (client.engine.stats.held_blocks, client.engine.stats.waiting) == (4, 1)
    client.step() if ending == "finish" else client.engine.abort(first)
    assert client.engine.stats.held_blocks == 0
    client.step()
    assert len(client.tokens(second)) == 1


@pytest.mark.parametrize(("steps", "cached"), [(0, 0), (1, 64), (5, 192)], ids=["queued", "prefilling", "decoding"])
def test_an_abort_frees_blocks_but_keeps_what_was_computed(steps, cached):
    client = Client(make_engine(max_num_batched_tokens=64))
    dropped, again = ask(text(200), 50), ask(text(200))
    client.add(dropped)
    client.step(steps)
    client.engine.abort(dropped)
    assert not client.engine.has_work
    assert client.engine.stats.held_blocks == 0
    assert client.run(again).cached_tokens(again) == cached
    assert client.is_right(again)


def test_a_long_prompt_does_not_freeze_a_stream():
    client = Client(make_engine(max_num_batched_tokens=32))
    stream, long = ask(text(5, 1), 50), ask(text(600, 2))
    client.add(stream)
    client.step()
    client.add(long)
    client.step(10)
    assert (len(client.tokens(stream)), client.tokens(long)) == (11, [])
    assert client.engine.stats.computed_tokens == 5 + 10 * 32


def test_a_short_prompt_does_not_wait_for_a_long_one():
    client = Client(make_engine(max_num_batched_tokens=32))
    short = ask(text(10, 1))
    client.add(ask(text(600, 2)), short)
    client.step()
    assert len(client.tokens(short)) == 1


@pytest.mark.parametrize(("policy", "order"), [("weighed", [2, 1, 0]), ("fcfs", [0, 1, 2])])
@pytest.mark.parametrize("num_seats", [1, 8], ids=["queued", "admitted"])
def test_prompts_go_in_order_of_their_uncached_work(policy, order, num_seats):
    engine = make_engine(max_num_seqs=num_seats, max_num_batched_tokens=32, scheduling_policy=policy)
    client = Client(engine).run(ask(text(256), 1))
    requests = [ask(prompt, 1) for prompt in (text(200, 1), text(100, 2), text(256) + text(40, 3))]
    assert client.run(*requests).finish_order[1:] == [requests[at] for at in order]


@pytest.mark.parametrize("num_seats", [1, 8])
@pytest.mark.parametrize("step_tokens", [128, 32], ids=["ordinary", "bulk"])
def test_the_longest_prompt_is_answered_within_its_bound_among_short_ones_at_90_percent_of_capacity(
    num_seats, step_tokens
):
    costs, now, length = StepCosts(1, (0.01, 0.02, 0.25)), 0, 512
    engine = make_engine(costs=costs, max_model_len=length, max_num_seqs=num_seats, max_num_batched_tokens=step_tokens)
    run = engine.backend.run

    def timed(step):
        nonlocal now
        now += costs.seconds(Work.of(step))
        return run(step)

    engine.backend.run = timed
    client = Client(engine).run(*(ask(text(16, seed), 2) for seed in range(16)))
    gap, start, shorts = now / 16 / 0.9, now, []
    client.add(longest := ask(text(length - 1), 1), ask(text(16, 99), 2))
    places = PLACES_PER_DOUBLING * math.log2(length / 32) + MAX_OVERTAKES
    while longest not in client.finish_order:
        assert now - start < (places + 1) * gap + length / 4 * costs.for_rows(4 + num_seats)
        while start + len(shorts) * gap <= now:
            shorts.append(ask(text(16, 100 + len(shorts)), 2))
            client.add(shorts[-1])
        client.step()
    if num_seats == 1 or step_tokens == 128:  # in bulk it has half of each step, and those after it have the rest
        assert len(set(shorts) & set(client.finish_order)) <= places


def test_an_endless_queue_of_short_prompts_passes_a_long_one_only_so_often():
    client, shorts = Client(make_engine(max_num_seqs=1)), [ask([1], 1) for _ in range(60)]
    client.run(long := ask(text(256), 1), *shorts)
    assert client.finish_order.index(long) == 3 * PLACES_PER_DOUBLING - 1


def test_waiting_requests_start_in_order_of_priority_and_then_of_arrival():
    requests = [ask(text(10, seed), priority=priority) for seed, priority in enumerate([1, 0, -1, 0])]
    client = Client(make_engine(max_num_seqs=1)).run(*requests)
    assert client.finish_order == [requests[index] for index in (2, 1, 3, 0)]


def test_an_urgent_request_preempts_and_changes_no_answer():
    client = Client(make_engine(8))
    slow, urgent = ask(text(150, 1), 50), ask(text(150, 2), priority=-1)
    client.add(slow)
    client.step(5)
    client.run(urgent)
    assert client.finish_order == [urgent, slow]
    assert client.engine.stats.preemptions == 1
    assert client.is_right(slow)


def test_nothing_is_preempted_for_a_request_that_still_would_not_fit():
    client = Client(make_engine(12))
    client.add(ask(text(200, 1), 20, priority=-2), ask(text(10, 2), 15))
    client.step(2)
    client.run(ask(text(250, 3), priority=-1))
    assert client.engine.stats.preemptions == 0


def test_a_stream_of_urgent_requests_does_not_starve_the_others():
    client = Client(make_engine(max_num_seqs=1))
    patient = ask([1], 1, priority=1)
    client.add(patient)
    for _ in range(1100):
        client.add(ask([2], 1))
        client.step()
    assert patient in client.finish_order
