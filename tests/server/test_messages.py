import json

import anthropic
import pytest

from kvtide.support.errors import EngineDeadError
from tests.server.agents import anthropic_client, script
from tests.server.harness import HELLO, MODEL, named_events, serving
from tests.tiny import PROSE

MESSAGES = "/v1/messages"
GOOD = {"model": MODEL, "messages": HELLO, "max_tokens": 8}


@pytest.fixture
def client(server):
    with anthropic_client(server) as client:
        yield client


def test_a_message_is_the_chat_completion_of_the_same_conversation(server, client):
    fields = {"model": MODEL, "system": PROSE[:200], "messages": [{"role": "user", "content": "Twice?"}]}
    first, second = (client.messages.create(**fields, max_tokens=8, extra_body={"temperature": 0}) for _ in range(2))
    chat = server.chat([{"role": "system", "content": PROSE[:200]}, *fields["messages"]])
    assert (first.content[0].text, first.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    total = client.messages.count_tokens(**fields).input_tokens
    assert total == chat.usage.prompt_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert second.usage.input_tokens <= 32


def test_a_stream_names_each_frame_and_keeps_their_order(server):
    script(server, "<think>a</think>b")
    kinds = [
        event["type"]
        for event in named_events(server.fetch(f"{MESSAGES}?beta=true", GOOD | {"stream": True, "max_tokens": 99}).data)
    ]
    block = ["content_block_start", "content_block_stop"]
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        *("message_start", *block, *block, "message_delta", "message_stop")
    ]


def test_a_stop_sequence_is_named_and_left_out(server, client):
    script(server, "ebb and flow")
    reply = client.messages.create(**GOOD | {"max_tokens": 99}, stop_sequences=["flow", " and"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("ebb", "stop_sequence", " and")


def test_a_last_message_of_the_assistant_is_continued(server, client):
    messages = [*HELLO, {"role": "assistant", "content": "The tide is"}]
    reply = client.messages.create(**GOOD | {"messages": messages}, extra_body={"temperature": 0})
    assert reply.content[0].text == server.chat(messages, continue_final_message=True).choices[0].message.content


def test_an_empty_reply_still_has_a_block(server, client):
    script(server, "")
    assert [block.text for block in client.messages.create(**GOOD).content] == [""]


def test_the_billing_line_and_anthropics_own_tools_are_left_out(client):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    dressed = client.messages.count_tokens(model=MODEL, messages=HELLO, system=system, tools=tools)
    assert dressed == client.messages.count_tokens(model=MODEL, messages=HELLO)


def test_a_body_of_this_api_can_warm_the_cache(server, client):
    fields = GOOD | {"system": PROSE[300:600], "tools": [{"name": "now", "input_schema": {"type": "object"}}]}
    num_tokens = json.loads(server.fetch("/v1/cache/warm", fields).data)["prompt_tokens"]
    assert client.messages.create(**fields).usage.cache_read_input_tokens >= num_tokens - 32 > 0


IMAGE = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{}] * 5000}]}, "prompt is too long"),
        ({"temperature": "hot"}, "temperature must"),
        ({"stop_sequences": [""]}, "stop_sequences must"),
        ({"system": 5}, "system must"),
        ({"tool_choice": {"type": "any"}}, "tool_choice requires"),
        ({"kv_cache": {"budget": "many"}}, "kv_cache.budget must"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0] must have text"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type is 'image', which is not"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]}
                ]
            },
            "messages[0].content[0].content[0].type is 'image'",
        ),
        ({"messages": [{"role": "user", "content": "tide " * 2_000_000}]}, "prompt is too long"),
    ],
)
def test_a_bad_field_is_named_in_anthropics_shape(server, fields, words):
    response = server.fetch(MESSAGES, GOOD | fields | {"stream": True})
    body = json.loads(response.data)
    assert (response.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["message"].startswith(words)


def test_the_sdk_raises_for_a_wrong_key_a_wrong_model_and_a_broken_stream(tiny_model):
    with serving(tiny_model, api_key="k") as server:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_client(server).messages.create(**GOOD)
        client = anthropic_client(server, "k")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.create(**GOOD | {"model": "other"})
        server.backend.allow(1)
        stream = client.messages.create(**GOOD, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        server.fail_replies(EngineDeadError("it broke"))
        with pytest.raises(anthropic.APIStatusError, match="it broke"):
            list(stream)
