"""What is announced, and how it is sent. The engine's state machines check that nothing false ever is."""

import socket
import threading
from contextlib import closing

import msgpack
import pytest
import zmq

from kvtide.kv.events import publisher
from kvtide.kv.events.config import KVEventsConfig
from kvtide.kv.events.publisher import Publisher
from kvtide.kv.events.tracker import AllBlocksCleared, BlockStored, EventTracker
from kvtide.kv.table import CacheOptions
from kvtide.support.errors import KvtideError
from tests.engine.fake import Client, ask, make_engine, text
from tests.engine.fake_heads import policies
from tests.kv.rig import Rig, Store, stored
from tests.kv.router import Index, follow, free_url, opened, replay
from tests.kv.test_warming import FAVOURITE, used_store

PROMPT = text(129)


def publishing(**keys):
    return closing(Publisher(KVEventsConfig(**keys), 0))


def test_events_have_vllms_fields():
    client = Client(make_engine(2))
    index = follow(client.engine)
    client.run(ask(PROMPT[:64], 1, cache_salt="s\ud800")).engine.close()
    hashes, place = index.events[1]["block_hashes"], {"medium": "GPU", "group_idx": 0}
    assert [block.bit_length() for block in hashes] == [64, 64]
    assert sorted(index.events[2].pop("block_hashes")) == sorted(hashes)
    chain = {"block_hashes": hashes, "parent_block_hash": None, "token_ids": PROMPT[:64], "block_size": 32}
    extras = {"lora_id": None, "lora_name": None, "extra_keys": [["s?"], None], "kv_cache_spec_kind": "full_attention"}
    assert index.events == [
        {"type": "AllBlocksCleared"},
        {"type": "BlockStored", **chain, **extras, **place},
        {"type": "BlockRemoved", **place},
        {"type": "AllBlocksCleared"},
    ]


@pytest.mark.parametrize(
    ("tier", "config", "fields", "num_blocks"),
    [
        (None, {}, {}, 6),
        (None, {"overlaps": True}, {"n": 2}, 6),
        ("", {}, {}, 6),
        ("codec=int8", {}, {}, 0),
        (None, {"policies": policies()}, {"kv_cache": CacheOptions(retention="window", budget=96)}, 3),
        (None, {"mix": "full+state"}, {"kv_cache": CacheOptions(read_budget=128)}, 4),
        (None, {}, {"kv_cache": CacheOptions(store=False)}, 0),
        (None, {}, {"leaves_text": False}, 0),
    ],
    ids=["computed", "samples", "loaded", "lossy", "compacted", "read budget", "not for tiers", "not to be stored"],
)
def test_only_exact_prefixes_that_may_be_stored_are_announced(tier, config, fields, num_blocks):
    rig = Rig(Store() if tier is None else stored(PROMPT, options=tier), **config)
    index = follow(rig.engine)
    rig.run(ask(PROMPT, 70, **fields))
    assert sum(len(event["block_hashes"]) for event in index.events if event["type"] == "BlockStored") == num_blocks


def test_a_warmed_prefix_is_announced_once_a_request_shows_its_tokens():
    rig = Rig(used_store(), kv_warming=True)
    index = follow(rig.engine)
    rig.pass_time(1)
    assert rig.cache.num_empty < rig.cache.num_blocks and not index.prefixes
    assert rig.ask(FAVOURITE) == index.cached_tokens(FAVOURITE) == 128


def test_a_reset_clears_all_blocks_only_if_no_other_tenant_has_any():
    client = Client(make_engine())
    index = follow(client.engine)
    client.run(ask(PROMPT, 1, tenant="a"), ask(PROMPT[:65], 1, tenant="b"))
    for tenant, last, left in (("a", "BlockRemoved", 64), ("b", "AllBlocksCleared", 0)):
        client.engine.reset_cache(tenant, tiers=False)
        assert (index.events[-1]["type"], index.cached_tokens(PROMPT)) == (last, left)


