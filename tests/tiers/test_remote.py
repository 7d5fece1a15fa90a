"""Redis and S3, when they or the network misbehave."""

import shutil
import subprocess
import time
import traceback
from types import SimpleNamespace

import pytest
import redis
from obstore.store import S3Store

from kvtide.kv.tiers import open_tier, s3
from kvtide.kv.tiers.base import TierError, TierRefusedError
from kvtide.kv.tiers.naming import NAMESPACE
from testkit.servers import HOST, Proxy, RedisServer, free_ports
from tests.services import require
from tests.tiers.items import SIZE, chain, contents, held, keys, singles, stored


@pytest.fixture(params=["redis_server", "s3_server"])
def server(request):
    return request.getfixturevalue(request.param)


def eventually(attempt):
    """The tiers' short timeouts may also strike on a busy machine."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return attempt()
        except (TierError, AssertionError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def refusal(url):
    with pytest.raises(TierRefusedError) as caught:
        open_tier(url)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("allowance", [0, 150_000], ids=["at once", "in mid-record"])
def test_a_stall_is_an_error_and_the_tier_recovers(opened, server, allowance):
    items = chain("a", 3, size=100_000)
    with Proxy(server.port) as proxy:
        tier = opened(server.url(proxy.port, timeout="300ms"))
        eventually(lambda: tier.put(items))
        proxy.allowance = allowance
        with pytest.raises(TierError, match=r"(?i)timed out|timeout"):
            tier.get(keys(items))
        proxy.allowance = None
        # In another order, so that a late reply to the first call would show.
        assert eventually(lambda: stored(tier, items[::-1])) == contents(items[::-1])


def test_a_dropped_connection_is_replaced_unnoticed(opened, server):
    items = chain("a", 2)
    with Proxy(server.port) as proxy:
        tier = opened(server.url(proxy.port))
        tier.put(items)
        proxy.cut()
        assert stored(tier, items) == contents(items)


def test_every_call_to_a_dead_server_raises_a_tier_error(opened, server, caplog):
    tier = opened(server.url(*free_ports(1)))
    assert "it will be used once it answers" in caplog.text
    items = chain("a", 2)
    calls = [(method, keys(items)) for method in (tier.contains, tier.get, tier.touch, tier.delete)]
    calls += [(tier.put, items), (tier.read_note, "a"), (tier.write_note, "a", b""), (tier.usage,), (tier.clear,)]
    for method, *arguments in [*calls, (list, tier.entries())]:
        with pytest.raises(TierError, match=tier.name):
            method(*arguments)


def test_redis_is_used_again_after_a_restart(opened, redis_server):
    tier = opened(redis_server.url())
    items = chain("a", 2)
    tier.put(items)
    redis_server.stop()
    with pytest.raises(TierError):
        tier.get(keys(items))
    redis_server.start()
    assert stored(tier, items) == [None, None]
    tier.put(items)
    assert stored(tier, items) == contents(items)


def test_redis_takes_a_password_and_never_shows_it(opened, tmp_path):
    with require(RedisServer)(tmp_path, "--requirepass", "s3cr/t@") as server:
        address = f"{HOST}:{server.port}"
        tier = opened(f"redis://:s3cr%2Ft%40@{address}/1")
        assert (tier.name, tier.usage()) == (f"redis://{address}/1", (0, 0))
        assert "refused the user name or password" in refusal(f"redis://{address}")
        assert "hunter2" not in refusal(f"redis://me:hunter2@{address}")
        assert "DB index" in refusal(f"redis://:s3cr%2Ft%40@{address}/99")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_redis_over_tls_checks_the_certificate(opened, tmp_path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run([*request.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    (port,) = free_ports(1)
    options = f"--tls-port {port} --tls-cert-file cert.pem --tls-key-file key.pem --tls-auth-clients no"
    with require(RedisServer)(tmp_path, *options.split()):
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(f"rediss://{HOST}:{port}")
        tier = opened(f"rediss://{HOST}:{port}?ssl_ca_certs={tmp_path}/cert.pem")
        items = chain("a", 2, size=100_000)
        tier.put(items)
        assert stored(tier, items) == contents(items)


@pytest.mark.parametrize("database", [0, 1])
def test_a_redis_cluster_is_refused_by_name(redis_cluster, database):
    with redis_cluster:
        assert "Redis Cluster is not supported" in refusal(f"redis://{HOST}:{redis_cluster.port}/{database}")


def test_a_redis_sentinel_is_refused_by_name(tmp_path):
    (tmp_path / "sentinel.conf").touch()

    class Sentinel(RedisServer):
        def _arguments(self):
            return ["sentinel.conf", "--sentinel", "--bind", HOST, "--port", str(self.port)]

    with require(Sentinel)(tmp_path) as server:
        assert "Redis Sentinel is not supported" in refusal(server.url())


@pytest.mark.parametrize("options", ["--rename-command HELLO HIDDEN", "--user default on nopass ~* +@all -@dangerous"])
def test_a_redis_that_tells_little_of_itself_is_used(opened, tmp_path, options):
    with require(RedisServer)(tmp_path, *options.split()) as server:
        tier, items = opened(server.url()), chain("a", 2)
        tier.put(items)
        assert stored(tier, items) == contents(items)


def test_redis_out_of_memory_stores_nothing_and_can_be_cleared(opened, redis_server):
    tier = opened(redis_server.url())
    old, new = chain("a", 2), chain("b", 2)
    tier.put(old)
    with redis.Redis(HOST, redis_server.port) as client:
        client.config_set("maxmemory", 1)
    with pytest.raises(TierError, match="maxmemory"):
        tier.put(new)
    assert stored(tier, old + new) == [*contents(old), None, None]
    assert tier.clear() == 2


def test_redis_keeps_other_keys(opened, redis_server):
    tier = opened(redis_server.url(size=2 * SIZE))
    others = ["session:1", f"{NAMESPACE}:mine.kv"]
    with redis.Redis(HOST, redis_server.port) as client:
        client.mset(dict.fromkeys(others, "mine"))
        tier.put(singles("a", 5))
        assert tier.clear() == 2
        assert client.mget(others) == [b"mine", b"mine"]


@pytest.mark.parametrize("lost", ["clock", "records", "held", "seen", "ranks:*", "*.kv"])
def test_redis_goes_on_evicting_after_the_server_drops_keys(opened, redis_server, lost):
    tier = opened(redis_server.url(size=5 * SIZE))
    tier.put(singles("a", 5))
    with redis.Redis(HOST, redis_server.port) as client:
        client.delete(*client.keys(f"{NAMESPACE}:{lost}"))
    new = singles("b", 30)
    tier.put(new)
    assert all(held(tier, new[-5:]))
    assert len(list(tier.entries())) == 5


def test_s3_refusals_stop_the_start_and_show_no_credential(s3_server):
    url = s3_server.url()
    for wrong in (url.replace(s3_server.secret, "hunter2"), url.replace(s3_server.key, "hunter2")):
        message = refusal(wrong)
        assert "check the endpoint, region, bucket and credentials" in message
        assert not any(secret in message for secret in ("hunter2", s3_server.key, s3_server.secret))
    assert "NoSuchBucket" in refusal(url.replace(f"@{s3_server.bucket}", "@absent"))


def test_s3_takes_its_keys_from_the_environment(opened, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.secret)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{HOST}:1")  # the URL's own wins
    assert opened("s3://" + s3_server.url().partition("@")[2]).usage() == (0, 0)


def test_s3_expires_and_clears_only_its_own_objects(opened, s3_server, monkeypatch):
    credentials = {"access_key_id": s3_server.key, "secret_access_key": s3_server.secret}
    endpoint = f"http://{HOST}:{s3_server.port}"
    bucket = S3Store(s3_server.bucket, endpoint=endpoint, client_options={"allow_http": True}, **credentials)
    others = ["mixed/mine.note", f"mixed/{NAMESPACE}/mine.kv"]
    for path in others:
        bucket.put(path, b"mine")
    url, items = s3_server.url(prefix="mixed", ttl="1h"), chain("a", 3)
    opened(url).put(items)

    monkeypatch.setattr(s3, "time", SimpleNamespace(time=lambda: time.time() + 7200))
    tier = opened(url)
    assert (held(tier, items), stored(tier, items)) == ([False] * 3, [None] * 3)
    tier.put([])

    def check_swept():
        assert not list(tier.entries())

    eventually(check_swept)
    tier.clear()
    assert [bucket.get(path).bytes() for path in others] == [b"mine", b"mine"]


@pytest.mark.parametrize(("minutes", "num_rewritten"), [(10, 0), (40, 2)])
def test_s3_renews_a_used_record_once_half_its_life_is_over(opened, s3_server, monkeypatch, minutes, num_rewritten):
    url, items = s3_server.url(ttl="1h"), chain("a", 3)
    opened(url).put(items)
    monkeypatch.setattr(s3, "time", SimpleNamespace(time=lambda: time.time() + 60 * minutes))
    tier, rewritten = opened(url), []
    put = S3Store.put
    monkeypatch.setattr(S3Store, "put", lambda *given, **options: rewritten.append(put(*given, **options)))
    for _ in range(2):
        tier.touch(keys(items[:2]))
    assert len(rewritten) == num_rewritten
    assert stored(tier, items) == contents(items)


def test_s3_keys_in_the_url_are_not_mixed_with_the_environments(opened, s3_server, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "of-another-account")
    assert opened(s3_server.url()).usage() == (0, 0)
