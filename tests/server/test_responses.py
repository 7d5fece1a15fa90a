import json
from contextlib import closing

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from kvtide.server import reply as replies
from kvtide.support.errors import EngineDeadError
from tests.dialects import spelled
from tests.server.agents import prompt_of, script
from tests.server.harness import HELLO, MODEL, named_events, serving, wait_until

RESPONSES = "/v1/responses"
STREAM_EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [
    {"type": "function", "name": "now", "parameters": None, "strict": False},
    {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
    {"type": "namespace", "name": "sea", "description": "", "tools": [{"type": "function", "name": "depth"}]},
    {"type": "web_search"},
]


def test_a_response_is_the_chat_completion_of_the_same_conversation(server):
    reply = server.client.responses.create(
        model=MODEL, instructions="Be brief.", input="Hi", temperature=0, max_output_tokens=8, store=True
    )
    chat = server.chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    assert (reply.output_text, reply.usage.input_tokens) == (chat.choices[0].message.content, chat.usage.prompt_tokens)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    Response.model_validate(reply.to_dict())


def test_a_stream_has_every_event_as_the_sdk_defines_it_with_stable_ids(server):
    calls = spelled("hermes", ("now", "{}"), ("apply_patch", '{"input": "a\\nb"}'), ("sea.depth", "{}"))
    script(server, f"<think>Hm</think>Well{calls}")
    events = named_events(server.fetch(RESPONSES, {"input": "Hi", "tools": TOOLS, "stream": True}).data)
    for number, event in enumerate(events):
        assert STREAM_EVENT.validate_python(event).sequence_number == number
    kinds = [event["type"].removeprefix("response.") for event in events if not event["type"].endswith("delta")]
    assert kinds[:2] + kinds[7:12] + kinds[-1:] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    final = events[-1]["response"]
    assert final["id"] == events[0]["response"]["id"]
    assert final["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for event in events[2:-1]:
        assert (event.get("item_id") or event["item"]["id"]) == final["output"][event["output_index"]]["id"]
    _, _, _, patch, depth = final["output"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "a\nb")
    assert (depth["namespace"], depth["name"]) == ("sea", "depth")
    num_thought = final["usage"]["output_tokens_details"]["reasoning_tokens"]
    assert len(server.tokenizer.encode("Hm")) <= num_thought <= len(server.tokenizer.encode("<think>Hm</think>"))

    history = [{"role": "user", "content": "Hi"}, *final["output"]]
    history += [{"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"}]
    server.backend.edit = None
    second = server.client.responses.create(model=MODEL, input=history, tools=TOOLS, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens > final["usage"]["input_tokens"] + 32


def test_a_hosted_tool_is_left_out_unless_it_is_demanded(server):
    fields = {"model": MODEL, "input": "Hi", "max_output_tokens": 1}
    extras = {"tools": TOOLS[3:], "include": ["reasoning.encrypted_content"], "reasoning": {"effort": "low"}}
    plain, dressed = (server.client.responses.create(**fields, **more) for more in ({}, extras))
    assert plain.usage.input_tokens == dressed.usage.input_tokens
    assert server.refusal(RESPONSES, fields | extras | {"tool_choice": "required"})["param"] == "tool_choice"


SEARCH = {"type": "tool_search", "execution": "client"}
SEA = {"type": "namespace", "name": "sea", "tools": [{"type": "function", "name": f"f{at}"} for at in range(300)]}
TOGGLE = {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "sea"}] * 300}}
PATCH = {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"}


@pytest.mark.parametrize(
    ("tool", "arguments", "key", "filled_in", "output"),
    [
        ({"type": "shell"}, {"commands": ["ls", "pwd"]}, "action", {}, {"output": [{"stdout": "Ebb"}]}),
        ({"type": "local_shell"}, {"command": ["ls"]}, "action", {"type": "exec", "env": {}}, {"output": "Ebb"}),
        ({"type": "apply_patch"}, PATCH, "operation", {}, {"status": "failed", "output": "Ebb"}),
        (SEARCH, {"query": "tides"}, "arguments", {}, {"tools": [{"type": "function", "name": "Ebb"}]}),
    ],
)
def test_a_tool_that_the_client_runs_is_called_in_its_own_form(server, tool, arguments, key, filled_in, output):
    kind, fields = tool["type"], {"input": "Hi", "tools": [tool]}
    written = spelled("hermes", (kind, json.dumps(arguments)))
    script(server, written)
    events = named_events(server.fetch(RESPONSES, fields | {"stream": True, "tool_choice": {"type": kind}}).data)
    for event in events[2:-1]:
        STREAM_EVENT.validate_python(event)
    [call] = events[-1]["response"]["output"]
    assert (call["type"], call[key], events[-2]["item"]) == (f"{kind}_call", arguments | filled_in, call)
    commands = [event["command"] for event in events if event["type"] == "response.shell_call_command.done"]
    assert commands == arguments.get("commands", [])

    result = {"type": "tool_search_output" if tool is SEARCH else f"{kind}_call_output", "call_id": call["call_id"]}
    history = [{"role": "user", "content": "Hi"}, call, result | output]
    first, second = (prompt_of(server, RESPONSES, fields | more) for more in ({}, {"input": history}))
    assert second.startswith(first + written)
    assert "Ebb" in second


def test_a_call_that_the_client_could_not_read_comes_as_text(server):
    script(server, spelled("hermes", ("tool_search", '{"query": "tides and their causes"}')))
    fields = {"input": "Hi", "tools": [SEARCH], "max_output_tokens": 55, "stream": True}
    [item] = named_events(server.fetch(RESPONSES, fields).data)[-1]["response"]["output"]
    assert item["type"] == "message"
    assert item["content"][0]["text"].startswith("tool_search({")


def test_tools_may_come_and_go_as_items_and_the_prompt_keeps_its_beginning(server):
    def adding(name):
        return {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": name}]}

    first = [adding("now"), {"role": "user", "content": "Hi"}]
    removal = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "now"}]}}
    second = [*first, {"role": "assistant", "content": "Yes?"}, adding("depth"), removal]
    before, after = (prompt_of(server, RESPONSES, {"input": items}) for items in (first, second))
    assert '"now"' in before
    assert '"depth"' in after.removeprefix(before) != after
    reply = server.client.responses.create(
        model=MODEL, input=second, tool_choice="required", parallel_tool_calls=False, max_output_tokens=200
    )
    assert [item.name for item in reply.output] == ["depth"]


