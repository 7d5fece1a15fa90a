import random
import sys
from contextlib import contextmanager

import pytest
import zmq

from kvtide.kv.events.tracker import AllBlocksCleared
from kvtide.runtime.loading import load_server
from kvtide.settings import ServerSettings
from kvtide.support.errors import KvtideError
from tests.engine.fake import text
from tests.kv.router import ON, Index, free_url, opened
from tests.server.harness import serving
from tests.server.test_cache_routes import RESET, cached_tokens, call
from tests.server.test_explain import explain
from tests.tiny import make_checkpoint

PROMPTS = [text(64, seed % 2) + text(37 + 32 * (seed % 3), 10 + seed) for seed in range(6)]
CASES = [(prompt, salt) for prompt in PROMPTS for salt in ("", "salt")]

pytestmark = pytest.mark.usefixtures("patient")


@contextmanager
def followed(model, **settings):
    """A server, and a function that gives a subscriber's index once it has all that was sent."""
    index = Index()

    def publish(*events):
        server.server.bridge.thread.call(lambda _: server.runtime.events.publish(events)).result()

    def catch_up():
        server.wait_until_idle()
        publish()  # no step sends an empty batch, so this marks the end
        while index.apply(subscriber.recv_multipart()[2]):
            pass
        return index

    with opened(zmq.SUB) as subscriber:
        port = subscriber.bind_to_random_port("tcp://127.0.0.1")
        config = ON | {"endpoint": f"tcp://127.0.0.1:{port}"}
        with serving(model, kv_events_config=config, threads=1, **settings) as server:
            while not subscriber.poll(10):  # until the subscription has arrived
                publish(AllBlocksCleared())
            yield server, catch_up


@pytest.mark.parametrize("kind", ["plain", "tier", "overflow", "delta_net", "windowed"])
def test_a_subscriber_agrees_with_explain_through_evictions_and_a_reset(kind, tiny_model, hybrid_models, tmp_path):
    settings = {
        "plain": {"kv_cache_memory_bytes": 12 * 8192},
        "tier": {"kv_cache_memory_bytes": 12 * 8192, "kv_tier": [tmp_path], "kv_warming": False},
        "overflow": {"kv_cache_memory_bytes": 4 * 8192, "kv_overflow": tmp_path, "kv_overflow_bytes": 8 * 8192},
    }.get(kind, {"kv_cache_memory_bytes": "256KiB"})
    with followed(hybrid_models.get(kind, tiny_model), **settings) as (server, catch_up):

        def compare():
            index = catch_up()
            answers = [explain(server, prompt, cache_salt=salt) for prompt, salt in CASES]
            pooled = [answer.get("row_tokens", answer["tokens"]["pool"]) for answer in answers]
            assert [index.cached_tokens(*case) for case in CASES] == pooled
            return pooled

        for prompt, salt in [*CASES, *random.Random(0).sample(CASES, 6)]:
            cached_tokens(server, prompt=prompt, cache_salt=salt)
            assert any(compare())
        assert any(event["type"] == "BlockRemoved" for event in catch_up().events)
        call(server, RESET, b"")
        assert not any(compare())


def test_a_model_without_a_full_layer_is_refused_and_its_address_is_free_again(tmp_path):
    model = make_checkpoint(tmp_path / "model", "mistral", sliding_window=45)
    config = ON | {"endpoint": f"ipc://{tmp_path}/e", "replay_endpoint": free_url()}
    settings = ServerSettings(model=model, kv_events_config=config, kv_cache_memory_bytes="4MiB", threads=1)
    for _ in range(2):
        with pytest.raises(KvtideError, match="this model has none"):
            load_server(settings)


def test_the_extra_is_needed_only_if_events_are_on(tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "zmq", None)
    with pytest.raises(KvtideError, match=r"pip install 'kvtide\[events\]'"):
        load_server(ServerSettings(model=tiny_model, kv_events_config=ON))
    with serving(tiny_model, kv_events_config={"topic": "kv"}, threads=1) as server:
        assert server.runtime.events is server.runtime.engine.cache.blocks.events is None
    assert "has no effect without" in caplog.text
