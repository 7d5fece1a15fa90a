"""What one request may multiply, and how keys share the queue."""

import json
import threading
from contextlib import ExitStack, closing

import pytest

from kvtide.server import limits, reply
from tests.server.harness import CHAT, COMPLETIONS, HELLO, PATIENCE, events, serving, wait_until
from tests.server.test_connections import leave

SCORED = {"prompt": [7] * 100, "echo": True, "logprobs": 20, "max_tokens": 0}


@pytest.fixture(scope="module")
def strict(tiny_model):
    with serving(tiny_model, max_request_tokens=1000, max_request_logprobs=5000) as running:
        yield running


@pytest.mark.parametrize(
    ("body", "more", "field", "words"),
    [
        ({"prompt": [7] * 100, "n": 10}, {"n": 11}, "n", "--max-request-tokens"),
        ({"prompt": [[7] * 100] * 10}, {"prompt": [[7] * 100] * 11}, "prompt", "--max-request-tokens"),
        ({"messages": HELLO, "n": 10}, {"n": 100}, "n", "--max-request-tokens"),
        (SCORED | {"n": 2}, {"n": 3}, "logprobs", "--max-request-logprobs"),
        (SCORED | {"n": 2, "stream": True}, {"n": 3}, "logprobs", "--max-request-logprobs"),
        ({"logprobs": 20, "n": 2, "max_tokens": 119}, {"max_tokens": 120}, "logprobs", "--max-request-logprobs"),
        ({"logit_bias": dict.fromkeys(map(str, range(10)), 1), "n": 10}, {"n": 11}, "logit_bias", "over all samples"),
        ({"stop_token_ids": [*range(50)], "n": 3}, {"min_tokens": 1}, "stop_token_ids", "over all samples"),
        ({"guided_regex": "a" * 300, "n": 2}, {"n": 4}, "guided_regex", "of grammar over all samples"),
        ({"cache_salt": "s" * 4096}, {"cache_salt": "s" * 4097}, "cache_salt", "4,096"),
    ],
)
def test_a_product_is_served_up_to_its_limit_and_refused_beyond(strict, monkeypatch, body, more, field, words):
    monkeypatch.setattr(limits, "MAX_BIASES", 100)
    monkeypatch.setattr(limits, "MAX_GRAMMAR_CHARS", 1000)
    path, body = (
        CHAT if "messages" in body else COMPLETIONS,
        {"prompt": None if "messages" in body else "a", "max_tokens": 1} | body,
    )
    assert strict.fetch(path, body).status == 200
    error = strict.refusal(path, body | more)
    assert error["param"] == field
    assert words in error["message"]


def test_one_sample_is_bounded_by_the_context_alone_and_several_stop_at_the_limit(strict):
    assert strict.fetch(COMPLETIONS, SCORED | {"prompt": [7] * 1500}).status == 200
    endless = {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    assert "--max-request-logprobs" in strict.refusal(CHAT, endless)["message"]
    strict.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, SCORED | {"prompt": ["The tide " * 100, "é" * 150], "max_tokens": 2}),
        (CHAT, {"messages": HELLO, "max_tokens": 300, "logprobs": True, "top_logprobs": 3}),
    ],
)
def test_a_reply_that_is_written_in_pieces_reads_as_one_written_whole(server, monkeypatch, path, body, stream):
    def choices():
        response = server.fetch(path, body | {"n": 2, "seed": 1, "ignore_eos": True, "stream": stream})
        chunks = events(response.data) if stream else [json.loads(response.data)]
        columns = {}
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            for name, column in choice["logprobs"].items():
                columns.setdefault((choice["index"], name), []).extend(column)
        return columns, response.getheader("content-length")

    with monkeypatch.context() as patch:
        patch.setattr(reply, "_WRITE_BYTES", 2**30)
        patch.setattr("kvtide.server.apis.openai.wire._TOKENS_AT_ONCE", 2**30)
        whole, _ = choices()
    monkeypatch.setattr(reply, "_WRITE_BYTES", 1000)
    assert choices() == (whole, None)


BULK = "[" + "{}," * 800_000 + "{}]"
CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": BULK}}]}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETIONS, {"prompt": "a", "guided_json": BULK}, "guided_json"),
        (CHAT, {"messages": [*HELLO, CALLING]}, "messages"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"note": BULK}}, "messages"),
        ("/v1/responses", {"input": "a", "metadata": {"note": BULK}}, "metadata"),
        ("/tokenize", {"prompt": BULK}, "prompt"),
    ],
)
def test_a_long_string_is_refused_before_it_is_parsed_or_copied(server, monkeypatch, path, body, field):
    monkeypatch.setattr("kvtide.text.chat.conversation._parsed", None)
    error = server.refusal(path, body)
    assert (error["param"], "more" in error["message"]) == (field, True)


def test_tokenizing_stops_when_the_client_leaves(server, monkeypatch):
    encode, calls, left = server.tokenizer.encode, [], threading.Event()

    def encode_slowly(*given, **named):
        calls.append(1)
        left.wait(PATIENCE)
        return encode(*given, **named)

    monkeypatch.setattr(server.tokenizer, "encode", encode_slowly)
    connection = server.send(COMPLETIONS, {"prompt": ["a" * 1000] * 1000})
    wait_until(lambda: calls)
    leave(server, connection)
    left.set()
    assert server.fetch(COMPLETIONS, {"prompt": [1], "max_tokens": 1, "user": "u" * 2**20}).status == 200
    assert len(calls) == 1


def test_the_queue_counts_samples_and_each_key_keeps_its_share(tiny_model):
    with serving(tiny_model, api_key=["a", "b"], max_waiting_requests=8) as server, ExitStack() as connections:

        def status(key, path=COMPLETIONS, **fields):
            body = {"prompt": "a", "max_tokens": 1, "stream": True} | fields
            connection = connections.enter_context(closing(server.send(path, body, {"x-api-key": key})))
            return connection.getresponse().status if path == COMPLETIONS else None

        server.backend.allow(0)
        assert status("a") == 200
        wait_until(server.backend.is_holding)
        status("a", "/v1/cache/warm", prompt=[[7]] * 8)
        wait_until(lambda: len(server.server.bridge._generations) == 1 + 8)
        assert [status("a", n=8), status("a")] == [200, 429]
        assert [status("b", n=4), status("b")] == [200, 429]
        assert server.refusal("/v1/cache/warm", {"prompt": "a"}, 429, {"x-api-key": "a"})
