import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from kvtide.support.errors import EngineDeadError
from tests.dialects import spelled
from tests.server.agents import script
from tests.server.harness import MODEL, named_events, serving, wait_until

RESPONSES = "/v1/responses"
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
    adapter = TypeAdapter(ResponseStreamEvent)
    for number, event in enumerate(events):
        assert adapter.validate_python(event).sequence_number == number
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
    assert final["usage"]["output_tokens_details"]["reasoning_tokens"] == len(
        server.tokenizer.encode("<think>Hm</think>")
    )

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


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "send the whole conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "only text"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0]", "call_id"),
        ({"input": "tide " * 9000}, "input", "maximum context length"),
        ({"max_output_tokens": -1}, "max_output_tokens", "at least 0"),
        ({"background": True}, "background", "not supported"),
        ({"kv_cache": {"retention": "tide"}}, "kv_cache", "window"),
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
