"""Sequences that drop rows, on a backend where one wrong row changes all that follows."""

import pytest

from kvtide.kv.table import CacheOptions
from kvtide.support.errors import InvalidRequestError
from tests.engine.fake import VOCAB_SIZE, Client, ask, make_engine, solo, text
from tests.engine.fake_heads import POLICIES, TRAINED_LENGTH, policies

each_policy = pytest.mark.parametrize("name", POLICIES)


def start(num_blocks=64, offered=None, **config):
    return Client(make_engine(num_blocks, policies=offered or policies(), **config))


def under(name, prompt, max_tokens=4, budget=96, **fields):
    return ask(prompt, max_tokens, kv_cache=CacheOptions(retention=name, budget=budget), **fields)


@each_policy
def test_a_sequence_far_longer_than_the_pool_runs_in_its_budget(name):
    client, request = start(3), under(name, text(400), 100)
    assert client.run(request).is_right(request)
    assert len(client.tokens(request)) == 100
    assert client.engine.cache.compacted.counts["compactions"] == (499 - 96 + 31) // 32
    assert client.engine.stats.preemptions == 0


def test_emptied_blocks_are_free_before_the_next_token():
    client = start(16)
    client.add(under("snapkv", text(512), budget=512))
    client.step(2)
    assert client.engine.cache.blocks.num_free == 0
    client.step()
    assert client.engine.cache.blocks.num_free == 1  # two came back, and the new row took one


@each_policy
def test_a_quarter_of_the_rows_lets_four_times_as_many_run(name):
    def most_at_once(**options):
        client, most = start(64), 0
        client.add(*(ask(text(400, seed), 112, kv_cache=CacheOptions(**options)) for seed in range(17)))
        for _ in range(40):
            client.step()
            most = max(most, client.engine.stats.running)
        assert client.engine.stats.preemptions == 0
        return most

    assert (most_at_once(), most_at_once(retention=name, budget=128)) == (4, 16)


@pytest.mark.parametrize("chunk", [5, 64])
def test_policies_and_budgets_mix_in_a_batch_without_changing_each_other(chunk):
    client, prompt = start(max_num_batched_tokens=chunk), text(170)
    requests = [ask(prompt, 30), *(under(name, prompt, 30, budget) for name in POLICIES for budget in (96, 128))]
    client.run(*requests)
    assert all(map(client.is_right, requests))
    assert len({str(client.answer(request)) for request in requests}) == len(requests)


@each_policy
def test_within_its_budget_a_sequence_is_exact_and_shares_exact_blocks(name):
    client, within, exact = start(), under(name, text(80), 17), ask(text(80), 17)
    client.run(within).run(exact)
    assert client.answer(within) == client.answer(exact) == solo(exact, policies()).answer(exact)
    assert client.cached_tokens(exact) == 64


@each_policy
def test_an_exact_request_finds_nothing_that_was_computed_after_a_row_was_dropped(name):
    client, exact = start(), ask(text(200))
    assert client.run(under(name, text(200))).run(exact).is_right(exact)
    assert client.cached_tokens(exact) == 96


@each_policy
def test_compacting_leaves_shared_blocks_as_they_are(name):
    client, exact, compacted = start(), ask(text(100), 60), under(name, text(180))
    client.add(exact)
    client.step(2)
    blocks = client.engine.scheduler.running[0].kv.table.blocks[:3]
    before = client.engine.backend.pool[blocks].copy()
    client.run(compacted)
    assert (client.engine.backend.pool[blocks] == before).all()
    assert client.is_right(exact)
    assert client.is_right(compacted)


@each_policy
def test_a_returning_conversation_goes_on_from_its_compacted_state(name):
    client, first = start(), under(name, text(300), 60)
    client.run(first)
    history = first.prompt + client.tokens(first)
    returning, edited = under(name, history + text(50, 1)), under(name, first.prompt + text(50, 2))
    for request, cached in ((returning, 352), (edited, 288)):
        computed = client.engine.stats.computed_tokens
        assert client.run(request).is_right(request)
        assert client.cached_tokens(request) == cached
        assert client.engine.stats.computed_tokens - computed == len(request.prompt) - cached + 3


@each_policy
def test_it_also_finds_the_whole_blocks_since_the_last_boundary(name):
    client, again = start(), under(name, text(700), budget=512)
    assert client.run(under(name, text(690), budget=512)).run(again).is_right(again)
    assert client.cached_tokens(again) == 672


@pytest.mark.parametrize("other", [{"budget": 128}, {"cache_salt": "salt"}, {"tenant": "other"}])
def test_compacted_state_is_found_under_no_other_budget_salt_or_tenant(other):
    client, request = start(), under("dms", text(300), **other)
    assert client.run(under("dms", text(300))).run(request).is_right(request)
    assert client.cached_tokens(request) <= 96


def test_questions_about_one_document_come_to_share_it():
    client = start()
    requests = [under("dms", text(300) + text(70, seed)) for seed in (1, 2, 3)]
    for request in requests:
        assert client.run(request).is_right(request)
    assert list(map(client.cached_tokens, requests)) == [0, 95, 288]


def test_requests_that_arrive_together_compute_their_document_once():
    client = start()
    requests = [under("dms", text(300) + text(70, seed), 1) for seed in (1, 2, 3)]
    assert all(map(client.run(*requests).is_right, requests))
    assert client.engine.stats.computed_tokens == 288 + 3 * (370 - 288)


