"""Where a sequence with windows or recurrent state resumes, on the fake backend."""

import pytest

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.pool import BlockKind
from kvtide.kv.snapshots.places import choose_places, weigh
from kvtide.kv.table import CacheOptions
from kvtide.kv.tiers.base import Item
from kvtide.support.errors import InvalidRequestError
from tests.engine.fake import Client, ask, make_engine, text
from tests.engine.fake_heads import POLICIES, policies
from tests.engine.fake_hybrid import MIXES
from tests.kv.rig import Rig, Store, stored

every_mix = pytest.mark.parametrize("mix", MIXES)
with_state = pytest.mark.parametrize("mix", [mix for mix in MIXES if "state" in mix])


def forget_spares(rig):
    """As a pool under pressure does first: evict all that no snapshot needs."""
    blocks, tenant = rig.engine.cache.blocks, rig.engine.cache.blocks.open([], "", "").tenant
    while any(not cached.weight and cached.is_piece for cached in blocks.policy._by_block.values()):
        blocks.pool.evict_one(tenant)


@every_mix
@pytest.mark.parametrize(
    ("prompt", "cached"),
    [
        (text(300), 288),  # a retry
        (text(300)[:280] + text(40, 1), 256),  # the template has rewritten the reply's opening
        (text(300)[:200] + text(40, 1), 192),  # an edit of the last message
        (text(300)[:70] + text(90, 1), 64),  # another conversation
        (text(300)[:60] + text(90, 1), 0),
    ],
    ids=["retry", "turn", "message", "system", "none"],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_each_place_serves_its_sequel(mix, prompt, cached, restarts):
    store = Store()
    rig = Rig(store, mix=mix, num_blocks=128)
    rig.ask(text(300), 3, places=[(70, "system"), (200, "message"), (280, "turn")])
    rig = Rig(store, mix=mix, num_blocks=128) if restarts else rig
    forget_spares(rig)
    assert rig.ask(prompt) == (32 if mix == "window" and not cached else cached)  # a first group's rows are all stored


@every_mix
def test_a_next_turn_resumes_at_the_end_of_the_reply(mix):
    rig, first = Rig(Store(), mix=mix), ask(text(50), 90)
    rig.run(first)
    forget_spares(rig)
    assert rig.ask(text(50) + rig.tokens(first) + text(9)) == 128


@every_mix
@pytest.mark.parametrize("restarts", [False, True])
def test_the_third_question_finds_the_place_where_the_second_left_the_first(mix, restarts):
    store = Store()
    rig, found = Rig(store, mix=mix, num_blocks=128), []
    for question in (1, 2, 3):
        rig = Rig(store, mix=mix, num_blocks=128) if restarts else rig
        found.append(rig.ask(text(200) + text(100, question)))
        forget_spares(rig)
    assert found[0] == 0 and found[2] == 192


@every_mix
def test_prompts_that_arrive_together_compute_what_they_share_once(mix):
    client = Client(make_engine(128, mix=mix))
    requests = [ask(text(200) + text(70, seed), n=2, temperature=1, seed=1) for seed in (1, 2, 3)]
    assert all(map(client.run(*requests).is_right, requests))
    assert [client.cached_tokens(request) for request in requests] == [0, 192, 192]
    assert client.engine.stats.computed_tokens == 192 + 3 * (78 + 14) + 6 * 3


@every_mix
def test_a_full_pool_keeps_the_snapshot_that_queued_requests_wait_for(mix):
    client = Client(make_engine(30, mix=mix))
    requests = [ask(text(170) + text(40, seed), 60, places=[(170, "system")]) for seed in range(1, 7)]
    client.run(*requests)
    assert [client.cached_tokens(request) for request in requests] == [0] + [160] * 5


def test_one_slow_load_costs_one_hit_and_a_slow_tier_is_tried_ever_more_rarely():
    rig = Rig(stored(text(300), mix="full+state"), mix="full+state")

    def hits(count, seconds):
        rig.tiers[0].after["get"] = lambda _: setattr(rig, "now", rig.now + seconds)
        calls = []
        for _ in range(count):
            rig.engine.reset_cache("", tiers=False)
            before, _ = rig.tiers[0].calls["get"], rig.ask(text(300))
            calls.append(rig.tiers[0].calls["get"] > before)
        return [at for at, was_read in enumerate(calls) if was_read]

    assert hits(10, seconds=1) == [0, 2, 4, 8]
    assert rig.engine.cache.resumer.counts["missed"] == 10
    assert hits(9, seconds=0) == [6, 7, 8]


@with_state
def test_a_long_prompt_can_be_edited_in_the_middle(mix):
    rig = Rig(Store(), mix=mix, num_blocks=400, max_num_batched_tokens=1024)
    rig.run(ask(text(2200), 1))
    edited = ask(text(2100) + text(30, 1), 1)
    assert rig.run(edited).cached_tokens(edited) == 2048


@every_mix
def test_a_window_holds_no_more_as_the_sequence_grows(mix):
    client, most = Client(make_engine(128, mix=mix, max_num_batched_tokens=64)), 0
    client.add(ask(text(600), 100))
    while client.engine.has_work:
        client.step()
        blocks = client.engine.cache.blocks
        held = [kind for kind, count in zip(blocks.pool.kinds, blocks.references, strict=True) if count]
        most = max(most, len(held) - held.count(BlockKind.full))
    assert most == client.engine.cache.snapshots.most_blocks(700)


@every_mix
def test_the_longest_sequence_that_is_accepted_runs_in_the_pool(mix):
    client = Client(make_engine(14, mix=mix, speculate=3))
    length = min(client.engine.max_prompt_tokens, 600)
    for request in (ask(text(length - 20), 20), ask(text(length - 20), 20)):
        assert client.run(request).is_right(request)
    if mix.startswith("full"):
        with pytest.raises(InvalidRequestError, match="the pool holds"):
            client.add(ask(text(length + 1)))


@every_mix
def test_a_preempted_sequence_computes_less_than_a_block_again(mix):
    client, request = Client(make_engine(64, mix=mix, max_num_batched_tokens=50)), ask(text(200), 60)
    client.add(request)
    for steps in (3, 40):
        client.step(steps)
        client.engine.scheduler.preempt(client.engine.scheduler.running[0])
    assert client.run().is_right(request)
    assert 0 < client.engine.stats.recomputed_after_preemption < 2 * BLOCK_TOKENS


@with_state
def test_drafts_save_steps_and_leave_no_trace_in_the_state(mix):
    client, request = Client(make_engine(64, mix=mix, speculate=5)), ask(list(range(24)) * 3, 120)
    assert client.run(request).is_right(request)
    assert client.engine.stats.drafted_tokens > client.engine.stats.accepted_tokens > 20


@every_mix
def test_decoding_runs_ahead(mix):
    client, request = Client(make_engine(64, mix=mix, overlaps=True)), ask(text(40), 100)
    assert client.run(request).is_right(request)
    assert client.engine.backend.num_ahead > 90


@pytest.mark.parametrize("mix", ["full+window", "full+state", "window+state"])
@pytest.mark.parametrize("fault", ["missing", "damaged", "mismatched"])
def test_a_bad_snapshot_is_a_counted_miss_and_an_earlier_one_serves(mix, fault):
    store = Store()
    first = Rig(store, mix=mix)
    first.ask(text(300), places=[(100, "system")])
    table = first.cache.open(text(300), "", "")
    last, *_, other = first.engine.cache.snapshots.pieces(table.key_at, 9)
    key, another = (first.offloader.connectors[0].key(table.tenant, piece.key) for piece in (last, other))
    record = bytes(store.tier.get([another if fault == "mismatched" else key])[0])
    store.tier.put([Item(key, [record[:-1] + bytes([record[-1] ^ (fault == "damaged")])])])
    if fault == "missing":
        store.tier.delete([key])
    rig = Rig(store, mix=mix)
    assert rig.ask(text(300)) == 96
    counts = rig.engine.cache.resumer.counts
    assert (counts["missed"], counts["absent"], rig.counts().get("damaged", 0)) == (
        fault != "missing",
        1,
        counts["missed"],
    )
    assert Rig(store, mix=mix).ask(text(300)) == 288, "it is stored anew"


@every_mix
def test_a_tier_that_stalls_is_given_up(mix):
    rig, request = Rig(stored(text(300), mix=mix), mix=mix), ask(text(300), 1)
    rig.add(request)
    while not rig.engine.scheduler.running:
        rig.step()
    rig.held = {"kvtide-load"}
    assert rig.run().is_right(request) and rig.cached_tokens(request) == 0


@with_state
def test_state_passes_a_lossy_tier_as_it_is(mix):
    store = Store("codec=int8")
    rigs = [Rig(store, mix=mix), Rig(store, mix=mix)]
    states = []
    for rig in rigs:
        request = ask(text(100), 1)
        cache = rig.run(request).engine.cache
        pieces = cache.snapshots.pieces(rig.cache.open(text(100), "", "").key_at, 3)
        blocks = {one.part: rig.cache.find(one.key) for one in pieces if one.part in cache.snapshots.state_parts}
        pool = rig.engine.backend.pool
        states.append(
            [pool[block].ravel()[: cache.layout.shape_of(part)[0]].tobytes() for part, block in blocks.items()]
        )
    assert rig.cached_tokens(request) == 96 and states[0] == states[1]
    assert rig.ask(text(100), kv_cache=CacheOptions(exact=True)) == 0


@every_mix
def test_warming_brings_a_whole_start_back(mix):
    store = Store()
    rig = Rig(store, mix=mix, kv_warming=True)
    for seed in (1, 2, 3):
        rig.ask(text(200) + text(50, seed), places=[(200, "system")])
    rig.engine.close()
    rig = Rig(store, mix=mix, kv_warming=True)
    rig.pass_time(1)
    store.failing = {"get"}
    assert rig.ask(text(200) + text(50, 4)) == 192


@pytest.mark.parametrize("mix", ["full+state", "full+window+state"])
@pytest.mark.parametrize("name", POLICIES)
def test_a_sequence_that_drops_rows_resumes_too(mix, name):
    store, options = Store(), CacheOptions(retention=name, budget=96)
    rig = Rig(store, mix=mix, policies=policies())
    assert [rig.ask(text(240), kv_cache=options) for _ in range(2)] == [0, 224]
    assert Rig(store, mix=mix, policies=policies()).ask(text(240), kv_cache=options) == 224
    assert rig.ask(text(240)) <= 96, "what followed a dropped row is not exact"


@pytest.mark.parametrize("mix", ["full+window", "full+state"])
def test_rows_stay_as_long_as_their_snapshot_and_no_longer(mix):
    client = Client(make_engine(64, mix=mix))
    client.run(ask(text(300), 1, places=[(100, "system")]))
    blocks, table = client.engine.cache.blocks, client.engine.cache.blocks.open(text(300), "", "")
    finder = client.engine.cache.open(table).trail.finder
    seen = []
    while blocks.num_empty < 64:
        blocks.pool.evict_one(table.tenant)
        num_rows = len(blocks.match(table, 300).blocks)
        assert finder.in_pool(9) <= num_rows
        seen.append(finder.in_pool(9))
    assert seen[-1] == 0 and set(seen) - {0} <= {3, 9}


def test_places_that_spare_a_block_at_most_are_left_out():
    places = choose_places([(70, "system"), (330, "message"), (600, "turn")], 650, 9, 10, interval=8)
    assert places == {9: "source", 16: "interval", 18: "turn", 20: "prompt"}


def test_a_snapshot_weighs_what_it_spares_for_its_memory():
    weights = weigh({64: "interval", 100: "turn", 101: "prompt", 150: "reply"}, dict.fromkeys(range(200), 48))
    assert sorted(weights, key=weights.get) == [101, 64, 150, 100]
