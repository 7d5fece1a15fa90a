"""Drafts change no answer, come only from text that their caller may see, and are as long as pays."""

import random

import pytest

from kvtide.engine.scheduling.costs import StepCosts
from kvtide.engine.speculation.drafter import Drafter, first_logits
from kvtide.engine.speculation.history import MAX_PASSAGE, History, as_text
from kvtide.kv.table import CacheOptions
from kvtide.support.errors import KVRangeError
from tests.engine.fake import VOCAB_SIZE, Client, ask, make_engine, text

CYCLE = list(range(VOCAB_SIZE)) * 3
MEMORY_BOUND, COMPUTE_BOUND = StepCosts(1, (0.1,)), StepCosts(1, (1,))


def unguessable(**fields):
    """Its reply is close to uniform noise, and the same each time."""
    return ask([1, 2, 3], 60, temperature=50, seed=7, **{"cache_salt": "ours"} | fields)


def looping(max_tokens=150, **fields):
    return ask([5] * 8, max_tokens, logit_bias={5: 100}, **fields)


def steps_of(client, request):
    return len(client.run(request).deltas[request])


@pytest.mark.parametrize("temperature", [0, 0.4])
@pytest.mark.parametrize(
    "fields",
    [{}, {"repetition_penalty": 1.1}, {"frequency_penalty": 0.02, "presence_penalty": 0.3, "min_tokens": 99, "n": 2}],
)
def test_drafts_change_no_output_and_rejected_rows_are_given_back(temperature, fields):
    request = ask(CYCLE, 140, temperature=temperature, seed=1, **fields)
    client = Client(make_engine(speculate=6, eos_token_ids=frozenset({7} if "n" in fields else ()))).run(request)
    stats = client.engine.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert len(client.deltas[request]) == stats.generated_tokens - stats.accepted_tokens
    plain = Client(make_engine(eos_token_ids=client.engine.config.eos_token_ids)).run(request)
    assert client.answer(request) == plain.answer(request)
    sequel = ask(request.prompt + client.tokens(request))
    assert client.run(sequel).cached_tokens(sequel) == plain.run(sequel).cached_tokens(sequel) > len(CYCLE)
    assert client.answer(sequel) == plain.answer(sequel)


@pytest.mark.parametrize(
    ("first", "second", "is_found"),
    [
        ({}, {}, True),
        ({"tenant": "a", "cache_salt": "s"}, {"tenant": "a", "cache_salt": "s"}, True),
        ({}, {"leaves_text": False}, True),
        ({"tenant": "a"}, {"tenant": "b"}, False),
        ({"cache_salt": "s"}, {}, False),
        ({}, {"cache_salt": ""}, False),
        ({"cache_salt": ""}, {"cache_salt": ""}, False),
        ({"leaves_text": False}, {}, False),
        ({"kv_cache": CacheOptions(store=False)}, {}, False),
    ],
)
def test_an_earlier_reply_is_drafted_only_where_its_blocks_could_be_hit(first, second, is_found):
    client = Client(make_engine(speculate=8))
    cold = steps_of(client, unguessable(**first))
    again = steps_of(client, unguessable(**second))
    assert cold > 50 and (again < 15 if is_found else again == cold)


def test_nothing_is_kept_without_prefix_caching():
    client = Client(make_engine(speculate=8, prefix_caching=False))
    assert steps_of(client, unguessable()) == steps_of(client, unguessable()) > 50


def test_clearing_the_cache_forgets_one_tenants_text_also_for_its_running_requests():
    client = Client(make_engine(speculate=8)).run(unguessable(tenant="a"), unguessable(tenant="b"))
    client.add(running := unguessable(tenant="a"))
    client.step(4)
    assert 8 < len(client.tokens(running)) < 30
    client.engine.reset_cache("a", tiers=False)
    assert len(client.run().deltas[running]) > 30
    assert steps_of(client, unguessable(tenant="a")) > 50
    assert steps_of(client, unguessable(tenant="b")) < 15


def test_a_chat_adds_each_turn_to_the_history_once(monkeypatch):
    added = []
    monkeypatch.setattr(History, "add", lambda _, text, start, *rest: added.append(len(text) - start))
    client, chat = Client(make_engine(speculate=4)), text(640)
    for _ in range(3):
        request = ask(chat, 33, n=2, cache_salt="ours")
        chat = chat + client.run(request).tokens(request) + text(31)
    assert sorted(added) == [33, 33, 33, 65, 65, 673]


