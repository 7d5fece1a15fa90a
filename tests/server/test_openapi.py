import json
import os
import random

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.generation import GenerationMode

from tests.server.harness import CHAT, COMPLETIONS, MODEL, serving

EFFORT = int(os.environ.get("FUZZ_EFFORT", "1"))  # raise it for a longer search

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
TEXT = {"type": "text", "text": "a"}
COMMON = {"model": MODEL, "stream": True, "stop": ["b"], "kv_cache": {"exact": True}, "chat_template_kwargs": {"a": 1}}
# Bodies that use every part of an API. Those that schemathesis makes up are mostly refused at their first field.
RICH = {
    CHAT: {
        "messages": [
            {"role": "system", "content": [TEXT]},
            {
                "role": "assistant",
                "reasoning": "a",
                "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]},
        },
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "max_tokens": 2,
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}, TEXT]},
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "g"}}}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
        "max_tokens": 2,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "content": [TEXT]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
            {"type": "shell_call", "call_id": "2", "action": {"commands": ["a"]}},
            {"type": "shell_call_output", "call_id": "2", "status": "a", "output": [{"type": "base64", "data": "a"}]},
            {"type": "mcp_call", "id": "3", "status": "a", "output": "a"},
            {"type": "configuration_update", "tools": {"add": [{"reference": {"type": "namespace", "name": "n"}}]}},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "metadata": {"a": "b"},
        "max_output_tokens": 2,
    },
}
STRAYS = [None, True, -1, 1e308, "", "f", '\0\x7f"\\/潮', "none", "text", [], [[]], [{}], {}, {"type": []}]


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, max_model_len=960, max_n=2, request_log="off") as running:
        yield running


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", timeout=60)


def test_the_document_is_valid_and_has_each_routes_fields(api):
    api.validate()
    assert {*RICH, COMPLETIONS, "/v1/models", "/health", "/tokenize", "/v1/cache"} <= api.raw_schema["paths"].keys()
    assert api.raw_schema["components"]["schemas"]["MessagesFields"]["required"] == ["max_tokens", "messages"]


@pytest.mark.parametrize("mode", GenerationMode if EFFORT > 1 else [GenerationMode.POSITIVE])
def test_nothing_that_schemathesis_makes_of_the_document_is_a_server_error(api, mode):
    for result in api.get_all_operations():
        operation = result.ok()
        if mode is GenerationMode.NEGATIVE and not operation.body:
            continue

        @given(case=operation.as_strategy(mode))
        @settings(
            max_examples=4 * EFFORT,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        def send(case):
            case.call_and_validate(checks=[not_a_server_error], timeout=60)

        send()


def places(value):
    """Each container within the value, with each of its keys."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.parametrize("path", RICH)
def test_no_stray_value_anywhere_in_a_rich_body_is_a_server_error(server, path):
    body = json.loads(json.dumps(RICH[path] | COMMON))  # a copy in which no part is shared
    assert server.fetch(path, body).status == 200
    choose = random.Random(0).sample
    for container, key in list(places(body)):
        good = container[key]
        for container[key] in choose(STRAYS, min(2 * EFFORT, len(STRAYS))):
            response = server.fetch(path, body)
            assert response.status in (200, 400, 404), body
            assert b"the server failed" not in response.data, body
        container[key] = good
