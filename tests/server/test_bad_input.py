import json
import re
from contextlib import closing

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtide.server.apis.openai.chat import ChatFields
from kvtide.server.apis.openai.completions import CompletionFields
from kvtide.server.http.body import parse_object
from kvtide.support.errors import InvalidRequestError
from tests.server.harness import CHAT, COMPLETIONS, HELLO, serving

GOOD = {COMPLETIONS: {"prompt": "Hi", "max_tokens": 1}, CHAT: {"messages": HELLO, "max_tokens": 1}}
BAD_ANYWHERE = [
    *[("temperature", value) for value in ("hot", -1, True)],
    *[("max_tokens", value) for value in (-1, 1.5, "5", True)],
    *[("n", value) for value in (0, 129)],
    *[("stop", value) for value in (5, [""], ["a"] * 65)],
    *[("logit_bias", value) for value in ([], {"x": 1}, {"515": 1}, {"1": 101}, {"1": "a"}, {"9" * 5000: 1})],
    *[("stop_token_ids", value) for value in (1, [515], [-1])],
    *[("logprob_token_ids", value) for value in (1, [515], [-1], [*range(21)])],
    *[("thinking_token_budget", value) for value in (-2, "5")],
    ("top_p", 1.5),
    ("top_k", -2),
    ("min_p", 2),
    ("seed", 2**70),
    ("min_tokens", 2),
    ("presence_penalty", 3),
    ("repetition_penalty", 0),
    ("priority", "high"),
    ("cache_salt", 1),
    ("stream", "yes"),
    ("stream_options", True),
    ("model", 1),
    ("tools", 1),
    ("tool_choice", "required"),
    ("response_format", {"type": "json_schema"}),
    ("guided_regex", "a("),
    ("guided_choice", []),
    ("structured_outputs", {}),
    ("best_of", 4),
    ("suffix", "end"),
]
BAD_PROMPTS = [None, "", [], [[]], [""], 5, {}, [1, "a"], ["a", [1]], [[1], [515]], [-1], [1.5], [True]]
BAD_COMPLETIONS = [*[("prompt", value) for value in (*BAD_PROMPTS, ["a"] * 1025)], ("logprobs", 21), ("logprobs", True)]
BAD_CHATS = [
    *[("messages", value) for value in (None, [], "Hi")],
    *[("top_logprobs", value) for value in (21, -1)],
    ("max_completion_tokens", -1),
    ("logprobs", 5),
    ("echo", True),
    ("chat_template_kwargs", []),
]

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.floats(-3, 3) | st.text('[]{}"\\a1', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('[{"\\1', max_size=3), inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("path", "cases", "extra"),
    [(COMPLETIONS, BAD_COMPLETIONS, {"logprobs": 0}), (CHAT, BAD_CHATS, {"logprobs": True})],
    ids=["completions", "chat"],
)
def test_a_bad_field_is_named_before_any_stream_starts(server, path, cases, extra):
    good = GOOD[path] | extra | {"stream": True}
    for field, value in BAD_ANYWHERE + cases:
        error = server.refusal(path, good | {field: value})
        assert error["param"] == field, value
        assert re.search(rf"\b{field}\b", error["message"]), error
    assert server.fetch(path, good).status == 200


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("Hi", "messages[1]"),
        ({"content": "Hi"}, "messages[1].role"),
        ({"role": "king"}, "messages[1].role"),
        ({"role": "user", "content": 5}, "messages[1].content"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "messages[1].content[0].type"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "messages[1].tool_calls[0].function"),
    ],
)
def test_a_bad_message_is_named_by_its_place(server, message, field):
    assert server.refusal(CHAT, {"messages": [*HELLO, message]})["param"] == field


@pytest.mark.parametrize(
    "fields",
    [{"top_logprobs": 2}, {"logprob_token_ids": [1]}, {"continue_final_message": True, "add_generation_prompt": True}],
)
def test_fields_that_contradict_each_other_are_refused(server, fields):
    assert server.refusal(CHAT, GOOD[CHAT] | fields)["param"] in fields


@pytest.mark.parametrize("bad", ["", "tide " * 9000, [515], 5], ids=["empty", "long", "id", "type"])
def test_a_bad_prompt_in_a_list_is_named_by_its_index(server, bad):
    good = [1] if isinstance(bad, list) else "a"
    assert "prompt[2]" in server.refusal(COMPLETIONS, {"prompt": [good, good, bad, good]})["message"]