def test_what_openai_or_another_agent_did_earlier_in_a_chat_is_read_in_its_order(server):
    items = [
        {"type": "compaction", "encrypted_content": "SECRET"},
        {"type": "web_search_call", "id": "a", "status": "completed", "action": {"type": "search", "query": "Neap"}},
        {"type": "mcp_call", "id": "b", "name": "depth", "arguments": "{}", "output": "Ebb"},
        {"type": "image_generation_call", "id": "c", "result": "SECRET", "revised_prompt": "Flood"},
        {"type": "computer_call_output", "call_id": "d", "output": {"image_url": "data:image/png;base64,SECRET"}},
        {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Slack"}]},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "gAAAAASECRET"}]},
        {"type": "of_next_year", "words": "Surge"},
    ]
    prompt = prompt_of(server, RESPONSES, {"input": items})
    words = ["left out", "Neap", "Ebb", "Flood", "Slack", "Surge"]
    assert sorted(words, key=prompt.index) == words
    assert "SECRET" not in prompt


def test_a_stream_that_waits_for_its_prompt_shows_life_by_events(server, monkeypatch):
    monkeypatch.setattr(replies, "PING_SECONDS", 0.005)
    server.backend.allow(0)
    with server.client.responses.stream(model=MODEL, input="Hi", max_output_tokens=2) as stream:
        events = [next(stream) for _ in range(4)]
        assert [event.type for event in events] == ["response.created", *["response.in_progress"] * 3]
        server.backend.allow()
        events += stream
    assert [event.type for event in events].count("response.created") == 1
    assert [event.sequence_number for event in events] == list(range(len(events)))
    server.backend.allow(0)
    with closing(server.send("/v1/messages", {"messages": HELLO, "max_tokens": 1, "stream": True})) as connection:
        assert connection.getresponse().readline() == b"event: ping\n"


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "send the whole conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "only text"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"tools": [SEA], "input": [TOGGLE]}, "input", "added or removed"),
        ({"input": []}, "input", "required"),
        ({"tools": [{"type": "computer"}]}, "tools[0].type", "pictures"),
        ({"tools": [{"type": "funktion"}]}, "tools[0].type", "not known"),
        ({"input": "tide " * 9000}, "input", "maximum context length"),
        ({"max_output_tokens": -1}, "max_output_tokens", "at least 0"),
        ({"background": True}, "background", "not supported"),
        ({"kv_cache": {"retention": "tide"}}, "kv_cache", "window"),
        ({"kv_cache": {"read_budget": 64}}, "kv_cache", "at least 128"),
    ],
)
def test_a_bad_field_is_named(server, fields, field, words):
    error = server.refusal(RESPONSES, {"input": "Hi", "stream": True} | fields)
    assert error["param"].startswith(field)
    assert words in error["message"]


def test_a_broken_stream_says_that_it_failed_and_the_sdk_raises(tiny_model):
    with serving(tiny_model) as server:
        server.backend.allow(0)
        stream = server.client.responses.create(model=MODEL, input="Hi", stream=True)
        wait_until(server.backend.is_holding)
        server.fail_replies(EngineDeadError("it broke"))
        created, _, failed = next(stream), next(stream), next(stream)
        assert (failed.type, failed.response.id) == ("response.failed", created.response.id)
        assert (failed.response.status, failed.response.error.message) == ("failed", "it broke")
        with pytest.raises(openai.APIError, match="it broke"):
            next(stream)