@pytest.mark.parametrize(
    ("endpoint", "rank", "url", "binds", "is_exposed"),
    [
        (None, 0, "tcp://127.0.0.1:5557", True, False),
        ("tcp://*:5557", 2, "tcp://*:5559", True, True),
        ("tcp://[::]:1", 0, "tcp://[::]:1", True, True),
        ("tcp://[::1]:1", 1, "tcp://[::1]:2", True, False),
        ("tcp://router.llm-d:5557", 1, "tcp://router.llm-d:5558", False, False),
        ("ipc:///run/kv", 1, "ipc:///run/kv_dp1", True, False),
    ],
)
def test_an_endpoint_is_bound_or_connected_to_and_each_replica_has_its_own(endpoint, rank, url, binds, is_exposed):
    address, _ = KVEventsConfig(endpoint=endpoint).addresses(rank)
    assert (*address, address.is_exposed) == (url, binds, is_exposed)


def test_a_subscriber_connects_to_a_replica_and_gets_topic_number_and_batch(monkeypatch):
    host, _, port = (url := free_url()).rpartition(":")
    monkeypatch.setattr("kvtide.kv.events.config.DEFAULT_ENDPOINT", f"{host}:{int(port) - 1}")
    with closing(Publisher(KVEventsConfig(topic="kv@pod@m"), 1)) as events, opened(zmq.SUB) as subscriber:
        subscriber.connect(url)
        while not subscriber.poll(10):  # until the subscription has arrived
            events.publish([AllBlocksCleared()])
        topic, number, payload = subscriber.recv_multipart()
    timestamp, *rest = msgpack.unpackb(payload)
    assert (topic, len(number), type(timestamp), rest) == (b"kv@pod@m", 8, float, [[{"type": "AllBlocksCleared"}], 1])


def test_a_subscriber_that_never_reads_holds_nothing_up_and_can_have_the_latest_replayed():
    url, batch = free_url(), [BlockStored([bytes(16)], None, [70_000] * 2000, "")]
    with opened(zmq.SUB) as stuck:
        stuck.rcvhwm = 1
        endpoint = f"tcp://127.0.0.1:{stuck.bind_to_random_port('tcp://127.0.0.1')}"
        with publishing(endpoint=endpoint, replay_endpoint=url, hwm=1, buffer_steps=1500, topic="t") as events:
            assert all(events.publish(batch) for _ in range(2000))
            while not replay(url, 1999):
                pass
            malformed = [[b"x"], [b"", b"short"], [b"", bytes(8), b""]]
            assert [one[:2] for one in replay(url, 0, malformed)] == [(b"t", number) for number in range(500, 2000)]


def test_a_full_queue_has_subscribers_start_afresh(tmp_path, monkeypatch, caplog):
    is_stuck, may_go_on, encode = threading.Event(), threading.Event(), publisher.encode

    def encode_late(*arguments):
        is_stuck.set()
        may_go_on.wait()
        return encode(*arguments)

    monkeypatch.setattr(publisher, "encode", encode_late)
    client, index, url = Client(make_engine()), Index(), free_url()
    with publishing(endpoint=f"ipc://{tmp_path}/e", replay_endpoint=url, max_queue_size=2) as events:
        blocks = client.engine.cache.blocks
        blocks.events = EventTracker(blocks.pool, events.publish)
        try:
            client.run(ask(PROMPT, 1))
            is_stuck.wait()
            for seed in (1, 2, 3, 1):
                client.run(ask(text(129, seed), 1))
        finally:
            may_go_on.set()
        while len(batches := replay(url, 0)) < 3:
            pass
    for *_, payload in batches:
        index.apply(payload)
    assert [index.cached_tokens(text(129, seed)) for seed in range(4)] == [0, 128, 0, 0]
    assert "raise max_queue_size" in caplog.text


def test_an_address_that_is_taken_is_refused_and_a_file_is_left_alone(tmp_path):
    (file := tmp_path / "notes").write_text("kept")
    endpoint, url = f"ipc://{tmp_path}/e", free_url()
    with socket.socket(socket.AF_UNIX) as crashed:  # what it leaves is in nobody's way
        crashed.bind(f"{tmp_path}/e")
    with publishing(endpoint=endpoint, replay_endpoint=url):
        for second in ({"endpoint": endpoint + "2", "replay_endpoint": url}, {"endpoint": endpoint}):
            with pytest.raises(KvtideError, match="already in use"):
                publishing(**second)
    with pytest.raises(KvtideError, match=r"cannot listen on ipc://.*a file is there"):
        publishing(endpoint=f"ipc://{file}")
    assert file.read_text() == "kept"
