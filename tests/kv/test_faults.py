"""Each fault of a tier ends as a counted miss with the right answer, and the tier is used again once it recovers."""

import threading

import pytest

from kvtide.kv.offload.transfers.connector import MAX_RETRY_SECONDS
from kvtide.kv.offload.transfers.cost_model import STALL_SECONDS
from kvtide.kv.offload.transfers.writer import RECHECK_SECONDS
from kvtide.kv.table import CacheOptions
from kvtide.kv.tiers.base import Item
from tests.engine.fake import Client, ask, text
from tests.kv.rig import SECONDS_PER_TOKEN, Rig, Store, stored

DOCUMENT, OTHER = text(8 * 32 + 5), text(8 * 32 + 5, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[:-1],
        lambda own, other: b"",
        lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:],
        lambda own, other: other,
    ],
    ids=["truncated", "empty", "altered", "swapped"],
)
def test_a_damaged_block_is_recomputed_and_replaced(damage):
    store = stored(DOCUMENT)
    rig = Rig(store)
    keys = [rig.key(DOCUMENT, 2), rig.key(DOCUMENT, 5)]
    store.put([Item(keys[0], [damage(*map(bytes, store.get(keys)))])])
    assert rig.ask(DOCUMENT) == 7 * 32
    assert rig.counts() == {"loaded": 7, "missed": 1, "damaged": 1, "stored": 1}
    assert Rig(store).ask(DOCUMENT) == 8 * 32


@pytest.mark.parametrize("call", ["contains", "get"])
def test_a_stalled_tier_is_given_up_within_a_deadline_and_its_late_answer_harms_nothing(call):
    store = stored(DOCUMENT, OTHER)
    rig = Rig(store, num_blocks=9)
    request, successor = ask(DOCUMENT, 1), ask(text(200, 2), 80)

    def stall(_):
        del store.after[call]
        rig.pass_time(len(DOCUMENT) * SECONDS_PER_TOKEN + 0.051, with_jobs=False)
        assert rig.finish_order == [request]
        assert rig.cache.num_free == 9
        rig.add(successor)  # it takes the very blocks that the transfer was meant for
        Client.step(rig, 70)

    store.after[call] = stall
    rig.run(request)
    assert rig.is_right(request) and rig.is_right(successor)
    assert rig.counts()["late" if call == "get" else "missed"] >= 8
    assert rig.counts().get("late", 0) + rig.counts()["missed"] == 8 + len(successor.prompt) // 32
    rig.ask(text(280, 3))
    assert rig.ask(OTHER) > 0


def test_a_tier_that_hangs_is_passed_over_for_the_next():
    upper, lower = stored(DOCUMENT), stored(DOCUMENT)
    rig = Rig(upper, lower)
    rig.add(ask(OTHER))
    rig.jobs.clear()
    rig.run().pass_time(STALL_SECONDS)
    assert rig.ask(DOCUMENT) == 256
    assert (rig.offloader.connectors[0].is_up, rig.counts(1)["loaded"]) == (False, 8)


def test_an_abort_in_mid_transfer_frees_the_blocks_at_once():
    store = stored(DOCUMENT)
    rig = Rig(store, num_blocks=9)
    request, successor = ask(DOCUMENT), ask(OTHER, 10)

    def abort(_):
        rig.engine.abort(request)
        assert rig.cache.num_free == 9
        rig.add(successor)
        rig.pass_time(0.1, with_jobs=False)

    store.after["get"] = abort
    assert rig.run(request).is_right(successor)
    assert store.calls["get"] == 1


def test_an_abort_does_not_free_a_block_while_a_reader_copies_into_it():
    rig = Rig(stored(DOCUMENT[:33]))
    request, was_freed = ask(DOCUMENT[:33]), []
    abort = threading.Thread(target=rig.engine.abort, args=[request])

    def write_block(block, contents):
        abort.start()
        abort.join(0.2)
        was_freed.append(rig.cache.num_free == 64)

    rig.engine.backend.write_block = write_block
    rig.add(request)
    rig.step()
    rig.work()
    abort.join()
    assert (was_freed, rig.cache.num_free) == ([False], 64)


@pytest.mark.parametrize("call", ["contains", "get"])
def test_a_dead_tier_is_left_alone_for_a_while_and_then_used_again(call, caplog):
    prompts = [text(65, seed) for seed in range(4)]
    store = stored(*prompts)
    rig = Rig(store)
    store.failing = {call}
    assert [rig.ask(prompt) for prompt in prompts[:3]] == [0, 0, 0]
    connector = rig.offloader.connectors[0]
    assert (rig.counts()["missed"], connector.reads.num_errors, connector.is_up) == (6, 1, False)
    store.failing = set()
    rig.pass_time(MAX_RETRY_SECONDS)
    assert rig.ask(prompts[3]) == 64
    assert caplog.text.count("not loading blocks until") == caplog.text.count("loading blocks again") == 1


