"""Clients that leave, lag, wait, or are too many."""

import asyncio
import gc
import json
import math
import socket
import weakref
from contextlib import closing

import openai
import pytest

from kvtide.engine.request import Delta, Request
from kvtide.sampling_params import SamplingParams
from kvtide.server import reply
from kvtide.server.apis.openai.wire import OpenAIWire
from kvtide.server.bridge import BATCH_ENTRIES, MAX_BACKLOG, Generation
from tests.server.harness import COMPLETIONS, PATIENCE, events, serving, wait_until

LONG = {"prompt": "The tide", "max_tokens": 1000, "ignore_eos": True}


def leave(server, connection):
    """Hang up, and return once the server's side of the request has ended."""
    tasks = server.server.listener.server_state.tasks
    num_tasks = len(tasks)
    connection.close()
    wait_until(lambda: len(tasks) < num_tasks)


@pytest.mark.parametrize("framing", ["length", "chunks"])
@pytest.mark.parametrize("piece", [7, 10_000])
def test_an_offer_to_upgrade_is_declined_and_the_request_served_with_its_body(server, framing, piece):
    body = json.dumps({"prompt": [5, 6, 7], "max_tokens": 1})
    rest = f"Content-Length: {len(body)}\r\n\r\n{body}"
    if framing == "chunks":
        rest = f"Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n"
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\nConnection: Upgrade, HTTP2-Settings"
    data = f"{head}\r\n{rest}{head}\r\nConnection: close\r\n{rest}".encode()
    with socket.create_connection(server.address, PATIENCE) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(0, len(data), piece):
            client.sendall(data[at : at + piece])
        replies = b"".join(iter(lambda: client.recv(2**16), b""))
    assert replies.count(b"HTTP/1.1 200") == replies.count(b'"prompt_tokens":3') == 2


def start_and_hold(server, body, num_steps):
    """Send a request to an idle server, and return its connection while the step after `num_steps` is held."""
    wait_until(lambda: not server.server.listener.server_state.tasks)
    server.backend.allow(num_steps)
    connection = server.send(COMPLETIONS, body)
    wait_until(server.backend.is_holding)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_length", [100, 600], ids=["decoding", "prefilling"])
