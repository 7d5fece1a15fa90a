"""Who skips pages, and what the cache keeps of it. In the fake backends, a budget changes a row and all that follow."""

import pytest

from kvtide.engine.scheduling.costs import Work
from kvtide.kv.read_budget import ReadPolicy
from kvtide.kv.table import CacheOptions
from kvtide.support.errors import InvalidRequestError
from tests.engine.fake import Client, ask, make_engine, solo, text
from tests.engine.fake_heads import policies
from tests.kv.rig import Rig, Store

PROMPT = text(150)
BUDGET = CacheOptions(read_budget=128)
MIXES = [None, "full+window", "full+window+state"]


def alone(prompt, max_tokens, **options):
    request = ask(prompt, max_tokens, kv_cache=CacheOptions(**options))
    return solo(request).answer(request)[0]


@pytest.mark.parametrize(("length", "budget", "num_exact"), [(150, 128, 1), (100, 128, 29), (100, 141, 42)])
def test_the_first_token_to_skip_follows_both_the_prompt_and_the_budget(length, budget, num_exact):
    exact, budgeted = alone(PROMPT[:length], 50), alone(PROMPT[:length], 50, read_budget=budget)
    assert budgeted[:num_exact] == exact[:num_exact]
    assert budgeted[num_exact] != exact[num_exact]


def test_a_budget_that_covers_the_context_changes_nothing_and_its_rows_are_exact():
    client, request = Client(make_engine()), ask(PROMPT, 51, kv_cache=CacheOptions(read_budget=200))
    assert client.run(request).answer(request)[0] == alone(PROMPT, 51)
    sequel = ask(PROMPT + client.tokens(request), kv_cache=CacheOptions(exact=True))
    assert client.run(sequel).cached_tokens(sequel) == 192
    assert not client.engine.stats.budget.tokens


@pytest.mark.parametrize(
    ("asked", "retention", "expected"),
    [
        ({}, None, 256),
        ({"read_budget": 128}, None, 128),
        ({"read_budget": 0}, None, 0),
        ({"exact": True}, None, 0),
        ({"exact": True, "read_budget": 128}, None, 0),
        ({"retention": "none"}, None, 256),
        ({"retention": "window", "budget": 96}, None, 0),
        ({"read_budget": 128}, "window", 128),
    ],
)
def test_a_request_displaces_the_operators_choice_and_exact_wins(asked, retention, expected):
    options, offered = CacheOptions(**asked), policies(retention=retention, budget=retention and 96)
    drops_rows = offered.schedule(options) is not None
    assert ReadPolicy(budget=None if retention else 256).budget_of(options, drops_rows=drops_rows) == expected


@pytest.mark.parametrize("asked", [{"exact": True}, {"read_budget": 0}, {"read_budget": 128}])
def test_a_request_that_says_what_to_read_keeps_all_its_rows(asked):
    assert policies(retention="window", budget=96).schedule(CacheOptions(**asked)) is None


def test_a_budget_is_refused_beside_retention_and_where_it_cannot_work():
    with pytest.raises(InvalidRequestError, match="leave out one or the other"):
        make_engine(policies=policies()).add(
            ask([1], kv_cache=CacheOptions(read_budget=128, retention="dms", budget=96))
        )
    lacking = ReadPolicy(obstacle="no tide")
    with pytest.raises(InvalidRequestError, match="read_budget cannot be used: no tide"):
        lacking.budget_of(BUDGET, drops_rows=False)
    assert lacking.budget_of(CacheOptions(read_budget=128, exact=True), drops_rows=False) == 0


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("length", "budget", "num_common"), [(150, 128, 128), (70, 170, 160)])
def test_prompts_are_shared_and_no_later_one_finds_a_row_that_skipped(mix, length, budget, num_common):
    options, prompt = CacheOptions(read_budget=budget), PROMPT[:length]
    rig = Rig(store := Store(), mix=mix, kv_warming=True)
    rig.run(first := ask(prompt, 280 - length, kv_cache=options))
    assert rig.is_right(first)
    assert mix or len(store) == rig.engine.stats.cached_blocks == num_common // 32
    sequel = prompt + rig.tokens(first)
    assert Rig(store, mix=mix).ask(sequel, 3, kv_cache=options) == num_common, "from the tier"
    for writer in rig.offloader.writers:
        writer.connector.tier.failing = {"contains", "get"}
    assert rig.ask(sequel, 3) == num_common, "from the pool"
    assert rig.ask(sequel, 3, kv_cache=options) == 256
    assert not rig.engine.stats.recomputed_after_eviction


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_preempted_sequence_finds_its_own_rows_or_computes_them_as_before(mix, prefix_caching):
    client = Client(make_engine(mix=mix, prefix_caching=prefix_caching))
    client.add(request := ask(PROMPT, 100, kv_cache=BUDGET))
    client.step(80)
    client.engine.scheduler.preempt(client.engine.scheduler.running[0])
    assert client.run().is_right(request)
    assert client.engine.stats.recomputed_after_preemption == (229 - 224 if prefix_caching else 229)


@pytest.mark.parametrize("config", [{"speculate": 5}, {"overlaps": True}, {"max_num_batched_tokens": 7}], ids=str)
def test_drafts_samples_and_neighbours_change_nothing(config):
    prompt = (list(range(24)) * 6)[:120]
    budgets = [CacheOptions(read_budget=rows) for rows in (0, 128, 130, 160)]
    requests = [ask(prompt, 70, n=2, temperature=0.3, seed=1, kv_cache=options) for options in budgets]
    client = Client(make_engine(**config)).run(*requests)
    assert all(map(client.is_right, requests))
    assert len({str(client.answer(request)) for request in requests}) == len(requests)
    assert bool(client.engine.stats.accepted_tokens) == ("speculate" in config)
    assert bool(client.engine.backend.num_ahead) == ("overlaps" in config)


def test_a_step_is_priced_by_what_it_reads():
    def last_work(options):
        engine, seen = make_engine(), []
        engine.scheduler.estimator.observe = lambda work, seconds: seen.append(work)
        Client(engine).run(ask(text(1600), 2, kv_cache=options))
        return seen[-1]

    assert last_work(CacheOptions()) == Work(1, 1, 1600, 1600)
    assert last_work(BUDGET) == Work(1, 1, 128 + 200, 128 + 200)
