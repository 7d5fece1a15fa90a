"""Retention and the read budget, as a client asks for them."""

import pytest

from tests.tiny import PROSE

WINDOW = {"retention": "window", "budget": 64}


def test_window_takes_a_text_longer_than_the_context_and_finds_it_again(server):
    first, again = (server.complete(PROSE, max_tokens=5, kv_cache=WINDOW) for _ in range(2))
    assert first.usage.prompt_tokens > server.runtime.model_config.max_positions
    assert again.choices[0].text == first.choices[0].text
    assert again.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 32
    assert "maximum context length" in str(server.refusal("/v1/completions", {"prompt": PROSE}))


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_each_api_takes_a_read_budget(server, path):
    stats, text = server.runtime.engine.stats.budget, PROSE[:900]
    bodies = {
        "/v1/completions": {"prompt": text, "max_tokens": 3},
        "/v1/responses": {"input": text, "max_output_tokens": 3},
    }
    body = bodies.get(path, {"messages": [{"role": "user", "content": text}], "max_tokens": 3}) | {"temperature": 0}
    for options, skips in (({}, False), ({"read_budget": 128}, True), ({"read_budget": 128, "exact": True}, False)):
        before = stats.tokens
        assert server.fetch(path, body | {"kv_cache": options}).status == 200
        assert (stats.tokens > before) == skips