def test_a_request_for_embeddings_is_told_that_there_are_none(server):
    assert "does not embed" in server.refusal("/v1/embeddings", {"input": "a"}, 404)["message"]


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_value_of_any_field_is_a_server_error(server, data):
    path, fields = data.draw(st.sampled_from([(COMPLETIONS, CompletionFields), (CHAT, ChatFields)]))
    names = st.sampled_from(sorted(fields.model_fields.keys() - {"max_tokens"}))
    body = GOOD[path] | data.draw(st.dictionaries(names, json_values, min_size=1, max_size=2))
    assert server.fetch(path, body).status in (200, 400, 404)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"top_p": NaN}', b"\xff\xfe{"])
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert "request body" in server.refusal(COMPLETIONS, body)["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_body_reads_as_an_editor_saved_it(server, encoding):
    body = '\ufeff{\r\n"prompt": "é潮", "echo": true, "max_tokens": 0\r\n}\r\n'.encode(encoding)
    assert json.loads(server.fetch(COMPLETIONS, body).data)["choices"][0]["text"] == "é潮"


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0) if isinstance(value, dict | list) else 0


@given(json_values)
@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
def test_depth_counts_brackets_but_not_those_in_strings(value):
    body = {"a": value}
    data = json.dumps(body).encode()
    assert parse_object(data, depth_of(body)) == body
    with pytest.raises(InvalidRequestError, match="--max-json-depth"):
        parse_object(data, depth_of(body) - 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_deep_nesting_is_refused(server, encoding):
    assert "64 levels (--max-json-depth)" in server.refusal(COMPLETIONS, ("[" * 1_000_000).encode(encoding))["message"]


def test_a_large_body_is_refused_unread_with_or_without_a_length(tiny_model):
    with serving(tiny_model, max_body_bytes=1024) as server:
        fitting = json.dumps(GOOD[COMPLETIONS]).encode().ljust(1024)
        assert server.fetch(COMPLETIONS, fitting).status == 200
        assert "--max-body-bytes" in server.refusal(COMPLETIONS, fitting + b" ", 413)["message"]
        server.refusal(COMPLETIONS, b"", 413, {"Content-Length": 2**40})
        unending = b"401\r\n" + fitting + b" \r\n"
        server.refusal(COMPLETIONS, unending, 413, {"Transfer-Encoding": "chunked"})


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "prompt", [7] * 2048),
        (COMPLETIONS, "prompt", "word " * 200_000),
        (CHAT, "messages", [{"role": "user", "content": "word " * 3000}]),
        (CHAT, "messages", HELLO * 3000),
    ],
    ids=["ids", "text", "long message", "many messages"],
)
def test_a_prompt_beyond_the_context_is_refused_in_the_words_that_clients_look_for(server, path, field, value):
    error = server.refusal(path, {field: value, "stream": True})
    assert error["message"].startswith("This model's maximum context length is 2048 tokens")
    assert (error["param"], error["code"]) == (field, "context_length_exceeded")


def test_a_prompt_beyond_the_pool_is_refused(tiny_model):
    with serving(tiny_model, kv_cache_memory_bytes="64KiB") as server:
        assert "--kv-cache-memory-bytes" in server.refusal(COMPLETIONS, {"prompt": [7] * 1000})["message"]


def test_one_bad_prompt_keeps_its_whole_batch_out(server):
    before = server.backend.num_steps
    server.refusal(COMPLETIONS, {"prompt": [[1], [2], [515]]})
    server.complete(max_tokens=1)
    assert server.backend.num_steps == before + 1


def test_an_unknown_model_is_not_found(server):
    with pytest.raises(openai.NotFoundError, match="'tiny'") as caught:
        server.chat(model="gpt")
    assert caught.value.code == "model_not_found"


def test_a_wrong_route_or_method_is_answered_in_the_same_shape(server):
    assert "/v1" in server.refusal("/chat/completions", GOOD[CHAT], 404)["message"]
    server.refusal(CHAT, None, 405)


def test_a_client_that_leaves_in_mid_body_harms_nothing(server):
    with closing(server.send(COMPLETIONS, b'{"prompt', {"Content-Length": 100})):
        server.complete()
    assert server.complete().usage.completion_tokens == 8
