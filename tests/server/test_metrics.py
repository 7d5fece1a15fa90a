"""Each counter's exact value, after traffic that is known to the token."""

import json

import pytest

from kvtide.kv.table import CacheOptions
from kvtide.kv.tiers.record import HEADER_BYTES
from kvtide.server.metrics.cache import cache_metrics
from tests.engine.fake import LAYOUT, Client, ask, make_engine, text
from tests.engine.fake_heads import policies
from tests.kv.rig import Rig, Store, stored
from tests.server.harness import COMPLETIONS, serving, wait_until

DOCUMENT = text(4 * 32 + 5)


def read(client, name):
    """The samples that are not zero, by the values of their labels. A tier's own name is left out."""
    tiers = client.engine.cache.blocks.tiers
    families = cache_metrics(client.engine, [connector.tier.usage() for connector in tiers.connectors] if tiers else [])
    samples = [sample for family in families for sample in family.samples if sample.name == f"kvtide_{name}"]
    assert samples, f"there is no {name}"
    labels = (" ".join(value for key, value in sample.labels.items() if key != "tier") for sample in samples)
    return {label: sample.value for label, sample in zip(labels, samples, strict=True) if sample.value}


def test_blocks_are_counted_by_state_and_sharing():
    client = Client(make_engine(16)).run(ask(text(70, 1), 1))
    requests = [ask(DOCUMENT[:64] + text(10, seed), 8) for seed in (2, 3)]
    client.add(*requests)
    client.step(2)  # the second waits a step for the prefix
    assert read(client, "blocks") == {"live": 4, "cached": 2, "free": 10}
    assert read(client, "shared_blocks") == {"": 2}
    assert read(client, "wasted_slots") == {"": (96 - 76) + (96 - 75)}
    client.engine.abort(requests[0])
    client.run()
    client.engine.reset_cache("", tiers=False)
    assert read(client, "reclaimed_blocks_total") == {"finished": 3 + 3, "aborted": 1, "reset": 4}
    assert read(client, "blocks") == {"free": 16}


def test_eviction_shows_as_recomputed_tokens():
    client = Client(make_engine(6))
    for prompt in (DOCUMENT, text(100, 1), DOCUMENT):  # the second needs four blocks, and two are empty
        client.run(ask(prompt, 1))
    assert read(client, "prompt_tokens_by_source_total") == {"computed": 133 + 100 + 69, "pool": 64}
    assert read(client, "recomputed_tokens_total") == {"evicted": 64}
    assert read(client, "recomputed_blocks_total") == {"": 2}
    assert read(client, "reclaimed_blocks_total") == {"finished": 5 + 4 + 5, "evicted": 2 + 2}
    assert read(client, "prompt_misses_total") == {"never_seen": 2, "evicted": 1}
    assert read(client, "estimated_hit_rate") == pytest.approx({"1": 64 / 366, "2": 128 / 366, "4": 128 / 366})


def test_preemption_shows_as_recomputed_tokens():
    client = Client(make_engine(5, prefix_caching=False)).run(ask(text(60, 1), 20), ask(text(60, 2), 20))
    assert read(client, "recomputed_tokens_total") == {"preempted": 64}
    assert read(client, "reclaimed_blocks_total") == {"preempted": 2, "finished": 3 + 3}
    assert client.engine.stats.computed_tokens == 2 * 79 + 64
    assert read(client, "prompt_misses_total") == {}


def test_compaction_is_counted_and_is_no_miss():
    client = Client(make_engine(8, policies=policies()))
    for seed in (1, 2):
        client.run(ask(text(170, seed), 1, kv_cache=CacheOptions(retention="window", budget=96)))
    assert read(client, "compactions_total") == {"": 2 * 3}
    assert read(client, "reclaimed_blocks_total")["compacted"] == 2 * 3
    assert read(client, "prompt_misses_total") == read(client, "recomputed_tokens_total") == {}


