import json

import anthropic
import pytest

from kvtide.server.apis.anthropic.fields import CountFields
from kvtide.support.errors import EngineDeadError
from tests.dialects import spelled
from tests.server.agents import anthropic_client, prompt_of, script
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


def test_a_full_context_is_told_apart_from_max_tokens(server, client):
    room = 2048 - client.messages.count_tokens(model=MODEL, messages=HELLO).input_tokens
    messages = [{"role": "user", "content": "Hello" + "~" * (room - 3)}]
    for max_tokens, reason in ((3, "max_tokens"), (4, "model_context_window_exceeded")):
        fields = GOOD | {"messages": messages, "max_tokens": max_tokens}
        reply = client.messages.create(**fields, extra_body={"ignore_eos": True})
        assert (reply.stop_reason, reply.usage.output_tokens) == (reason, 3)


@pytest.mark.parametrize(
    ("kind", "name", "argument"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "new_path"),
    ],
)
def test_a_tool_that_the_client_runs_is_described_and_called(server, client, kind, name, argument):
    fields = GOOD | {"tools": [{"type": kind, "name": name}], "max_tokens": 99}
    assert argument in prompt_of(server, MESSAGES, fields)
    script(server, spelled("hermes", (name, '{"command": "view"}')))
    with client.messages.stream(**fields) as stream:
        [call] = stream.get_final_message().content
    assert (call.type, call.name, call.input) == ("tool_use", name, {"command": "view"})


def test_a_deferred_tool_is_described_where_it_is_found_and_the_prompt_keeps_its_beginning(server, client):
    tools = [{"name": "search"}, {"name": "depth", "description": "In fathoms", "defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "depth"}]}
    call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    later = GOOD | {
        "messages": [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [found]}]
    }
    before, after = (prompt_of(server, MESSAGES, fields | {"tools": tools}) for fields in (GOOD, later))
    assert "fathoms" not in before
    assert "fathoms" in after.removeprefix(before) != after
    script(server, spelled("hermes", ("depth", "{}")))
    assert client.messages.create(**later | {"max_tokens": 99}, tools=tools).content[0].name == "depth"
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "fathoms" in prompt_of(server, MESSAGES, GOOD | {"tools": [*tools, hosted]})


def test_what_anthropic_did_earlier_in_a_chat_is_read_in_its_order(server):
    hit = {"type": "web_search_result", "title": "Ebb", "url": "u", "encrypted_content": "SECRET"}
    page = {"type": "web_fetch_result", "content": PDF}
    blocks = [
        {"type": "compaction", "content": "Summary"},
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "Neap"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [hit]},
        {"type": "web_fetch_tool_result", "tool_use_id": "b", "content": page},
        {"type": "text", "text": "Flood"},
    ]
    sources = [
        {"type": "search_result", "source": "s", "title": "t", "content": [{"type": "text", "text": "Slack"}]},
        {"type": "document", "source": {"type": "text", "data": "Spring"}},
        {"type": "of_next_year", "words": "Surge"},
    ]
    messages = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": sources}]
    prompt = prompt_of(server, MESSAGES, GOOD | {"messages": messages})
    words = ["Summary", "Neap", "Ebb", "left out", "Flood", "Slack", "Spring", "Surge"]
    assert sorted(words, key=prompt.index) == words
    assert "SECRET" not in prompt
    assert "Hello" not in prompt


@pytest.mark.parametrize("streamed", [False, True])
def test_a_thought_that_is_not_shown_comes_back_in_its_signature(server, client, streamed):
    script(server, "<think>Ebb 潮</think>Flood")
    fields = GOOD | {"max_tokens": 99, "thinking": {"type": "adaptive", "display": "omitted"}}
    if streamed:
        with client.messages.stream(**fields) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(**fields)
    thought, text = reply.content
    assert (thought.thinking, text.text) == ("", "Flood")
    history = [*HELLO, {"role": "assistant", "content": [thought.to_dict(), text.to_dict()]}, *HELLO]
    assert CountFields.read({"messages": history}).chat({}).messages[1]["reasoning_content"] == "Ebb 潮"


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "SECRET"}}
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
        ({"kv_cache": {"read_budget": -1}}, "kv_cache.read_budget must be at least 128"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text is required"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type is 'image', which is not"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "messages[0].content[0].type is 'document', which is not"),
        (
            {"tools": [{"type": "computer_20250124", "name": "computer"}]},
            "tools[0].type is 'computer_20250124', a tool",
        ),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens must"),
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
