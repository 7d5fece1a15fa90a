import pytest

from kvtide.kv.offload import offloader as offload
from kvtide.kv.offload.transfers import writer
from kvtide.kv.offload.transfers.connector import MAX_READERS, Connector
from kvtide.kv.offload.transfers.cost_model import LoadCost
from kvtide.kv.table import CacheOptions
from tests.engine.fake import LAYOUT, ask, text
from tests.kv.rig import SECONDS_PER_TOKEN, Rig, Store, stored

DOCUMENT = text(8 * 32 + 5)


@pytest.mark.parametrize("length", [32, 33, 8 * 32, 8 * 32 + 5, 21 * 32])
def test_after_a_restart_a_prompt_is_loaded_but_for_its_last_token_or_partial_block(length):
    rig = Rig(stored(text(length)))
    cached = min(length // 32 * 32, length - 1)
    assert rig.ask(text(length), 5) == cached
    assert rig.engine.stats.computed_tokens == length - cached + 4
    assert rig.counts()["loaded"] == length // 32
    assert "stored" not in rig.counts()


def test_blocks_are_stored_as_they_fill_generated_ones_too():
    store = Store()
    rig = Rig(store, max_num_batched_tokens=64)
    rig.add(ask(text(100), 70))
    rig.step(1)
    rig.work()
    assert len(store) == 2
    rig.run()
    assert len(store) == 5


@pytest.mark.parametrize("shared", [0, 1, 7, 9, 17])
def test_a_longer_prompt_loads_exactly_the_stored_part(shared):
    rig = Rig(stored(text(shared * 32 + 1)))
    assert rig.ask(text(30 * 32)) == shared * 32
    assert rig.counts()["missed"] == 30 - shared


@pytest.mark.parametrize("gone", [[0], [3], [7], [0, 4, 5]])
def test_only_missing_blocks_are_recomputed_and_they_are_stored_again(gone):
    store = stored(DOCUMENT)
    rig = Rig(store)
    store.delete([rig.key(DOCUMENT, index) for index in gone])
    assert rig.ask(DOCUMENT) == (8 - len(gone)) * 32
    assert rig.counts() == {"loaded": 8 - len(gone), "missed": len(gone), "stored": len(gone)}


def test_the_pool_supplies_the_front_and_a_tier_the_rest():
    rig = Rig(stored(DOCUMENT))
    rig.ask(DOCUMENT[:97])
    assert rig.ask(DOCUMENT) == 256
    assert rig.counts()["loaded"] == 8


def test_each_block_comes_from_the_first_tier_that_has_it_and_a_hit_promotes():
    upper, lower = stored(DOCUMENT[:97]), stored(DOCUMENT)
    rig = Rig(upper, lower)
    assert rig.ask(DOCUMENT) == 256
    assert (rig.counts(0), rig.counts(1)) == ({"loaded": 3, "missed": 5, "stored": 5}, {"loaded": 5})


def test_cold_blocks_leave_a_small_tier_and_are_found_below_while_hot_ones_stay():
    upper, lower = Store(f"size={10 * (LAYOUT.block_bytes + 64)}"), Store()
    rig = Rig(upper, lower, num_blocks=6)
    hot, cold = text(129, 1), text(129, 2)
    for prompt in (cold, hot, hot, hot, text(129, 3), text(129, 4)):
        rig.ask(prompt)
    assert (rig.ask(hot), rig.counts(1).get("loaded")) == (128, None)
    assert (rig.ask(cold), rig.counts(1).get("loaded")) == (128, 4)


def test_requests_that_arrive_together_load_their_prefix_once():
    rig = Rig(stored(DOCUMENT))
    requests = [ask(DOCUMENT + text(9, seed), n=2) for seed in range(4)]
    assert all(map(rig.run(*requests).is_right, requests))
    assert [rig.cached_tokens(request) for request in requests] == [256] * 4
    assert rig.counts()["loaded"] == 8


def test_a_queued_request_is_fetched_before_it_has_room_within_a_bound(monkeypatch):
    monkeypatch.setattr(offload, "PREFETCH_BYTES", 11 * LAYOUT.block_bytes)
    prompts = [text(8 * 32 + 5, seed) for seed in (1, 2, 3)]
    store = stored(*prompts)
    rig = Rig(store, num_blocks=10)
    rig.add(ask(text(200, 4), 30))
    rig.step(3)
    fetched = []
    store.after["get"] = fetched.extend
    requests = [ask(prompt) for prompt in prompts]
    rig.add(*requests)
    rig.step(10)
    assert (rig.engine.stats.waiting, len(fetched)) == (3, 10)
    assert all(map(rig.run().is_right, requests))
    assert [rig.cached_tokens(request) for request in requests] == [256] * 3
    assert len(fetched) == 24


@pytest.mark.parametrize("seed", [1, 2])
def test_a_block_is_copied_before_a_prefetched_one_takes_its_place(seed):
    rig = Rig(stored(DOCUMENT), num_blocks=6, max_num_seqs=2)
    rig.run(ask(text(32, 1), 1), ask(text(32, 2), 1))
    repeat, loaded = ask(text(32, seed), 1), ask(DOCUMENT[:128], 1)
    rig.run(ask([1], 5), ask([2], 5), repeat, loaded)
    assert rig.is_right(repeat)
    assert (rig.cached_tokens(repeat), rig.cached_tokens(loaded)) == (31, 127)


def test_a_prefix_that_leaves_the_pool_while_its_request_waits_is_loaded():
    rig = Rig(stored(DOCUMENT), num_blocks=10)
    rig.ask(DOCUMENT[:129])
    request = ask(DOCUMENT)
    assert rig.run(ask(text(300, 1)), request).is_right(request)
    assert rig.cached_tokens(request) == 256


def test_a_preempted_sequence_is_swapped_out_and_back_even_if_the_writes_lag():
    rig = Rig(Store(), num_blocks=8)
    slow = ask(text(200, 1), 40)
    rig.held = {"kvtide-store"}
    rig.add(slow)
    rig.step(5)
    rig.add(ask(text(250, 2), 3, priority=-1))
    rig.step()
    assert rig.engine.stats.preemptions == 1
    rig.held = set()
    assert rig.run().is_right(slow)
    assert rig.counts()["loaded"] == 6
    assert rig.engine.stats.computed_tokens == 239 + 252 + 204 % 32


def test_writes_that_lag_pin_nothing_and_are_bounded(monkeypatch):
    monkeypatch.setattr(writer, "MAX_COPY_BYTES", 3 * LAYOUT.block_bytes)
    store = Store()
    rig = Rig(store, num_blocks=5)
    rig.held = {"kvtide-store"}
    for seed in range(4):
        rig.ask(text(160, seed))
    assert (rig.cache.num_free, rig.offloader.writers[0].num_queued) == (5, 5 + 3)
    rig.engine.close()
    assert rig.counts()["dropped"] == 12
    assert len(store) == 8
    assert Rig(store).ask(text(160, 3)) == 159


def test_store_false_keeps_a_request_out_of_the_tiers():
    store = stored(DOCUMENT[:65])
    rig = Rig(store, kv_warming=True)
    assert rig.ask(DOCUMENT, 40, kv_cache=CacheOptions(store=False)) == 64
    rig.engine.close()
    assert not store.calls.keys() & {"put", "touch", "write_note"}


@pytest.mark.parametrize(("model", "fields"), [("other", {}), ("", {"cache_salt": "s"}), ("", {"tenant": "t"})])
def test_another_model_salt_or_tenant_is_a_counted_miss(model, fields):
    rig = Rig(stored(DOCUMENT), model=model)
    assert rig.ask(DOCUMENT, **fields) == 0
    assert rig.counts() == {"missed": 8, "stored": 8}


def test_one_tenant_cannot_push_another_below_its_share_of_the_pool_or_a_tier():
    store = Store(f"size={20 * (LAYOUT.block_bytes + 64)}")
    rig = Rig(store, num_blocks=20)
    rig.ask(DOCUMENT, tenant="quiet")
    for seed in range(1, 20):
        rig.ask(text(130, seed), tenant="loud", cache_salt=str(seed))
    assert Rig(store).ask(DOCUMENT, tenant="quiet") == 256
    assert rig.ask(DOCUMENT, tenant="quiet") == 256
    assert "loaded" not in rig.counts()


@pytest.mark.parametrize(("tiers", "cached"), [(False, 256), (True, 0)])
def test_a_reset_drops_only_the_callers_blocks(tiers, cached):
    rig = Rig(Store())
    for tenant in "ab":
        rig.ask(DOCUMENT, tenant=tenant)
    num_dropped, erasures = rig.engine.reset_cache("a", tiers=tiers)
    rig.work()
    assert (num_dropped, [erasure.result(0) for erasure in erasures]) == (8, [8] * tiers)
    assert (rig.ask(DOCUMENT, tenant="b"), rig.counts().get("loaded")) == (256, None)
    assert rig.ask(DOCUMENT, tenant="a") == cached


def test_prompt_logprobs_are_computed_although_the_prompt_is_stored():
    assert Rig(stored(DOCUMENT)).ask(DOCUMENT, prompt_logprobs=1) == 0


@pytest.mark.parametrize("slowness", [0.05, 0.5, 1, 3, 50])
def test_loading_and_computing_share_a_prompt_by_their_measured_rates(slowness):
    """The tier takes `slowness` times as long for a block as computing does. Time here is simulated."""
    prompts = [text(40 * 32 + 1, seed) for seed in range(2)]
    store = stored(*prompts)
    store.parallelism = 1
    rig = Rig(store, max_num_batched_tokens=32)  # no step outlasts a fetch, which could not end during one here
    store.after["get"] = lambda keys: rig.pass_time(len(keys) * slowness * 32 * SECONDS_PER_TOKEN, with_jobs=False)
    shares = []
    for prompt in prompts:
        start = rig.now
        rig.ask(prompt)
        shares.append((rig.last_step_end - start) / (len(prompt) * SECONDS_PER_TOKEN))
    ideal = slowness / (1 + slowness)
    assert shares[0] < min(ideal + 0.15, 1.05), "before the tier has been measured"
    assert shares[1] < min(ideal + 0.08, 1.001)


@pytest.mark.parametrize("limit", [8, 2], ids=["by the readers", "by the disk"])
def test_the_rate_of_all_readers_together_is_learnt_and_a_lone_fetch_does_not_undo_it(limit):
    """Alone, a fetch of two blocks takes 2 ms. No more than `limit` go at that speed."""
    now = [0.0]
    cost = LoadCost(lambda: now[0], num_readers=8)

    def load(num_fetches):
        left = {}  # of each fetch under way, in seconds at full speed
        while num_fetches or left:
            if num_fetches and len(left) < 8:
                (fetch := cost.fetch()).__enter__().extend(range(2))
                left[fetch], num_fetches = 0.002, num_fetches - 1
            now[0] += 1e-4
            left = {fetch: seconds - 1e-4 * min(1, limit / len(left)) for fetch, seconds in left.items()}
            for fetch in [fetch for fetch, seconds in left.items() if seconds < 1e-9]:
                del left[fetch]
                fetch.__exit__(None, None, None)

    load(200)
    took = now[0]
    assert cost.seconds_for(400) == pytest.approx(took, rel=0.1)
    for _ in range(20):
        load(1)
    assert cost.seconds_for(400) == pytest.approx(took, rel=0.1)
    assert cost.seconds_for(2) == pytest.approx(0.002, rel=0.1)


@pytest.mark.parametrize(
    ("spare_cores", "save", "num_readers"), [(0, None, 1), (6, None, 6), (99, None, MAX_READERS), (6, print, 1)]
)
def test_spare_cores_read_a_tier_unless_the_backend_holds_its_blocks(spare_cores, save, num_readers):
    layout = Rig().engine.backend.layout
    assert Connector(Store(), layout, float, save=save, spare_cores=spare_cores).num_readers == num_readers


def test_a_quick_load_wakes_the_engine_only_when_it_is_found_and_when_it_is_whole():
    rig, wakes = Rig(stored(DOCUMENT), batch_blocks=1), []
    rig.offloader.wake = lambda: wakes.append(rig.tiers[0].calls["get"])
    assert (rig.ask(DOCUMENT), wakes) == (256, [0, 8])


def test_nobody_waits_for_a_slow_tier_that_is_still_busy_with_an_earlier_request():
    rig = Rig(stored(DOCUMENT))
    rig.offloader.connectors[0].cost.per_block.observe(1)
    rig.held = {"kvtide-load"}
    assert rig.ask(DOCUMENT) == 0
    assert rig.now == pytest.approx(len(DOCUMENT) * SECONDS_PER_TOKEN)


def test_a_tier_that_was_slow_once_is_measured_again_though_the_step_claims_every_block():
    prompts = [text(4 * 32 + 5, seed) for seed in range(2)]
    rig = Rig(stored(*prompts))
    rig.offloader.connectors[0].cost.latency.observe(0.025)
    rig.held.add("kvtide-load")
    assert rig.ask(prompts[0]) == 0
    rig.held.clear()
    rig.work()
    assert rig.offloader.connectors[0].cost.latency.seconds < 0.025
    assert rig.ask(prompts[1]) == 128


def test_a_load_that_keeps_its_pace_is_waited_for_to_its_end():
    store = stored(text(40 * 32 + 1))
    store.parallelism = 1
    rig = Rig(store)
    store.after["get"] = lambda keys: rig.pass_time(len(keys) * 8 * SECONDS_PER_TOKEN, with_jobs=False)
    assert rig.ask(text(40 * 32 + 1)) == 40 * 32
