"""What a client sends again with every request reads as the text that stands for it."""

import json
import re

import pytest

from kvtide.server.apis.history import left_out
from kvtide.server.http.body import parse_object
from tests.server.harness import CHAT

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def assistant(*parts):
    return user(*parts) | {"role": "assistant"}


def chat_result(part, arguments="{}"):
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": arguments}}
    return [user("Go"), {"role": "assistant", "tool_calls": [call]}, user(part) | {"role": "tool", "tool_call_id": "a"}]


def messages_result(part):
    result = {"type": "tool_result", "tool_use_id": "a", "content": user(part)["content"]}
    return [user("Go"), assistant({"type": "tool_use", "id": "a", "name": "read", "input": {}}), user(result)]


def responses_result(part):
    call = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
    return [user("Go"), call, {"type": "function_call_output", "call_id": "a", "output": user(part)["content"]}]


def prompt_of(server, path, history):
    """What the model reads. A new salt keeps any of it from being skipped."""
    read = []
    server.backend.edit = lambda step, _: read.extend(step.tokens.tolist())
    body = {"input" if path == RESPONSES else "messages": history, "max_tokens": 1, "max_output_tokens": 1}
    response = server.fetch(path, body | {"cache_salt": str(server.backend.num_steps)})
    assert response.status == 200, response.data
    return server.tokenizer.decode(read)


@pytest.mark.parametrize(
    ("path", "result", "media"),
    [
        (CHAT, chat_result, {"image_url": "image", "input_audio": "audio", "file": "file", "video_url": "video"}),
        (MESSAGES, messages_result, {"image": "image", "document": "document"}),
        (RESPONSES, responses_result, {"input_image": "image", "input_file": "file"}),
    ],
    ids=["chat", "messages", "responses"],
)
def test_media_read_as_a_note_unless_the_user_has_just_attached_them(server, path, result, media):
    for kind, medium in media.items():
        part = {"type": kind}
        for history in (result(part), [*result("Seen"), user(part)], [user("See", part), user("Never mind")]):
            assert left_out(medium) in prompt_of(server, path, history)
        response = server.fetch(path, {"input" if path == RESPONSES else "messages": [user(part)], "max_tokens": 1})
        assert response.status == 400
        assert "reads only text" in json.loads(response.data)["error"]["message"]


@pytest.mark.parametrize(
    ("path", "history", "text"),
    [
        *[
            (path, [user("cut \ud83d"), assistant("\ude00"), user("On")], "cut \ufffd")
            for path in (CHAT, MESSAGES, RESPONSES)
        ],
        (
            MESSAGES,
            messages_result({"type": "document", "source": user({"type": "image"}) | {"type": "content"}}),
            left_out("image"),
        ),
        (CHAT, chat_result("Seen", '{"a": "cut \\ud83d"}'), "cut \ufffd"),
        *[
            (path, [user("Hi"), assistant({"type": "refusal", "refusal": "Never."}), user("Why?")], "Never.")
            for path in (CHAT, RESPONSES)
        ],
        (CHAT, [user("Hi"), {"role": "assistant", "refusal": "Never."}, user("Why?")], "Never."),
        (CHAT, [user("Hi"), {"role": "assistant", "audio": {"id": "a"}}, user("Why?")], left_out("audio")),
        (
            CHAT,
            [
                user("Hi"),
                {"role": "assistant", "function_call": {"name": "sound"}},
                {"role": "function", "name": "sound", "content": "7"},
            ],
            '"sound"',
        ),
    ],
)
def test_an_odd_part_of_a_history_is_read_as_text(server, path, history, text):
    assert text in prompt_of(server, path, history)


def calls_and_results(path, ids, answered):
    """Each result's text is its id."""
    if path == CHAT:
        calls = [{"id": one, "function": {"name": "read"}} for one in ids]
        results = [{"role": "tool", "tool_call_id": one, "content": f"<{one}>"} for one in answered]
        return [user("Go"), {"role": "assistant", "tool_calls": calls}, *results]
    if path == MESSAGES:
        calls = [{"type": "tool_use", "id": one, "name": "read", "input": {}} for one in ids]
        results = [{"type": "tool_result", "tool_use_id": one, "content": f"<{one}>"} for one in answered]
        return [user("Go"), assistant(*calls), user(*results)]
    calls = [{"type": "function_call", "call_id": one, "name": "read", "arguments": "{}"} for one in ids]
    results = [{"type": "function_call_output", "call_id": one, "output": f"<{one}>"} for one in answered]
    return [user("Go"), *calls, *results]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_results_are_read_in_the_order_of_their_calls(server, path):
    for ids, sent, read in ("cab", "cab", "cab"), ("cab", "abc", "cab"), ("ab", "bxa", "axb"), ("aba", "aba", "aba"):
        assert re.findall("<([abcx])>", prompt_of(server, path, calls_and_results(path, ids, sent))) == [*read]


def test_only_the_lone_halves_of_a_body_are_replaced():
    data = rb'{"a": ["\ud83d", "\uDE00x", "\ud83d\ud83d\ude00\ude00", "\\ud83d\ude00", "\\\ud83d", "\ud83d\n"]}'
    assert parse_object(data, 8)["a"] == [
        "\ufffd",
        "\ufffdx",
        "\ufffd😀\ufffd",
        "\\ud83d\ufffd",
        "\\\ufffd",
        "\ufffd\n",
    ]
    for half in (rb"\ud83d", rb"\ude00", rb"\ud83d\u0041", rb"\ud83d\n"):
        assert parse_object(b'{"a": "%b"}' % half, 8)["a"][0] == "\ufffd"
