import json

import pytest

from tests.engine.fake import text
from tests.server.harness import CHAT, COMPLETIONS, serving, wait_until

DOCUMENT = text(4 * 32 + 5)
WARM, RESET = "/v1/cache/warm", "/reset_prefix_cache"

pytestmark = pytest.mark.usefixtures("patient")


def call(server, path, body=None, key="a"):
    response = server.fetch(path, body, {"Authorization": f"Bearer {key}"})
    assert response.status == 200, response.data
    return json.loads(response.data)


def cached_tokens(server, path=COMPLETIONS, key="a", **body):
    prompt = {} if "messages" in body else {"prompt": DOCUMENT}
    usage = call(server, path, {**prompt, "max_tokens": 1, **body}, key)["usage"]
    wait_until(lambda: not any(tier["queued_writes"] for tier in call(server, "/v1/cache")["tiers"]))
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_the_cache_route_and_the_metrics_follow_blocks_through_a_tier(tiny_model, tmp_path):
    with serving(tiny_model, kv_tier=[tmp_path], kv_warming=False) as server:
        assert cached_tokens(server) == 0
        assert call(server, "/v1/cache")["pool"]["cached"] == 4
        assert call(server, RESET, b"") == {"pool_blocks": 4, "tier_blocks": []}
        assert cached_tokens(server) == 128
        (tier,) = call(server, "/v1/cache")["tiers"]
        assert tier.items() >= {"up": True, "blocks": 4, "missed": 4, "stored": 4, "loaded": 4}.items()
        assert tier["bytes"] == sum(path.stat().st_size for path in tmp_path.rglob("*.kv"))
        metrics = server.metrics()
        assert metrics["kvtide_tier_blocks_total", "0", "loaded", tier["name"]] == 4
        assert (metrics["vllm:prefix_cache_hits_total"], metrics["kvtide_thrashing"]) == (128, 0)


def test_a_reset_reaches_only_the_callers_blocks(tiny_model, tmp_path):
    with serving(tiny_model, kv_tier=[tmp_path], api_key=["a", "b"]) as server:
        assert [cached_tokens(server, key=key) for key in "ab"] == [0, 0]
        assert call(server, f"{RESET}?reset_external=true", b"") == {"pool_blocks": 4, "tier_blocks": [4]}
        assert [cached_tokens(server, key=key) for key in "ab"] == [0, 128]
        assert not call(server, "/v1/cache")["tiers"][0].keys() & {"loaded", "missed", "stored"}
        server.refusal(RESET, b"", 401)
        assert (
            server.refusal(f"{RESET}?reset_external=maybe", b"", 400, {"x-api-key": "a"})["param"] == "reset_external"
        )


def test_a_dead_tier_shows_as_down_and_its_password_shows_nowhere(tiny_model, redis_server, caplog):
    redis_server.stop()
    with serving(tiny_model, kv_tier=[redis_server.url().replace("//", "//:hunter2@")]) as server:
        assert cached_tokens(server) == 0
        (tier,) = call(server, "/v1/cache")["tiers"]
        assert tier.items() >= {"up": False, "bytes": None, "missed": 4, "dropped": 4}.items()
        error = server.refusal(f"{RESET}?reset_external=1", b"", 502)
        assert "hunter2" not in f"{tier} {error} {server.metrics()} {caplog.text} {server.runtime.settings}"


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_warmed_body_is_cached_when_it_is_sent(path, server):
    words = f"{path} and the tide came in. " * 20
    body = {"prompt": words} if path == COMPLETIONS else {"messages": [{"role": "user", "content": words}]}
    body |= {"max_tokens": 3, "n": 2, "min_tokens": 2}
    generated = server.stats.generated_tokens
    first = call(server, WARM, body | {"stream": True})
    assert (first["cached_tokens"], server.stats.generated_tokens) == (0, generated)
    assert cached_tokens(server, path, **body) >= first["prompt_tokens"] // 32 * 32 - 1 > 64


def test_the_kv_cache_field_reaches_the_tiers(tiny_model):
    with serving(tiny_model, kv_tier=["memory://?codec=int8&size=1MiB"], kv_warming=False) as server:
        found = []
        for options in ({"store": False}, {}, {"exact": True}, {"exact": None}):
            found.append(cached_tokens(server, kv_cache=options))
            call(server, RESET, b"")
        assert found == [0, 0, 0, 128]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (WARM, {}, "prompt"),
        (WARM, {"messages": "hello"}, "messages"),
        (COMPLETIONS, {"prompt": "a", "kv_cache": True}, "kv_cache"),
        (COMPLETIONS, {"prompt": "a", "kv_cache": {"exact": "yes"}}, "kv_cache.exact"),
        (COMPLETIONS, {"prompt": "a", "kv_cache": {"stored": False}}, "kv_cache.stored"),
        (COMPLETIONS, {"prompt": "a", "kv_cache": {"retention": "tide"}}, "kv_cache.retention"),
    ],
)
def test_bad_cache_input_is_refused_by_name(path, body, field, server):
    assert server.refusal(path, body)["param"] == field
