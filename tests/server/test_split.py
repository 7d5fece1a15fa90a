"""Prefill and decode on servers of their own."""

import json
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import numpy as np
import pytest

from kvtide.server import handover
from testkit.vllm_router import vllm_router
from tests.server.harness import CHAT, COMPLETIONS, MODEL, events, serving, wait_until
from tests.tiny import PROSE

pytestmark = pytest.mark.usefixtures("patient")

FOR_PREFILL = {"kv_transfer_params": {"do_remote_decode": True, "remote_block_ids": None}}
SAMPLED = {"model": MODEL, "max_tokens": 12, "seed": 1, "temperature": 1, "ignore_eos": True}
ASKED = [{"role": "user", "content": PROSE[:1200]}]
BODIES = {
    COMPLETIONS: {"prompt": PROSE[100:1400]},
    CHAT: {"messages": ASKED},
    "/v1/messages": {"messages": ASKED, "max_tokens": 50},
    "/v1/responses": {"input": PROSE[:300], "max_output_tokens": 50},
}


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return response.read()


@pytest.fixture(scope="module")
def prefill(tiny_model, tmp_path_factory):
    with serving(tiny_model, kv_role="prefill", kv_tier=[str(tmp_path_factory.mktemp("tier"))]) as running:
        yield running


@pytest.mark.parametrize("tier", ["folder", "redis"])
@pytest.mark.parametrize("kind", ["dense", "delta_net"])
def test_through_vllm_router_a_split_request_equals_a_single_servers(
    tiny_model, hybrid_models, kind, tier, tmp_path, request
):
    model = hybrid_models.get(kind, tiny_model)
    shared = {"kv_tier": [request.getfixturevalue("redis_server").url() if tier == "redis" else str(tmp_path)]}
    with (
        serving(model) as single,
        serving(model, kv_role="prefill", **shared) as prefill,
        serving(model, kv_role="decode", kv_warming=False, **shared) as decode,
        vllm_router("--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        whole = SAMPLED | BODIES[COMPLETIONS] | {"logprobs": 3, "n": 2}
        # The router spells a whole reply's numbers anew, and may miss the last digit of a float64.
        split, alone = (
            json.loads(post(url + COMPLETIONS, whole), parse_float=np.float32) for url in (router, single.url)
        )
        assert (split["choices"], split["usage"]) == (alone["choices"], alone["usage"])
        assert decode.stats.computed_tokens <= 2 * (32 + 12) < alone["usage"]["prompt_tokens"]

        streamed, num_before = SAMPLED | BODIES[CHAT] | {"logprobs": True, "stream": True}, decode.stats.computed_tokens
        split, alone = (
            [entry for event in events(post(url + CHAT, streamed)) for entry in logprobs_in(event)]
            for url in (router, single.url)
        )
        assert (len(split), split) == (12, alone)
        assert decode.stats.computed_tokens - num_before <= 32 + 12

        split, alone = (json.loads(post(url + COMPLETIONS, whole))["usage"] for url in (router, single.url))
        assert split == alone and alone["prompt_tokens_details"]["cached_tokens"]


def logprobs_in(event):
    return (event["choices"][0]["logprobs"] or {}).get("content") or []


@pytest.mark.parametrize("path", BODIES)
def test_a_prefill_request_draws_one_token_on_every_api(prefill, path):
    reply = json.loads(post(prefill.url + path, BODIES[path] | FOR_PREFILL | {"min_tokens": 5}))
    assert reply["kv_transfer_params"] == {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "num_cached_tokens": ANY,
    }
    assert reply["usage"].get("completion_tokens", reply["usage"].get("output_tokens")) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_prefill_server_answers_only_once_the_tier_has_the_prompt(prefill, monkeypatch, stream):
    (connector,), gate, waiting = prefill.runtime.tiers.connectors, threading.Event(), []
    put, drain, num_before = connector.tier.put, prefill.runtime.tiers.drain, connector.counts["stored"]
    monkeypatch.setattr(connector.tier, "put", lambda items: gate.wait() and put(items))
    monkeypatch.setattr(prefill.runtime.tiers, "drain", lambda: waiting.extend(drain()) or waiting)

    def num_stored_at_the_reply():
        post(prefill.url + COMPLETIONS, {"prompt": [5 + stream] * (40 * 32 + 1), "max_tokens": 1, "stream": stream})
        return connector.counts["stored"] - num_before

    with ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(num_stored_at_the_reply)
            wait_until(lambda: waiting)
            assert not reply.done()
        finally:
            gate.set()
        assert reply.result() == 40


@pytest.mark.parametrize("fault", ["gone", "hung"])
def test_a_tier_that_fails_fails_no_request(tiny_model, redis_server, monkeypatch, fault):
    gate = threading.Event()
    with serving(tiny_model, kv_role="both", kv_tier=[redis_server.url()]) as server:
        if fault == "gone":
            redis_server.stop()
        else:
            monkeypatch.setattr(handover, "_PATIENCE_SECONDS", 0.01)
            server.runtime.tiers.writers[0].call(gate.wait)
        reply = json.loads(post(server.url + COMPLETIONS, BODIES[COMPLETIONS] | FOR_PREFILL))
        gate.set()
    assert reply["kv_transfer_params"]["do_remote_prefill"] is False
    if fault == "gone":
        redis_server.start()


def test_a_decode_server_refuses_the_prefill_part_and_one_without_a_role_answers_in_full(tiny_model, server, tmp_path):
    body = SAMPLED | {"prompt": "Hi"} | FOR_PREFILL
    with serving(tiny_model, kv_role="decode", kv_tier=[str(tmp_path)]) as decode:
        assert "has --kv-role decode" in decode.refusal(COMPLETIONS, body)["message"]
    reply = json.loads(post(server.url + COMPLETIONS, body))
    assert (reply["usage"]["completion_tokens"], "kv_transfer_params" in reply) == (12, False)
