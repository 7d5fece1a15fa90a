import json
from functools import partial

import pytest

from tests.engine.fake import text
from tests.server.harness import CHAT, COMPLETIONS, serving
from tests.server.test_cache_routes import DOCUMENT, RESET, cached_tokens, call

EXPLAIN = "/v1/cache/explain"
EDITED = [*DOCUMENT[:38], 99, *DOCUMENT[39:]]

pytestmark = pytest.mark.usefixtures("patient")


@pytest.fixture(autouse=True)
def wait_for_each_tier(monkeypatch):
    for module in ("explain", "locate"):
        monkeypatch.setattr(f"kvtide.server.admin.{module}.TIER_SECONDS", 60)


def explain(server, prompt=DOCUMENT, key="a", **body):
    return call(server, EXPLAIN, {"prompt": prompt, **body}, key)


def verdict(server, prompt=DOCUMENT, **options):
    answer = explain(server, prompt, **options)
    return answer["cached_tokens"], answer["cause"], answer["departure"] and answer["departure"]["token"]


@pytest.mark.parametrize(
    ("salt", "longer", "edited", "shifted"),
    [
        ("s", (128, "never_seen", 133), (32, "changed", 38), (0, "changed", 0)),
        ("", (128, "never_seen", 128), (32, "never_seen", 32), (0, "never_seen", 0)),
    ],
)
def test_a_miss_is_told_to_be_new_changed_or_evicted(tiny_model, salt, longer, edited, shifted):
    with serving(tiny_model, kv_cache_memory_bytes=6 * 8192) as server:
        said = partial(verdict, server, cache_salt=salt)
        assert server.stats.num_blocks == 6
        assert said() == (0, "never_seen", 0)
        cached_tokens(server, cache_salt=salt)
        assert said() == (128, None, None)
        assert said(DOCUMENT[:128]) == (127, None, None)
        assert said(DOCUMENT + text(40, 1)) == longer
        assert said(EDITED) == edited
        assert said(EDITED, previous={"prompt": DOCUMENT}) == (32, "changed", 38)
        assert said([99, *DOCUMENT]) == shifted
        cached_tokens(server, prompt=text(100, 1))
        assert said() == (64, "evicted", 64)
        assert cached_tokens(server, cache_salt=salt) == 64


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ({"kv_cache_dtype": "int8"}, "", "--kv-cache-dtype auto, not int8"),
        ({"quantization": "int8"}, "", "--quantization none, not int8"),
        ({}, "?codec=int8", "codec=raw, not int8"),
    ],
)
def test_blocks_that_were_stored_in_another_format_name_it(tiny_model, tmp_path, settings, options, named):
    with serving(tiny_model, kv_tier=[tmp_path]) as server:
        cached_tokens(server)
    with serving(tiny_model, kv_tier=[f"{tmp_path}{options}"], **settings) as server:
        assert verdict(server) == (0, "other_format", 0)
        assert f"tier0, stored with {named}." in explain(server)["explanation"]
        assert verdict(server, text(100, 1)) == verdict(server, cache_salt="s") == (0, "never_seen", 0)


def test_an_exact_request_is_told_that_it_refuses_a_lossy_tier(tiny_model):
    with serving(tiny_model, kv_tier=["memory://?size=1MiB&codec=int8"], kv_warming=False) as server:
        cached_tokens(server)
        call(server, RESET, b"")
        assert "kv_cache.exact refuses" in explain(server, kv_cache={"exact": True})["explanation"]


def test_blocks_are_found_in_each_tier_and_nothing_is_changed(tiny_model, tmp_path):
    with serving(tiny_model, kv_tier=[tmp_path], kv_warming=False) as server:
        cached_tokens(server)
    with serving(tiny_model, kv_tier=["memory://?size=1MiB&codec=int8", tmp_path], kv_warming=False) as server:
        cached_tokens(server, prompt=DOCUMENT[:65])
        call(server, RESET, b"")
        cached_tokens(server, prompt=DOCUMENT[:33], kv_cache={"exact": True})
        before = server.metrics()
        answer = explain(server)
        assert answer["tokens"] == {"pool": 32, "tier0": 32, "tier1": 64, "missing": 5}
        assert answer["spans"][2] == {"place": "tier1", "start": 64, "end": 128}
        assert explain(server, kv_cache={"exact": True})["tokens"] == {
            "pool": 32,
            "tier0": 0,
            "tier1": 96,
            "missing": 5,
        }
        watched = ("kvtide_tier_blocks_total", "kvtide_tier_transferred_bytes_total", "kvtide_prompt_misses_total")
        assert {name: value for name, value in server.metrics().items() if name[0] in watched}.items() <= before.items()
        assert cached_tokens(server) == answer["cached_tokens"]


def test_another_key_or_salt_learns_nothing(tiny_model):
    with serving(tiny_model, kv_tier=["memory://?size=1MiB"], api_key=["a", "b"]) as server:
        prompts = DOCUMENT, [99, *DOCUMENT]
        strangers = [(prompt, options) for prompt in prompts for options in ({"key": "b"}, {"cache_salt": "s"})]
        before = [explain(server, prompt, **options) for prompt, options in strangers]
        cached_tokens(server)
        assert [explain(server, prompt, **options) for prompt, options in strangers] == before
        assert verdict(server) == (128, None, None)
        server.refusal(EXPLAIN, {"prompt": "a"}, 401)


def test_a_changed_chat_quotes_only_the_callers_words(server):
    def body(weather):
        return {"messages": [{"role": "user", "content": f"It is {weather}. " + "The tide came in at dawn. " * 20}]}

    call(server, CHAT, body("QQQ") | {"max_tokens": 1, "cache_salt": "weather"})
    answer = call(server, EXPLAIN, body("<b>\n") | {"stream": True, "cache_salt": "weather"})
    assert answer["cause"] == "changed"
    assert answer["departure"]["before"].rstrip().endswith("It is")
    assert answer["departure"]["after"].lstrip().startswith("<b>\n")
    assert "QQ" not in json.dumps(answer)


def test_a_dead_tier_is_named_and_the_rest_is_answered(tiny_model, redis_server):
    redis_server.stop()
    with serving(tiny_model, kv_tier=[redis_server.url()]) as server:
        call(server, COMPLETIONS, {"prompt": DOCUMENT[:65], "max_tokens": 1})
        answer = explain(server)
    assert (answer["tokens"]["pool"], answer["unreachable"]) == (64, ["tier0"])


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "prompt"),
        ({"prompt": ["a", "b"]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [2**40]}, "prompt"),
        ({"messages": 3}, "messages"),
        ({"prompt": "a", "previous": "b"}, "previous"),
        ({"prompt": "a", "previous": {"messages": 3}}, "previous"),
        ({"prompt": [7] * 200, "kv_cache": {"retention": "window", "budget": 128}}, "kv_cache"),
    ],
)
def test_a_bad_body_is_refused_by_name(body, field, server):
    assert server.refusal(EXPLAIN, body)["param"] == field