def test_a_read_budget_counts_its_tokens_and_their_pages():
    client = Client(make_engine()).run(ask(text(190), 5, kv_cache=CacheOptions(read_budget=128)), ask(text(190, 1), 5))
    assert read(client, "budget_tokens_total") == {"": 4}
    assert read(client, "budget_pages_total") == {"read": 4 * 4, "skipped": 2 + 2 + 3 + 3}


def test_each_tier_counts_its_own_tokens_bytes_and_calls():
    rig = Rig(stored(DOCUMENT[:65]), stored(DOCUMENT))
    assert rig.ask(DOCUMENT) == 128
    first, second = (tier.calls for tier in rig.tiers)
    record = LAYOUT.block_bytes + HEADER_BYTES
    assert read(rig, "prompt_tokens_by_source_total") == {"tier0": 64, "tier1": 64, "computed": 5}
    assert read(rig, "tier_blocks_total") == {"0 loaded": 2, "0 missed": 2, "0 stored": 2, "1 loaded": 2}
    moved = {"0 read": 2 * record, "0 write": 2 * record, "1 read": 2 * record}
    assert read(rig, "tier_transferred_bytes_total") == moved
    assert read(rig, "tier_call_seconds_count") == {"0 read": first["get"], "0 write": 1, "1 read": second["get"]}
    assert read(rig, "tier_bytes") == {"0": 4 * record, "1": 4 * record}
    assert read(rig, "tier_compression_ratio") == dict.fromkeys("01", LAYOUT.block_bytes / record)


def test_a_block_is_in_transfer_until_it_is_stored_and_a_failure_is_counted():
    rig = Rig(store := Store(), num_blocks=8)
    rig.held = {"kvtide-store"}
    rig.ask(DOCUMENT)
    assert read(rig, "blocks") == {"transfer": 4, "free": 4}
    assert read(rig, "tier_queued_writes") == {"0": 4}
    assert read(rig, "tier_up") == {"0": 1}
    store.failing, rig.held = {"put"}, set()
    rig.work()
    assert read(rig, "blocks") == {"cached": 4, "free": 4}
    assert read(rig, "tier_errors_total") == {"0 write": 1}
    assert read(rig, "tier_up") == {}


def test_a_prefetch_is_useful_if_its_request_runs_and_wasted_if_it_leaves():
    other = text(65, 1)
    rig = Rig(stored(DOCUMENT, other), max_num_seqs=1)
    leaving = ask(other)
    rig.add(ask([1], 20), ask(DOCUMENT), leaving)
    rig.step(5)
    rig.engine.abort(leaving)
    rig.run()
    assert read(rig, "prefetched_blocks_total") == {"useful": 4, "wasted": 2}


def test_requests_are_counted_by_outcome_and_steps_by_phase(tiny_model):
    with serving(tiny_model, max_waiting_requests=1) as server:
        server.complete(max_tokens=5)
        server.refusal(COMPLETIONS, b"{")
        server.refusal(COMPLETIONS, {"prompt": [7] * 3000})
        steps = server.metrics()
        server.backend.allow(0)
        with server.complete(stream=True):
            wait_until(server.backend.is_holding)
            with server.complete(stream=True):
                server.refusal(COMPLETIONS, {"prompt": "a"}, 429)
        wait_until(lambda: server.metrics()["kvtide_requests_total", "cancelled"] == 2)
        metrics = server.metrics()
        advice = json.loads(server.fetch("/v1/cache").data)["advice"]
    outcomes = {"finished": 1, "invalid": 2, "refused": 1, "cancelled": 2, "failed": 0}
    assert {outcome: metrics["kvtide_requests_total", outcome] for outcome in outcomes} == outcomes
    assert (metrics["kvtide_max_waiting_requests"], steps["kvtide_step_seconds_count"]) == (1, 5)
    phases = [steps["kvtide_step_phase_seconds_total", phase] for phase in ("schedule", "prepare", "model", "output")]
    assert sum(phases) == pytest.approx(steps["kvtide_step_seconds_sum"])
    assert advice == {"requests": 1, "hit_rate": 0, "hit_rate_at_2x": 0, "hit_rate_at_4x": 0}
