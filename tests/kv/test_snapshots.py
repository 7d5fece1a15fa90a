"""Compacted state in the tiers."""

import numpy as np
import pytest

from kvtide.kv.table import CacheOptions
from kvtide.kv.tiers.base import Item
from tests.engine.fake import ask, text
from tests.engine.fake_heads import POLICIES, policies
from tests.engine.fake_hybrid import MIXES
from tests.kv.rig import Rig, Store, stored

DMS = policies(retention="dms", budget=96)
PROMPT = text(300)


def records(store):
    keys = [entry.key for entry in store.tier.entries()]
    return dict(zip(keys, map(bytes, store.tier.get(keys)), strict=True))


@pytest.mark.parametrize("name", POLICIES)
def test_after_a_restart_a_conversation_goes_on_from_a_tier(name):
    offered = policies(retention=name, budget=96)
    rig, request = Rig(stored(PROMPT, policies=offered), policies=offered), ask(PROMPT + text(40, 1), 1)
    assert rig.run(request).engine.stats.computed_tokens == 340 - 288
    assert (request.trace.pool_tokens, request.trace.tier_tokens) == (0, {0: 288})
    assert rig.is_right(request)


def test_state_that_left_the_pool_comes_back_and_moves_up_to_a_faster_tier():
    fast, slow = Store(), stored(PROMPT, policies=DMS)
    rig = Rig(fast, slow, num_blocks=3, policies=DMS)
    assert rig.ask(PROMPT) == 288
    rig.ask(text(200, 1))
    slow.failing = {"contains", "get"}
    assert rig.ask(PROMPT) == 288


def test_whichever_record_is_lost_or_damaged_the_answer_is_right_and_the_tier_heals():
    whole = records(stored(PROMPT, policies=DMS))
    assert len(whole) == 3 + 2 + 1  # exact blocks, packed blocks, the packing
    outcomes = []
    for victim in whole:
        for damage in ([], [Item(victim, [whole[victim][:-1] + bytes([whole[victim][-1] ^ 1])])]):
            store = Store()
            store.tier.put([Item(key, [data]) for key, data in whole.items() if key != victim] + damage)
            outcomes.append(Rig(store, policies=DMS).ask(PROMPT))
            assert Rig(store, policies=DMS).ask(PROMPT) == 288
    assert sorted(outcomes) == [0] * 6 + [288] * 6


@pytest.mark.parametrize("num_answers", [0, 1, 2])
def test_a_tier_that_falls_silent_costs_a_short_wait(num_answers):
    rig, request = Rig(stored(PROMPT, policies=DMS), policies=DMS), ask(PROMPT)
    rig.held = {"kvtide-load"}
    rig.add(request)
    for _ in range(num_answers):
        rig.jobs.pop(0)[1]()
        rig.engine.step()
    assert rig.run().is_right(request)
    assert rig.cached_tokens(request) == 0
    assert rig.now < 0.303 + 0.2


def test_blocks_that_another_machine_packed_differently_are_never_mixed_in():
    here, other = records(stored(PROMPT, policies=DMS)), Rig(Store(), policies=DMS)

    def run(step, run=other.engine.backend.run):
        result = run(step)
        return result._replace(gate_logits=np.negative(result.gate_logits))

    other.engine.backend.run = run
    there = records(other.run(ask(PROMPT, 1)).tiers[0])
    assert len(here.keys() & there.keys()) == 3 + 1
    assert sum(here[key] != there[key] for key in here.keys() & there.keys()) == 1


@pytest.mark.parametrize("mix", [None, *(mix for mix in MIXES if mix.startswith("full"))])
@pytest.mark.parametrize("name", POLICIES)
def test_every_turn_goes_on_from_a_lossy_tier_but_no_exact_request_does(name, mix):
    model = {"policies": policies(retention=name, budget=96), "mix": mix}
    lossy, raw, prompt = stored(PROMPT, options="codec=int8", **model), Store(), PROMPT
    for turn in (1, 2, 3):
        rig, cached, prompt = Rig(lossy, raw, **model), len(prompt) // 32 * 32, prompt + text(64, turn)
        request = ask(prompt, 1)
        assert not rig.run(request).is_right(request)
        assert rig.cached_tokens(request) == cached
    assert rig.ask(prompt, kv_cache=CacheOptions(retention=name, exact=True, store=False)) == 0
    assert Rig(raw, **model).ask(prompt) == 0


def test_a_sequence_from_a_lossy_tier_is_still_inexact_after_a_swap():
    rig, request = Rig(stored(PROMPT, options="codec=int8", policies=DMS), policies=DMS), ask(PROMPT, 10)
    rig.add(request)
    rig.step(6)
    rig.engine.scheduler.preempt(rig.engine.scheduler.running[0])
    assert rig.run().engine.cache.compacted.counts["swapped_in"]
    assert rig.ask(PROMPT, kv_cache=CacheOptions(retention="dms", exact=True)) == 0


def test_state_that_descends_from_a_lossy_block_never_serves_an_exact_request():
    offered, raw = policies(retention="window", budget=96), Store()
    lossy = stored(PROMPT[:100], options="codec=int8", policies=offered)
    rig, inexact = Rig(lossy, raw, policies=offered), [ask(PROMPT), ask(PROMPT)]
    rig.run(inexact[0]).run(inexact[1])
    assert not rig.is_right(inexact[0])
    assert rig.cached_tokens(inexact[1]) == 288
    assert Rig(raw, policies=offered).ask(PROMPT) == 0
    raw.tier.clear()
    assert rig.ask(PROMPT, kv_cache=CacheOptions(retention="window", exact=True)) == 0


def test_store_false_and_a_reset_leave_nothing_in_a_tier():
    store = Store()
    rig = Rig(store, policies=DMS)
    rig.ask(PROMPT, kv_cache=CacheOptions(store=False))
    assert len(store) == 0
    rig.ask(text(300, 1))
    rig.engine.reset_cache("", tiers=True)
    rig.work()
    assert len(store) == 0
    assert rig.ask(text(300, 1)) == 0