@each_policy
@pytest.mark.parametrize("length", [192, 200])
def test_samples_share_their_prompt_and_its_logprobs(name, length):
    client, request = start(), under(name, text(length), 40, n=3, temperature=1, seed=0, prompt_logprobs=1)
    assert client.run(request).is_right(request)
    assert client.deltas[request][0].prompt_logprobs == solo(request, policies()).deltas[request][0].prompt_logprobs
    assert len(client.deltas[request][0].prompt_logprobs) == length - 1
    assert client.engine.stats.computed_tokens <= length + 2 * 32 + 3 * 39


@each_policy
def test_without_room_to_copy_the_blocks_that_two_samples_share_the_second_is_swapped_out(name):
    client, request = start(5), under(name, text(200), 40, n=2, temperature=1, seed=0)
    assert client.run(request).is_right(request)
    assert (client.engine.stats.preemptions, client.engine.cache.compacted.counts["swapped_out"]) == (1, 3)


def test_dms_computes_once_more_the_rows_that_it_found_without_their_gates():
    client, request = start(), under("dms", text(80), 60)
    assert client.run(ask(text(80))).run(request).is_right(request)
    assert client.cached_tokens(request) == 64


@each_policy
@pytest.mark.parametrize("steps", [3, 9, 17])
def test_a_compacted_sequence_is_swapped_out_and_computes_nothing_twice(name, steps):
    client, request = start(prefix_caching=False), under(name, text(212), 40)
    client.add(request)
    client.step(steps)
    client.engine.scheduler.preempt(client.engine.scheduler.running[0])
    assert client.engine.cache.blocks.num_free == 64
    client.engine.backend.pool[:] = float("nan")
    stats = client.run().engine.stats
    assert client.is_right(request)
    assert stats.computed_tokens == 212 + 39
    assert (
        client.engine.cache.compacted.counts["swapped_out"] == client.engine.cache.compacted.counts["swapped_in"] == 3
    )


@pytest.mark.parametrize("swap_blocks", [0, 3])
def test_an_urgent_request_displaces_a_compacted_one_with_or_without_room_to_swap(swap_blocks):
    client = start(4, policies(swap_blocks))
    slow, urgent = under("dms", text(200), 40), ask(text(110, 1), priority=-1)
    client.add(slow)
    client.step(10)
    client.run(urgent)
    assert client.finish_order == [urgent, slow]
    assert client.is_right(slow)
    assert client.engine.cache.compacted.counts["swapped_out"] == swap_blocks
    assert (client.engine.stats.computed_tokens == 239 + 113) == (swap_blocks > 0)


@each_policy
def test_drafts_change_nothing_also_across_boundaries(name):
    client, request = start(speculate=5), under(name, list(range(VOCAB_SIZE)) * 22, 150, budget=512)
    assert client.run(request).is_right(request)
    assert client.engine.stats.accepted_tokens > 0


def test_window_alone_outgrows_the_context_and_no_two_rows_are_further_apart_than_it():
    client = start(3, max_model_len=TRAINED_LENGTH, speculate=3)
    backend, first_row_at, distances = client.engine.backend, [0], []

    def run(step, run=backend.run):
        if step.page_lists:
            first_row_at.append(step.positions[0])
        distances.append(step.positions[-1] - first_row_at[-1])
        return run(step)

    backend.run = run
    request = under("window", text(300), 700)
    assert len(client.run(request).tokens(request)) == 700
    assert max(distances) == TRAINED_LENGTH - 1
    assert first_row_at == [0, 192, 384, 576, 768]
    with pytest.raises(InvalidRequestError, match="maximum context length is 256"):
        client.add(under("snapkv", text(300)))


def test_without_max_tokens_window_stops_after_one_context():
    client, request = start(max_model_len=100), under("window", text(300), None)
    assert len(client.run(request).tokens(request)) == 100


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("snapkv", 96)),
        ({"budget": 159}, ("snapkv", 128)),
        ({"retention": "dms"}, ("dms", 96)),
        ({"retention": "dms", "exact": True}, ("dms", 96)),
        ({"retention": "window", "budget": 10**30}, ("window", TRAINED_LENGTH)),
        ({"retention": "none"}, None),
        ({"exact": True}, None),
    ],
)
def test_a_request_overrides_the_operators_choice(options, expected):
    schedule = policies(retention="snapkv", budget=96).schedule(CacheOptions(**options))
    assert (schedule and (schedule.policy.name, schedule.budget)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retention": "window", "budget": 63}, "kv_cache.budget must be at least 64 for window, not 63"),
        ({"retention": "dms", "budget": -1}, "at least 64"),
        ({"retention": "h2o", "budget": 96}, "must be one of window, snapkv, dms or none, not 'h2o'"),
        ({"retention": "", "budget": 96}, "must be one of"),
        ({"retention": "window"}, "needs kv_cache.budget"),
        ({"budget": 96}, "needs a policy"),
        ({"retention": "none", "budget": 96}, "needs a policy"),
        ({"retention": "window", "budget": 96.0}, "must be an integer"),
        ({"retention": "window", "budget": True}, "must be an integer"),
        ({"retention": ["window"], "budget": 96}, "must be a policy's name"),
        ({"retention": "dms", "budget": 160}, "a --kv-budget that the pool holds"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, message):
    with pytest.raises(InvalidRequestError, match=message):
        start(4).add(ask(text(200), kv_cache=CacheOptions(**options)))