def test_a_disconnect_stops_within_a_step_and_keeps_the_prefix_cached(server, stream, prompt_length):
    prompt, salt = [9] * prompt_length, f"{stream} {prompt_length}"
    connection = start_and_hold(server, LONG | {"prompt": prompt, "cache_salt": salt, "stream": stream}, 1)
    num_steps = server.backend.num_steps
    leave(server, connection)
    server.backend.allow()
    wait_until(lambda: server.stats.held_blocks == 0)
    assert server.backend.num_steps == num_steps
    assert server.complete(prompt, cache_salt=salt, max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 96


@pytest.mark.parametrize("stream", [False, True])
def test_an_abandoned_reply_is_freed_without_a_collection(server, stream):
    gc.disable()
    try:
        connection = start_and_hold(server, LONG | {"stream": stream}, 1)
        (generation,) = map(weakref.ref, server.server.bridge._generations.values())
        leave(server, connection)
        wait_until(lambda: generation() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_leaves_the_queue_is_never_computed(tiny_model, stream):
    with serving(tiny_model, max_num_seqs=1) as server:
        with closing(start_and_hold(server, LONG | {"prompt": [1], "max_tokens": 500}, 0)) as first:
            second = server.send(COMPLETIONS, LONG | {"stream": stream})
            wait_until(lambda: server.backend.allow(1) or server.stats.waiting == 1)
            leave(server, second)
            server.backend.allow(2)
            wait_until(lambda: server.stats.waiting == 0)
            leave(server, first)
        assert server.stats.prompt_tokens == 1


def test_a_full_queue_answers_429_and_recovers(tiny_model):
    with serving(tiny_model, max_waiting_requests=2) as server:
        running = start_and_hold(server, {"prompt": "a", "max_tokens": 2}, 0)
        with closing(running), server.complete(["b", "c"], stream=True) as waiting:
            with pytest.raises(openai.RateLimitError, match="--max-waiting-requests") as caught:
                server.complete()
            assert caught.value.response.headers["Retry-After"] == "1"
            server.backend.allow()
            assert sum(bool(chunk.choices[0].finish_reason) for chunk in waiting) == 2
        assert server.complete().usage.completion_tokens == 8


def test_priority_reaches_the_scheduler(tiny_model):
    with (
        serving(tiny_model, max_num_seqs=1) as server,
        closing(start_and_hold(server, LONG, 0)),
        server.complete(stream=True, priority=-1, max_tokens=1) as urgent,
    ):
        server.backend.allow(2)
        assert next(urgent).choices[0].finish_reason == "length"


def test_a_long_wait_is_filled_with_pings(server, monkeypatch):
    monkeypatch.setattr(reply, "PING_SECONDS", 0.01)
    with closing(start_and_hold(server, {"prompt": "a", "max_tokens": 1, "stream": True}, 0)) as connection:
        response = connection.getresponse()
        assert response.read(16) == b": ping\n\n" * 2
        server.backend.allow()
        assert len(events(response.read())) == 1


def start_lagging(server, max_tokens):
    """Return the connection and its transport, once the server has stopped for a client that reads nothing."""
    body = {"prompt": "a", "n": 16, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 20, "stream": True}
    connection = start_and_hold(server, body, 0)
    port = connection.sock.getsockname()[1]
    (transport,) = (one.transport for one in server.server.listener.server_state.connections if one.client[1] == port)
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    server.backend.allow()
    wait_until(lambda: server.runtime.engine.pause == math.inf and transport.get_protocol().flow.write_paused)
    return connection, transport


def test_a_reader_that_lags_is_paused_stalls_nobody_and_loses_nothing(server):
    connection, transport = start_lagging(server, 300)
    with closing(connection):
        assert server.complete().usage.completion_tokens == 8
        assert server.stats.running == 16
        buffered = transport.get_write_buffer_size()
        data = connection.getresponse().read()
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in events(data)) == 16 * 300
    # In whatever order things happen, a write waits for the buffer to fall under its mark, and adds one batch.
    most = 2**16 + 100 * BATCH_ENTRIES
    assert buffered < most < len(data) / 8


@pytest.mark.parametrize("ending", ["hang-up", "shutdown"])
def test_a_backlog_is_not_spelled_out_for_nobody(tiny_model, monkeypatch, ending):
    monkeypatch.setattr("kvtide.server.run.DRAIN_SECONDS", 0)
    with serving(tiny_model) as server:
        connection, _ = start_lagging(server, 900)
        spelled = []
        monkeypatch.setattr(OpenAIWire, "events", lambda *_: iter(spelled.append(1) or ()))
        with closing(connection):
            leave(server, connection) if ending == "hang-up" else (server.signal(), server.ended.result(PATIENCE))
        assert len(spelled) <= 2


def test_what_a_reader_has_not_taken_merges_into_bounded_batches():
    request = Request([1], SamplingParams(max_tokens=None))
    tokens, pauses = list(range(MAX_BACKLOG * BATCH_ENTRIES + 5)), []

    async def lag_then_take():
        generation = Generation([request], True, 1, pauses.append)
        for token in tokens:
            generation.add(Delta(request, 0, [token], "x", None, None, 0, "length" if token == tokens[-1] else None))
        assert pauses == [True]
        return [await generation.take() for _ in range(MAX_BACKLOG + 2)]

    *batches, end = asyncio.run(lag_then_take())
    assert [len(batch[0].text) for batch in batches] == [BATCH_ENTRIES] * MAX_BACKLOG + [5]
    assert [token for batch in batches for token in batch[0].tokens] == tokens
    assert ([batch[0].finish_reason for batch in batches], end) == ([None] * MAX_BACKLOG + ["length"], {})
    assert pauses == [True, False]


def test_a_connection_serves_one_request_after_another(server):
    with closing(server.send("/health")) as connection:
        sock = connection.sock
        for stream in (True, False, True):
            connection.getresponse().read()
            connection.request("POST", COMPLETIONS, json.dumps({"prompt": "a", "max_tokens": 2, "stream": stream}))
        assert events(connection.getresponse().read())
        assert connection.sock is sock
    assert server.server.listener.config.timeout_keep_alive > 15


def test_a_fault_in_mid_stream_reaches_the_client_and_frees_the_blocks(shared_server, monkeypatch, caplog):
    monkeypatch.setattr(OpenAIWire, "events", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="the server failed"):
        list(shared_server.complete(stream=True, max_tokens=1000))
    wait_until(lambda: shared_server.stats.held_blocks == 0 and "ZeroDivisionError" in caplog.text)
