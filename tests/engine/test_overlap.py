"""The next step is submitted while the last one runs."""

import threading
from itertools import takewhile

import numpy as np
import pytest

from kvtide.engine.scheduling.costs import StepCosts
from kvtide.kv.table import CacheOptions
from kvtide.support.errors import StepMemoryError
from tests.engine.fake import Client, ask, make_engine, solo, text
from tests.engine.fake_heads import POLICIES, policies

SAMPLED = {"temperature": 1, "seed": 3}


def count_steps(engine):
    steps, run = [], engine.backend.run
    engine.backend.run = lambda step: steps.append(step) or run(step)
    return steps


@pytest.mark.parametrize(
    "fields",
    [{}, SAMPLED | {"n": 2, "logit_bias": {3: 1}}, {"frequency_penalty": 1}, {"prompt_logprobs": 1}],
    ids=str,
)
@pytest.mark.parametrize("mix", [None, "full+window+state"])
def test_all_steps_but_the_first_overlap_while_requests_come_and_go(fields, mix):
    client = Client(make_engine(overlaps=True, max_num_batched_tokens=32, mix=mix))
    steps, requests = count_steps(client.engine), [ask(text(20), 70, **fields)]
    requests += [ask(text(10 + 25 * seed, seed), 2 * seed, **fields) for seed in range(4)]
    for request in requests:
        client.add(request)
        client.step(3)
    client.run()
    assert client.engine.backend.num_ahead == len(steps) - 1
    for request in requests:
        assert client.is_right(request)
        assert client.deltas[request][0].prompt_logprobs == client.solo(request).deltas[request][0].prompt_logprobs


@pytest.mark.parametrize("retention", POLICIES)
def test_a_sequence_sits_out_a_step_to_be_compacted_and_the_others_go_on(retention):
    client = Client(make_engine(overlaps=True, policies=policies()))
    steps, kept = count_steps(client.engine), CacheOptions(retention=retention, budget=96)
    requests = ask(text(9), 110), ask(text(130, 1), 70, kv_cache=kept)
    client.run(*requests)
    assert all(map(client.is_right, requests)) and client.engine.cache.compacted.counts["compactions"] == 4
    assert client.engine.backend.num_ahead == len(steps) - 1 == 109


@pytest.mark.parametrize(("copies", "drafts"), [(False, False), (True, True)])
def test_a_draft_must_pay_for_the_overlap_that_it_costs(copies, drafts):
    """The fake clock makes the host's part of a step about as long as the backend's."""
    client = Client(make_engine(overlaps=True, speculate=8, costs=StepCosts(5e-4, (1e-9,))))
    request = ask(text(200), 60, **({"logit_bias": {3: 100}} if copies else {"temperature": 50, "seed": 1}))
    assert client.run(request).is_right(request)
    assert client.engine.stats.accepted_tokens > 40 if drafts else client.engine.backend.num_ahead >= 55


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_step_without_memory_fails_its_own_requests_and_leaves_no_rows_behind(overlaps):
    client = Client(make_engine(overlaps=overlaps, max_num_batched_tokens=64))
    client.engine.backend.starves = lambda step: 64 in step.positions
    failing, other, again = ask(text(140)), ask(text(30, 1)), ask(text(140))
    client.add(failing)
    client.step()
    client.step(not overlaps)
    client.run(other)
    assert [type(delta.error) for delta in client.deltas[failing]] == [StepMemoryError]
    assert client.engine.cache.blocks.num_free == 64
    del client.engine.backend.starves
    assert client.run(again).is_right(again) and client.is_right(other) and client.cached_tokens(again) == 64


class Alternating:
    """A grammar: odd and even tokens in turn, but the 9th to the 14th are 3. The 20th's mask waits for `is_due`."""

    failure, first_mask = None, np.array([0x555555], np.int32)

    def __init__(self):
        self.is_due = threading.Event()

    def start(self):
        drawn = []

        def advance(tokens, guess, limit):
            drawn.extend(tokens)
            assert len(drawn) != 19 or self.is_due.wait(10)
            draft = [3] * (14 - len(drawn)) if len(drawn) >= 8 else []
            places = range(len(drawn), len(drawn) + len(draft[:limit]) + 1)
            masks = [[1 << 3 if 8 <= at < 14 else 0x555555 << at % 2] for at in places]
            return np.array(masks, np.int32), draft[:limit], [True] * len(draft[:limit])

        return advance


@pytest.mark.parametrize("mix", [None, "full+window", "full+state"])
def test_a_grammar_overlaps_drafts_what_it_forces_and_delays_nobody_with_a_late_mask(mix):
    client, grammar = Client(make_engine(overlaps=True, speculate=8, mix=mix)), Alternating()
    request, other = ask(text(25), 24, grammar=grammar), ask(text(9), 60, temperature=50, seed=1)
    client.add(request, other)
    for _ in takewhile(lambda _: len(client.tokens(request)) < 19, range(20_000)):
        client.step()
    before = len(client.tokens(other))
    client.step(5)
    assert len(client.tokens(request)) == 19 and len(client.tokens(other)) >= before + 5
    grammar.is_due.set()
    assert client.run().is_right(request) and client.is_right(other)
    assert [token % 2 for token in client.tokens(request)] == [at % 2 or 8 <= at < 14 for at in range(24)]
    assert client.engine.stats.accepted_tokens >= 3
    assert mix == "full+state" or client.engine.backend.num_ahead >= 50


class SixthIsForced:
    stopped, stop_string, count = False, None, 0
    forced_token = property(lambda self: 3 if self.count == 5 else None)
    num_unforced = property(lambda self: 5 - self.count if self.count <= 5 else 99)
    flush, take = str, lambda self: ([], 0)

    def push(self, token, may_stop):
        self.count += 1
        return ""


def test_a_step_that_runs_ahead_draws_the_token_that_a_reader_forces():
    request = ask(text(20), 12)
    request.new_reader = SixthIsForced
    client = Client(make_engine(overlaps=True)).run(request)
    assert client.tokens(request)[5] == 3
    assert client.engine.backend.num_ahead == 11


@pytest.mark.parametrize("ending", ["stop", "abort"])
def test_a_sequence_that_ends_under_a_submitted_step_gets_nothing_of_it(ending):
    stays, whole = ask(text(30, 1), 40), ask(text(30), 40)
    tokens = solo(whole).tokens(whole)
    ends = ask(text(30), 40, stop_token_ids=[tokens[4]] * (ending == "stop"))
    client = Client(make_engine(overlaps=True))
    client.add(stays, ends)
    client.step(5)
    client.engine.abort(ends)
    late = ask(text(60, 2))
    client.run(late)
    assert client.tokens(ends) == tokens[: tokens.index(tokens[4]) + 1 if ending == "stop" else 5]
    assert client.is_right(stays) and client.is_right(late)
    assert client.finish_order.index(late) < client.finish_order.index(stays)
