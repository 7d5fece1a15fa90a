"""A real model, real threads and real servers."""

import errno
import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from queue import SimpleQueue

import pytest

from kvtide import LLM
from kvtide.engine.thread import EngineThread
from kvtide.kv.tiers import open_tier
from kvtide.kv.tiers.disk import DiskTier
from kvtide.kv.tiers.s3 import S3Tier
from kvtide.runtime import load
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from testkit.servers import Proxy
from tests.engine.fake import ask, text
from tests.engine.test_masked_reference import write_gates
from tests.server import harness
from tests.server.harness import wait_until

DOCUMENT = text(8 * 32 + 5)


class Served:
    def __init__(self, engine):
        self.engine = engine
        self.connectors = engine.cache.blocks.tiers.connectors if engine.cache.blocks.tiers else []
        self._deltas = SimpleQueue()
        self.thread = EngineThread(engine, self._deltas.put, self._deltas.put)

    def ask(self, prompt):
        """The cached tokens, and the logprobs."""
        self.thread.submit([ask(prompt, 1, logprobs=5)])
        (delta,) = self._deltas.get(timeout=60)
        return delta.cached_tokens, delta.logprobs

    def await_writes(self):
        wait_until(lambda: not any(writer.num_queued for writer in self.engine.cache.blocks.tiers.writers))


@contextmanager
def serving(model, *tiers, **settings):
    defaults = {"model": model, "kv_tier": list(tiers), "kv_cache_memory_bytes": "1MiB", "kv_warming": False}
    with closing(load(Settings.model_validate(defaults | settings))) as runtime:
        served = Served(runtime.engine)
        try:
            yield served
        finally:
            served.thread.stop()


def ask_once(model, *tiers, prompt=DOCUMENT, **settings):
    with serving(model, *tiers, **settings) as served:
        answer = served.ask(prompt)
        if tiers:
            served.await_writes()  # on a busy machine, S3 can outlast the time that a stop allows
        return answer


@pytest.mark.parametrize("kind", ["disk", "redis", "s3"])
def test_after_a_restart_a_document_is_loaded_with_logprobs_equal_to_the_bit(
    kind, tiny_model, tmp_path, request, patient
):
    url = tmp_path if kind == "disk" else request.getfixturevalue(f"{kind}_server").url()
    cached, logprobs = ask_once(tiny_model, url)
    assert cached == 0
    assert ask_once(tiny_model, url) == (256, logprobs)


@pytest.mark.parametrize(
    ("policy", "pool", "codec"),
    [("dms", "auto", "int4"), ("dms", "int4", "sparse"), ("window", "auto", "int8"), ("snapkv", "int8", "int4")],
)
def test_a_compacted_conversation_goes_on_from_a_lossy_disk_after_each_restart(
    policy, pool, codec, tiny_model, tmp_path, patient
):
    gates, tier = write_gates(tiny_model, tmp_path / "gates"), f"{tmp_path / 'kv'}?codec={codec}"
    settings = {"kv_retention": policy, "kv_budget": 512, "kv_gates": gates, "kv_cache_dtype": pool, "threads": 1}
    for length, least in ((650, 0), (780, 640), (790, 768)):
        cached, (restored,) = ask_once(tiny_model, tier, prompt=text(790)[:length], **settings)
        assert cached == least
    _, (computed,) = ask_once(tiny_model, prompt=text(790), **settings)
    assert restored.logprob == pytest.approx(computed.logprob, abs=0.05 if pool == "auto" else 0)