def test_a_tier_that_answers_probes_but_fails_fetches_is_backed_off_from(caplog):
    prompts = [text(65, seed) for seed in range(20)]
    store = stored(*prompts)
    store.failing = {"get"}
    rig = Rig(store)
    for prompt in prompts:
        rig.ask(prompt)
        rig.pass_time(0.3)
    assert store.calls["get"] <= 6
    assert (caplog.text.count("not loading blocks"), caplog.text.count("again")) == (1, 0)


def test_a_tier_that_has_lost_blocks_gets_them_back_at_their_next_hit():
    store = Store()
    rig = Rig(store)
    rig.ask(DOCUMENT)
    store.clear()
    rig.pass_time(RECHECK_SECONDS)
    rig.ask(DOCUMENT)
    assert len(store) == 8


def test_a_full_tier_is_still_read_and_catches_up_once_there_is_room():
    store = stored(DOCUMENT)
    rig = Rig(store)
    store.failing = {"put"}
    assert [rig.ask(OTHER), rig.ask(DOCUMENT)] == [0, 256]
    assert (rig.counts()["dropped"], len(store)) == (8, 8)
    store.failing = set()
    rig.pass_time(MAX_RETRY_SECONDS)
    rig.ask(OTHER)
    assert len(store) == 16
    assert rig.offloader.connectors[0].is_up


def test_an_unexpected_error_is_a_miss_too_and_its_words_stay_out_of_the_log(caplog):
    def fail(_):
        raise RuntimeError("password hunter2")

    store = stored(DOCUMENT)
    store.after["get"] = fail
    assert Rig(store).ask(DOCUMENT) == 0
    assert "RuntimeError" in caplog.text
    assert "hunter2" not in caplog.text


def test_thrashing_is_noticed_slows_admission_and_passes(caplog):
    store = Store()
    store.failing = {"put"}
    rig = Rig(store, num_blocks=16)

    def most_running(*seeds):
        rig.add(*(ask(text(129, seed), 20) for seed in seeds))
        rig.step(8)
        count = rig.engine.stats.running
        rig.run()
        return count

    assert [most_running(seed, seed + 1, seed + 2) for seed in (0, 3, 6)] == [2, 2, 2]
    assert not rig.cache.thrash.is_thrashing
    for seed in [*range(10, 16)] * 4:
        rig.ask(text(129, seed))
    assert rig.cache.thrash.is_thrashing
    assert rig.cache.thrash.num_recomputed > 16
    assert caplog.text.count("thrashing") == 1
    rig.add(ask(text(129, 30), 20), ask(text(6 * 32, 31), 20))
    rig.step(8)
    assert rig.engine.stats.running == 1
    rig.now += 61
    rig.step(2)
    assert rig.engine.stats.running == 2


def test_blocks_that_come_back_from_a_tier_are_not_thrashing():
    rig = Rig(Store(), num_blocks=16)
    for seed in [*range(6)] * 4:
        rig.ask(text(128, seed))
    assert rig.counts()["loaded"] > 16
    assert rig.cache.thrash.num_recomputed == 0


def test_a_clean_stop_stores_what_an_outage_left_in_the_pool_alone():
    store = Store()
    rig = Rig(store, num_blocks=24)
    store.failing = {"contains"}
    for prompt in (text(200, 2), DOCUMENT, OTHER):
        rig.ask(prompt)
    rig.ask(text(200, 3), kv_cache=CacheOptions(store=False))  # it takes blocks that were offered
    store.failing = set()
    assert not len(store)
    rig.engine.close()
    assert [Rig(store).ask(prompt) for prompt in (OTHER, text(200, 3))] == [8 * 32, 0]
    for prompt in (text(200, 2), DOCUMENT):
        Rig(store).ask(prompt)  # whatever it finds gives the right answer


def test_a_stop_that_is_cut_short_has_stored_the_prefix_in_use_before_stale_ones():
    store = Store()
    rig = Rig(store)
    rig.held = {"kvtide-store"}
    for seed in range(1, 5):
        rig.ask(text(200, seed))
    rig.now += 86_400
    for _ in range(3):
        rig.ask(DOCUMENT)
    store.after["put"] = lambda _: len(store) >= 8 and store.failing.add("put")
    rig.engine.close()
    assert len(store) == 8 and Rig(store).ask(DOCUMENT) == 8 * 32
