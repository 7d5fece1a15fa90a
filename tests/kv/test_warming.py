import math

import pytest

from kvtide.kv.offload.popular import PopularPrefixes
from kvtide.kv.offload.warming import SAVE_SECONDS
from tests.engine.fake import Client, ask, make_engine, text
from tests.kv.rig import Rig, Store

FAVOURITE, SECOND, ONE_OFF = (text(129, seed) for seed in range(3))


def used_store(*, is_killed=False):
    store = Store()
    rig = Rig(store, kv_warming=True)
    for prompt in [SECOND] * 2 + [FAVOURITE] * 4 + [ONE_OFF]:
        rig.ask(prompt)
    rig.pass_time(SAVE_SECONDS) if is_killed else rig.engine.close()
    return store


def in_pool(rig, prompt):
    return len(rig.cache.match(rig.cache.open(prompt, "", ""), len(prompt)).blocks)


@pytest.mark.parametrize("is_killed", [False, True])
def test_after_a_start_the_most_reused_prefixes_fill_the_empty_blocks(is_killed):
    rig = Rig(used_store(is_killed=is_killed), num_blocks=6, kv_warming=True)
    rig.pass_time(1)
    assert [in_pool(rig, prompt) for prompt in (FAVOURITE, SECOND, ONE_OFF)] == [4, 2, 0]
    assert (rig.engine.pause, rig.cache.num_free) == (math.inf, 6)
    assert rig.ask(FAVOURITE) == 128
    rig.ask(text(192, 9))
    assert rig.cache.warmed == {"useful": 4, "wasted": 2}


def test_preloading_evicts_nothing():
    rig = Rig(used_store(), num_blocks=6, kv_warming=True)
    rig.ask(text(160, 9))
    rig.pass_time(1)
    assert [in_pool(rig, text(160, 9)), in_pool(rig, FAVOURITE)] == [5, 1]


def test_warming_gives_its_blocks_to_the_first_request_and_keeps_what_has_arrived():
    store = used_store()
    rig = Rig(store, num_blocks=5, kv_warming=True)
    request = ask(FAVOURITE)

    def arrive(keys):
        if keys[0] == rig.key(FAVOURITE, 2):
            del store.after["get"]
            rig.add(request)
            assert (rig.cache.num_free, in_pool(rig, FAVOURITE)) == (5, 2)

    store.after["get"] = arrive
    rig.pass_time(1)
    assert rig.is_right(request)
    assert rig.cached_tokens(request) == 128


def test_warming_goes_on_after_a_request_has_interrupted_it():
    rig = Rig(used_store(), kv_warming=True)
    rig.work()
    rig.pass_time(1, with_jobs=False)
    rig.ask(text(10, 9))
    assert in_pool(rig, FAVOURITE) == 0
    rig.pass_time(1)
    assert in_pool(rig, FAVOURITE) == in_pool(rig, SECOND) == 4


def test_a_stalled_warming_load_gives_its_blocks_back():
    rig = Rig(used_store(), kv_warming=True)
    rig.work()
    rig.pass_time(1, with_jobs=False)
    assert rig.cache.num_free < 64
    rig.pass_time(20, with_jobs=False)
    assert (rig.cache.num_free, rig.engine.pause) == (64, math.inf)


def test_warming_ends_at_a_missing_block():
    store = used_store()
    rig = Rig(store, kv_warming=True)
    store.delete([rig.key(FAVOURITE, 1)])
    rig.pass_time(1)
    assert (in_pool(rig, FAVOURITE), in_pool(rig, SECOND)) == (1, 4)
    assert (rig.cache.num_free, rig.engine.pause) == (64, math.inf)


def test_a_reset_of_the_tiers_strikes_the_tenants_prefixes_from_the_note():
    store = used_store()
    rig = Rig(store, kv_warming=True)
    rig.work()
    rig.engine.reset_cache("", tiers=True)
    rig.engine.close()
    popular = PopularPrefixes("")
    assert popular.merge_note(store.read_note(popular.note_name)) == []


def chat_in_turns(rig, num_turns):
    for turn in range(num_turns):
        for chat in range(8):
            rig.run(ask(text(160 + 8 * turn, chat), 1)).pass_time(5)


def test_nothing_is_evicted_for_a_conversation_that_no_tier_has():
    store = Store()
    store.failing = {"put"}
    rig = Rig(store, num_blocks=24, kv_warming=True)
    chat_in_turns(rig, 4)
    assert store.calls["get"] == 0
    assert rig.cache.num_empty <= 1


def test_room_is_made_only_from_blocks_that_promise_less_and_within_a_tenants_share():
    rig = Rig(Store(), num_blocks=12)
    for seed in range(3):
        rig.ask(text(128, seed), tenant="other")
    verdicts = iter([True, True])
    rig.cache.policy.outranks_victim = lambda key, tenant: next(verdicts, False)
    rig.cache.make_room(b"key", b"tenant", 10)
    assert rig.cache.num_empty == 2
    rig.cache.policy.outranks_victim = lambda key, tenant: True
    rig.cache.make_room(b"key", b"tenant", 10)
    assert rig.cache.num_empty == 6


def test_a_damaged_note_is_ignored():
    store = used_store()
    name = PopularPrefixes("").note_name
    store.write_note(name, store.read_note(name)[:-3])
    rig = Rig(store, kv_warming=True)
    rig.pass_time(1)
    assert rig.cache.num_empty == 64
    assert rig.ask(FAVOURITE) == 128


def test_conversations_that_return_regularly_are_in_the_pool_when_they_do():
    def blocks_waited_for(kv_warming):
        rig = Rig(Store(), num_blocks=24, kv_warming=kv_warming)
        waits = []
        for turn in range(10):
            for chat in range(8):
                prompt = text(160 + 8 * turn, chat)
                waits.append((160 + 8 * (turn - 1)) // 32 - in_pool(rig, prompt))
                rig.run(ask(prompt, 1)).pass_time(5)
        return sum(waits[-32:]), rig.cache.warmed

    (without, _), (with_warming, warmed) = blocks_waited_for(False), blocks_waited_for(True)
    assert with_warming < without / 2
    assert warmed["useful"] > 3 * warmed["wasted"]


def test_a_known_document_is_computed_only_while_no_request_wants_to_run():
    client = Client(make_engine(max_num_batched_tokens=64))
    document, request = ask(text(300), 0, is_warming=True), ask(text(10, 1), 5)
    client.add(document)
    client.step(2)
    client.add(request)
    client.step(5)
    stats = client.engine.stats
    assert (client.finish_order, stats.computed_tokens) == ([request], 128 + 14)
    client.run()
    assert (stats.computed_tokens, stats.prompt_tokens, stats.preemptions) == (300 + 14, 10, 0)
    reader = ask(text(300))
    assert client.run(reader).cached_tokens(reader) == 288
    assert client.engine.cache.blocks.warmed == {"useful": 9, "wasted": 0}