@pytest.mark.parametrize("change", ["nothing", "one weight", "rope", "quantization"])
def test_other_weights_settings_or_formats_under_the_same_name_miss(change, tiny_model, tmp_path, patient):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    ask_once(model, tmp_path / "kv")
    if change == "one weight":
        weights = bytearray((model / "model.safetensors").read_bytes())
        weights[len(weights) // 4 * 2] ^= 1
        (model / "model.safetensors").write_bytes(weights)
    if change == "rope":
        config = json.loads((model / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] *= 2
        (model / "config.json").write_text(json.dumps(config))
    with serving(model, tmp_path / "kv", quantization="int8" if change == "quantization" else None) as served:
        assert served.ask(DOCUMENT)[0] == 256 * (change == "nothing")
        assert served.connectors[0].counts["missed"] == 8 * (change != "nothing")


def test_a_kill_in_mid_write_leaves_only_whole_blocks(tiny_model, tmp_path, patient):
    script = """
import os, pathlib, sys
from kvtide import LLM
def replace(*paths):  # the fourth record is written, but not in its place yet
    if len(list(pathlib.Path(sys.argv[2]).rglob("*.kv"))) == 3:
        os.kill(os.getpid(), 9)
    os.replace(*paths)
pathlib.Path.replace = replace
LLM(sys.argv[1], kv_tier=sys.argv[2]).generate(list(map(int, sys.argv[3:])))
"""
    killed = subprocess.run([sys.executable, "-c", script, tiny_model, tmp_path, *map(str, DOCUMENT)], check=False)
    assert killed.returncode == -9
    _, logprobs = ask_once(tiny_model)
    assert ask_once(tiny_model, tmp_path) == (3 * 32, logprobs)
    assert ask_once(tiny_model, tmp_path) == (8 * 32, logprobs)


def test_a_full_disk_gives_up_old_blocks_for_new_ones(tiny_model, tmp_path, patient, monkeypatch):
    def write_unless_full(tier, path, parts):
        if path.suffix == ".kv" and len(list(tmp_path.rglob("*.kv"))) >= 24:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(tier, path, parts)

    write = DiskTier._write
    monkeypatch.setattr(DiskTier, "_write", write_unless_full)
    with serving(tiny_model, tmp_path) as served:
        for prompt in (*(text(len(DOCUMENT), seed) for seed in (1, 2, 3)), DOCUMENT):
            _, logprobs = served.ask(prompt)
            served.await_writes()
        connector = served.connectors[0]
        assert (connector.is_up, connector.counts["dropped"]) == (True, 0)
        assert connector.counts["evicted"] == 32 - len(list(tmp_path.rglob("*.kv")))
    assert ask_once(tiny_model, tmp_path) == (256, logprobs)


def test_the_cap_holds_across_restarts(tiny_model, tmp_path):
    for seed in range(3):
        ask_once(tiny_model, f"{tmp_path}?size=100KiB", prompt=text(300, seed))
        assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.kv")) <= 100 * 1024


def test_a_redis_that_stalls_after_saying_hit_costs_only_a_recomputation(tiny_model, redis_server, monkeypatch):
    monkeypatch.setattr(
        "kvtide.kv.offload.transfers.cost_model._MIN_PATIENCE", 2
    )  # for the probe, however busy the machine is
    _, logprobs = ask_once(tiny_model, redis_server.url())
    with Proxy(redis_server.port) as proxy, serving(tiny_model, redis_server.url(proxy.port, timeout="1h")) as served:
        proxy.allowance = 2000  # enough for the probe, but not for one block
        assert served.ask(DOCUMENT) == (0, logprobs)
        wait_until(lambda: proxy.allowance == 0)  # the engine may have won the race before the reply began
        assert served.connectors[0].counts["late"] == 8
        assert served.thread.call(lambda engine: engine.stats.held_blocks).result(60) == 0
        proxy.allowance = None


def test_a_dead_redis_is_a_miss_and_is_used_again_when_it_is_back(tiny_model, redis_server, patient, caplog):
    with serving(tiny_model, redis_server.url()) as served:
        connector = served.connectors[0]
        redis_server.stop()
        try:
            assert served.ask(DOCUMENT) == ask_once(tiny_model)
            served.await_writes()
            assert (connector.counts["missed"], connector.is_up) == (8, False)
        finally:
            redis_server.start()
        wait_until(lambda: connector.reads.allows_calls and connector.writes.allows_calls)
        served.ask([*DOCUMENT, *text(40, 1)])
    assert connector.is_up
    with closing(open_tier(redis_server.url())) as tier:
        assert tier.usage().num_records == 9


def test_a_redis_cluster_that_comes_up_late_is_named_and_left_alone(tiny_model, redis_cluster, patient, caplog):
    with serving(tiny_model, redis_cluster.url()) as served:
        connector = served.connectors[0]
        served.ask(DOCUMENT)
        served.await_writes()
        with redis_cluster:
            for seed in (1, 2):
                wait_until(lambda: connector.reads.allows_calls and connector.writes.allows_calls)
                assert served.ask(text(100, seed))[0] == 0
                served.await_writes()
    assert not connector.is_up
    assert caplog.text.count("Redis Cluster is not supported; name a single server or a primary; not storing") == 1


@pytest.mark.parametrize("route", ["/metrics", "/v1/cache"])
def test_a_slow_listing_of_s3_holds_up_no_write_and_is_made_once(tiny_model, s3_server, monkeypatch, route):
    def list_slowly(tier):
        listings.append(tier)
        may_end.wait()
        return entries(tier)

    entries, listings, may_end = S3Tier.entries, [], threading.Event()
    monkeypatch.setattr(S3Tier, "entries", list_slowly)
    with harness.serving(tiny_model, kv_tier=[s3_server.url()]) as server:
        try:
            assert [server.fetch(route).status for _ in range(3)] == [200] * 3
            server.complete(DOCUMENT)
            wait_until(lambda: server.runtime.engine.cache.blocks.tiers.connectors[0].counts["stored"] == 8)
        finally:
            may_end.set()
        wait_until(lambda: json.loads(server.fetch("/v1/cache").data)["tiers"][0]["blocks"] == 8)
    assert len(listings) == 1


def test_the_engine_warms_by_itself_after_a_start_and_then_sleeps(tiny_model, tmp_path, patient):
    with serving(tiny_model, tmp_path, kv_warming=True) as served:
        for _ in range(2):
            served.ask(DOCUMENT)
    with serving(tiny_model, tmp_path, kv_warming=True) as served:
        wait_until(lambda: served.engine.stats.cached_blocks == 8 and served.engine.pause == float("inf"))
        steps, step = [], served.engine.step
        served.engine.step = lambda: steps.append(step())
        time.sleep(0.2)
        assert len(steps) <= 1  # the last transfer's wake-up may still have been on its way


def test_closing_ends_every_thread(tiny_model, tmp_path):
    before = set(threading.enumerate())
    ask_once(tiny_model, "memory://?size=1MiB", tmp_path)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_tier": "ftp://user:hunter2@host"}, "a tier must be"),
        ({"kv_tier": "redis//:hunter2@host:6379/0"}, "a tier must be"),
        ({"kv_tier": "redis/:hunter2@host:6379/0"}, "a tier must be"),
        ({"kv_tier": "/dev/null/kv"}, "name a folder that this user can write to"),
        ({"kv_tier": "memory://?size=1000TiB"}, "lower their size="),
        ({"kv_tier": "memory://", "enable_prefix_caching": False}, "needs prefix caching"),
    ],
)
def test_a_tier_that_cannot_work_stops_the_start(settings, message, tiny_model):
    with pytest.raises(KvtideError, match=message) as refusal:
        load(Settings.model_validate({"model": tiny_model, **settings}))
    assert "hunter2" not in str(refusal.value)


def test_the_library_takes_kv_cache_as_the_server_does(tiny_model, tmp_path):
    with LLM(tiny_model, kv_tier=tmp_path) as llm:
        llm.generate(DOCUMENT, kv_cache={"store": False})
        llm.chat([{"role": "user", "content": "tide " * 50}], kv_cache={"store": False, "exact": True})
        for slip in ({"stored": False}, {"store": "no"}, "exact"):
            with pytest.raises(KvtideError, match=r"kv_cache\S* must be"):
                llm.generate(DOCUMENT, kv_cache=slip)
    assert not list(tmp_path.rglob("*.kv"))