def test_the_history_finds_the_longest_suffix_and_keeps_only_the_latest_text():
    history, passages = History(2**12), [as_text(range(start, start + 1000)) for start in range(52_000, 62_000, 1000)]
    history.add("the tide is out; ", 0, b"", "")
    history.add("my answer is no; ", 0, b"", "")
    assert history.find("say the tide is ", b"") == ("the tide is out; ", 12)
    for passage in passages:  # some of these tokens are surrogates as characters
        history.add(passage, 0, b"", "")
    for number, passage in enumerate(passages):
        found = [history.find(passage[:at], b"") for at in range(20, 1000, 7)]
        assert all(each in (None, (passage, at)) for each, at in zip(found, range(20, 1000, 7), strict=True))
        assert sum(map(bool, found)) > 35 if number >= 6 else not any(found)
    history = History()
    history.add(long := as_text(range(3 * MAX_PASSAGE)), 0, b"", "")
    assert len(history.find(long[:-9], b"")[0]) == MAX_PASSAGE


@pytest.mark.parametrize("edit", [[900], [900, 901, 902], []], ids=["replaced", "longer", "deleted"])
def test_a_copy_is_resumed_after_an_edit_though_its_next_token_stands_later_too(edit):
    original = list(range(100, 140))
    drafter = Drafter(as_text([*original, 121, 7, 8]), b"", None, first_logits(), 4, None)
    for token in [*original[:20], *edit, 121]:
        drafter.guess(0)
        drafter.observe(token)
    assert drafter.guess(0).tokens == [122, 123, 124, 125]


def test_a_sequence_keeps_no_more_of_its_text_than_twice_its_reach():
    drafter = Drafter("a", b"", None, first_logits(), 4, 50)
    for token in [*random.Random(0).choices(range(9), k=500), *range(10, 30), *range(10, 20)]:
        drafter.guess(0)
        drafter.observe(token)
    assert len(drafter.text) <= 100 and drafter.guess(0).tokens == [20, 21, 22, 23]


def test_drafts_grow_while_they_are_right_and_stop_where_they_are_wrong_or_rows_are_dear():
    def run(costs, request):
        client = Client(make_engine(speculate=32, costs=costs)).run(request)
        return [len(delta.tokens) for delta in client.deltas[request]], client.engine.stats.drafted_tokens

    lengths, _ = run(MEMORY_BOUND, looping())
    assert 1 < lengths[1] < 10 < max(lengths)
    assert run(COMPUTE_BOUND, looping())[1] == 0
    assert run(MEMORY_BOUND, ask(CYCLE, 300, temperature=50, seed=1))[1] < 60


def test_a_long_draft_is_made_where_a_short_one_would_not_pay():
    experts = StepCosts(1, (1, 0.5, 0.1))
    client = Client(make_engine(speculate=32, costs=experts))
    assert steps_of(client, looping()) < 20


def test_a_stream_that_copies_drafts_less_beside_others():
    def longest(*others):
        client = Client(make_engine(speculate=32, costs=MEMORY_BOUND)).run(request := looping(), *others)
        return sorted(len(delta.tokens) for delta in client.deltas[request])[len(client.deltas[request]) // 2]

    assert longest() > 2 * longest(*(ask([seed], 90, temperature=50, seed=seed) for seed in range(3))) > 2


def test_drafts_fit_the_step():
    client, sizes = Client(make_engine(speculate=32, max_num_batched_tokens=10)), []
    run = client.engine.backend.run
    client.engine.backend.run = lambda step: sizes.append(len(step.tokens)) or run(step)
    client.run(looping(40, n=3))
    assert max(sizes) == 10


@pytest.mark.parametrize("mix", [None, "full+state"])
@pytest.mark.parametrize("is_a_guess", [True, False])
def test_a_value_out_of_range_fails_a_request_only_if_no_guess_caused_it(mix, is_a_guess):
    client, request = Client(make_engine(speculate=4, mix=mix)), ask(CYCLE, 60)
    run = client.engine.backend.run

    def overflowing(step):
        is_hit = step.positions[0] > len(CYCLE) + 30 and (len(step.draws) > 1 or not is_a_guess)
        return run(step)._replace(out_of_range=[0] * bool(is_hit))

    client.engine.backend.run = overflowing
    client.run(request)
    if is_a_guess:
        assert client.is_right(request) and client.engine.stats.preemptions == 1
    else:
        assert isinstance(client.deltas[request][-1].error, KVRangeError)


@pytest.mark.parametrize("length", [24, 25, 26, 30])
def test_a_model_with_state_leaves_the_snapshot_that_it_would_without_drafts(length):
    client, request = Client(make_engine(speculate=32, mix="full+state")), looping(32 + length)
    sequel = ask(request.prompt + client.run(request).tokens(request) + [1])
    assert client.engine.stats.accepted_tokens > 32
    assert client.run(sequel).cached_tokens(sequel) == (8 + 32 + length - 1) // 32 * 32
