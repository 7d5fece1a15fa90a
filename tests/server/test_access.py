import openai
import pytest

from tests.server.harness import COMPLETIONS, serving


@pytest.fixture(scope="module")
def locked(tiny_model):
    with serving(tiny_model, api_key=["first-key", "second-key"]) as running:
        yield running


@pytest.mark.parametrize(
    "headers",
    [{"Authorization": "Bearer first-key"}, {"Authorization": "bearer  second-key"}, {"x-api-key": "first-key"}],
)
def test_any_key_opens_the_server(locked, headers):
    assert locked.fetch("/v1/models", headers=headers).status == 200


@pytest.mark.parametrize("value", ["", "Bearer", "Bearer first", "Bearer first-key2", "first-key", "Bearer \xff"])
@pytest.mark.parametrize("path", [COMPLETIONS, "/v1/models", "/health/../v1/models", "/elsewhere"])
def test_nothing_else_does(locked, path, value):
    assert locked.refusal(path, {"prompt": "a"}, 401, {"Authorization": value})["code"] == "invalid_api_key"


def test_the_sdk_sees_an_authentication_error(locked):
    with pytest.raises(openai.AuthenticationError):
        locked.complete()


@pytest.mark.parametrize("path", ["/health", "/ready", "/version", "/metrics"])
def test_probes_need_no_key(locked, path):
    assert locked.fetch(path).status == 200


def test_tenants_share_no_cached_block_and_the_engine_sees_no_key(locked, monkeypatch):
    engine, tenants = locked.runtime.engine, []
    add = engine.add
    monkeypatch.setattr(engine, "add", lambda request: (tenants.append(request.tenant), add(request)))

    def cached(key):
        reply = locked.client.with_options(api_key=key).completions.create(model="tiny", prompt=[7] * 65, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("first-key"), cached("second-key"), cached("first-key")] == [0, 0, 64]
    assert len(tenants) == 3
    assert not any("-key" in tenant for tenant in tenants)


def test_a_named_tenant_keeps_its_cache_when_its_key_changes(tiny_model, tmp_path, patient):
    def cached(server, key):
        reply = server.client.with_options(api_key=key).completions.create(model="tiny", prompt=[7] * 65, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    settings = {"kv_tier": [tmp_path], "kv_warming": False}
    with serving(tiny_model, tenants={"help": ["old", "spare"]}, **settings) as server:
        server.refusal(COMPLETIONS, {"prompt": "a"}, 401, {"x-api-key": "help"})
        assert [cached(server, key) for key in ("old", "spare")] == [0, 64]
    with serving(tiny_model, tenants={"help": "new", "search": "old"}, api_key=["help", "new"], **settings) as server:
        assert [cached(server, key) for key in ("new", "old", "help")] == [64, 0, 0]
        assert server.runtime.settings.num_tenants == 3
