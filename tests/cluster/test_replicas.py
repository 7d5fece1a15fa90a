"""Two replicas of a hybrid serve these tests in their order, since the last two end a replica and then all."""

import ipaddress
import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import anthropic
import openai
import psutil
import pytest
from playwright.sync_api import expect

from kvtide.cluster import loopback
from kvtide.support import host
from tests.cluster.rig import KEY, PATIENCE, running, wait_for
from tests.server.dashboard.browser import reverse_proxy, say, sign_in
from tests.tiny import PROSE, make_checkpoint

pytestmark = [pytest.mark.skipif(host.usable_threads() < 2, reason="needs two cores"), pytest.mark.timeout(900)]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BROWSERS_KEY = "another"
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
ENDLESS = GREEDY | {"max_tokens": 250_000, "stream": True}  # many minutes of work


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    model = make_checkpoint(folder / "model", "qwen3_5_text", max_position_embeddings=2**18)
    flags = ["--replicas", "2", "--threads", "1", "--served-model-name", "tiny", "--kv-cache-memory-bytes", "80MiB"]
    flags += ["--kv-tier", folder / "tier", "--api-key", BROWSERS_KEY, "--speculate", "0"]
    with running(folder, model, *flags, RAY_OVERRIDE_RESOURCES='{"CPU": 4}') as started:  # two are for those that join
        yield started


@pytest.fixture
def joining(cluster, monkeypatch):
    """The flags with which another command joins the cluster's Ray, and stays on loopback as that does."""
    job = {"runtime_env": {"worker_process_setup_hook": loopback.WORKER_HOOK}}
    for name, value in {**loopback.VARIABLES, "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}.items():
        monkeypatch.setenv(name, value)
    return ["--ray-address", cluster.ray_address, "--threads", "1"]


def rank_of(response):
    return int(response.getheader("x-kvtide-replica"))


def cached(response):
    return json.loads(response.data)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_dashboard_shows_the_chosen_replica_and_follows_a_chat_to_its_own(cluster, page):
    with reverse_proxy([cluster.url.removeprefix("http://")], "/llm") as url:
        page.goto(f"{url}?replica=2")
        sign_in(page, BROWSERS_KEY)
        expect(page.locator("#notices")).to_contain_text("replica 2 is not running")
        say(page, PROSE[:200])
        expect(page.locator(".receipt")).to_contain_text(re.compile(r"replica [01]$"))
        home = int(page.locator(".receipt").text_content()[-1])
        picker = page.get_by_label("Replica")
        expect(picker).to_have_value(str(home))
        expect(page.locator("#rows .tag")).to_have_text(["new or changed text"])
        expect(page.locator("#pool-size")).to_contain_text("totals of all API keys")
        expect(page.locator("#notices")).to_be_empty()

        picker.fill(str(1 - home))
        expect(page.locator("#requests")).to_contain_text("No requests yet")
        page.reload()
        expect(picker).to_have_value(str(1 - home))
        picker.fill(str(home))
        expect(page.locator("#rows tr")).to_have_count(1)
        page.get_by_role("radio", name="error").check()
        expect(page.locator("#rows tr")).to_have_count(0)
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("#key")).to_be_visible()


def test_the_sdks_work_through_the_gateway(cluster):
    hello = [{"role": "user", "content": "Hello"}]
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["tiny"]
        whole = client.chat.completions.create(model="tiny", messages=hello, extra_body=GREEDY)
        chunks = client.chat.completions.create(model="tiny", messages=hello, extra_body=GREEDY, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            client.chat.completions.create(model="other", messages=hello)
    with anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0) as client:
        reply = client.messages.create(model="tiny", messages=hello, max_tokens=8, extra_body=GREEDY)
        assert reply.content[0].text.strip() == whole.choices[0].message.content.strip()


def test_keys_and_limits_hold_at_the_gateway(cluster):
    assert cluster.fetch(COMPLETIONS, {"prompt": "a"}, key="wrong").status == 401
    assert [cluster.fetch(path, key="wrong").status for path in ("/health", "/ready")] == [200, 200]
    refused = cluster.fetch(COMPLETIONS, {"prompt": "a", "n": 129})
    assert (refused.status, json.loads(refused.data)["error"]["param"]) == (400, "n")


def test_conversations_spread_over_the_replicas_and_return_to_their_own(cluster):
    system = {"role": "system", "content": PROSE[:400]}
    chats, homes = [], []

    def start_chat():
        chats.append([system, {"role": "user", "content": f"{len(chats)} {PROSE[:300]}"}])
        homes.append(rank_of(cluster.fetch(CHAT, GREEDY | {"messages": chats[-1]})))
        return min(homes.count(0), homes.count(1)) >= 4

    wait_for(start_chat)
    more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    returns = [cluster.fetch(CHAT, GREEDY | {"messages": chat + more}) for chat in reversed(chats)]
    assert [rank_of(response) for response in reversed(returns)] == homes
    assert all(cached(response) >= 192 for response in returns)


def test_new_conversations_go_by_load_and_not_by_what_a_replica_has_seen(cluster):
    long_chat = [{"role": ("user", "assistant")[turn % 2], "content": str(turn)} for turn in range(301)]
    assert cluster.fetch(CHAT, GREEDY | {"messages": long_chat}).status == 200
    with ExitStack() as stack:
        bodies = [ENDLESS | {"prompt": f"Burst {number}"} for number in range(6)]
        streams = [stack.enter_context(closing(cluster.open(COMPLETIONS, body))) for body in bodies]
        assert {rank_of(stream) for stream in streams} == {0, 1}
    wait_for(lambda: cluster.metric("vllm:num_requests_running") == {0: 0, 1: 0})


def test_each_replica_shows_its_cache(cluster):
    assert [rank_of(cluster.fetch(f"/v1/cache?replica={rank}")) for rank in (1, 0)] == [1, 0]
    assert b"replica 2 is not running" in cluster.fetch("/v1/cache?replica=2").data
    assert cluster.metric("vllm:num_requests_waiting") == {0: 0, 1: 0}


def test_a_disconnect_stops_the_request_in_its_replica(cluster):
    with closing(cluster.open(COMPLETIONS, ENDLESS | {"prompt": "Stay"})) as stream:
        assert stream.readline()
        wait_for(lambda: cluster.metric("vllm:num_requests_running").get(rank_of(stream)) == 1)
    wait_for(lambda: cluster.metric("vllm:num_requests_running") == {0: 0, 1: 0})


def test_a_stream_that_lags_is_paused_in_its_replica_and_goes_on(cluster):
    def generated():
        return cluster.metric("vllm:generation_tokens_total")[rank_of(stream)]

    with closing(cluster.open(COMPLETIONS, ENDLESS | {"prompt": "Lag", "n": 32, "logprobs": 20})) as stream:
        counts = [generated()]
        wait_for(lambda: counts.append(generated()) or counts[-15:] == [counts[-1]] * 15)
        assert cluster.metric("vllm:num_requests_running")[rank_of(stream)] == 32
        assert cluster.metric("vllm:kv_cache_usage_perc")[rank_of(stream)] < 0.2
        wait_for(lambda: stream.read(2**21) and generated() > counts[-1] + 1000)
    wait_for(lambda: cluster.metric("vllm:num_requests_running") == {0: 0, 1: 0})


def test_a_joined_cluster_is_left_as_it_was_found(cluster, joining, tiny_model, tmp_path):
    def actors():
        return sorted(re.findall(r"ray::(Serve[^.\s]+)", " ".join(cluster.command_lines())))

    before = actors()
    with running(tmp_path, tiny_model, *joining) as joined:
        assert joined.fetch(COMPLETIONS, {"prompt": "Hello", "max_tokens": 1}).status == 200
        assert len(actors()) == len(before) + 1
        joined.process.send_signal(signal.SIGTERM)
        assert joined.process.wait(PATIENCE) == 0, joined.log
    wait_for(lambda: actors() == before)
    assert cluster.fetch(COMPLETIONS, {"prompt": "Hello", "max_tokens": 1}).status == 200


def test_long_prompts_go_to_a_prefill_replica_while_there_is_one(joining, hybrid_models, tmp_path):
    def ask(first, count):
        reply = split.fetch(COMPLETIONS, GREEDY | {"prompt": [first, *range(3, 3 + count)], "logprobs": 2})
        assert (reply.status, rank_of(reply)) == (200, 0)
        return cached(reply), json.loads(reply.data)["choices"]

    flags = ["--prefill-replicas", "1", "--min-split-tokens", "200", "--kv-tier", tmp_path / "tier", "--no-kv-warming"]
    with running(tmp_path, hybrid_models["delta_net"], *joining, *flags, "--kv-cache-memory-bytes", "8MiB") as split:
        short, long = ask(5, 190), ask(6, 320)
        assert (short[0], long[0], ask(6, 400)[0]) == (0, 0, 320)
        assert split.metric("vllm:prefix_cache_hits_total")[0] == 320 + 320
        assert split.metric("vllm:prompt_tokens_total") == {0: 191 + 321 + 401, 1: 321}
        assert split.fetch("/reset_prefix_cache?reset_external=true", {}).status == 200
        found = split.fetch("/v1/cache/explain?replica=1", {"prompt": [6, *range(3, 323)]})
        assert (rank_of(found), json.loads(found.data)["cached_tokens"]) == (1, 0)
        split.process_of(1).kill()
        assert ask(6, 320)[1] == long[1]
        split.process.send_signal(signal.SIGTERM)
        assert split.process.wait(PATIENCE) == 0, split.log


def test_a_replica_that_cannot_start_gives_its_reason_in_one_line(joining, tiny_model):
    command = [sys.executable, "-m", "kvtide", "serve", tiny_model, *joining, "--port=0", "--max-model-len=9999"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert ended.returncode == 1
    assert "\nkvtide: --max-model-len is 9,999 but the model's context is 2,048 tokens" in ended.stderr


def test_nothing_is_open_beyond_loopback(cluster):
    addresses = set()
    for process in cluster.processes():
        with suppress(psutil.NoSuchProcess):
            addresses |= {connection.laddr.ip for connection in process.net_connections("tcp")}
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses


def test_a_killed_replica_ends_its_streams_and_its_chats_resume_on_the_other(cluster):
    turn = GREEDY | {"prompt": list(range(3, 3 + 10 * 32)), "max_tokens": 4, "logprobs": 2}
    turn["prompt"].append(7)

    def num_stored():
        return json.loads(cluster.fetch("/v1/cache").data)["tiers"][0]["blocks"]

    cluster.fetch("/reset_prefix_cache?reset_external=true", {})
    before = cluster.fetch(COMPLETIONS, turn)
    wait_for(lambda: (num_stored() or 0) >= 10 + 2)  # the rows, and a snapshot of the state
    with closing(cluster.open(COMPLETIONS, ENDLESS | {"prompt": turn["prompt"]})) as stream:
        assert stream.readline()
        assert rank_of(stream) == rank_of(before)
        victim = cluster.process_of(rank_of(stream))
        victim.kill()
        *_, error, _ = stream.read().decode().strip().split("\n\n")
    assert "has stopped; send the request again" in json.loads(error.removeprefix("data: "))["error"]["message"]

    after = cluster.fetch(COMPLETIONS, turn)
    assert (after.status, cached(before), cached(after)) == (200, 0, 10 * 32)
    assert json.loads(after.data)["choices"] == json.loads(before.data)["choices"]
    wait_for(lambda: len(cluster.metric("vllm:num_requests_running")) == 2)


def test_stopping_the_command_stops_all_that_it_started(cluster):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    started = cluster.processes()
    assert len(started) > 2
    cluster.process.send_signal(signal.SIGTERM)
    assert cluster.process.wait(PATIENCE) == 0, cluster.log
    wait_for(lambda: not any(map(is_alive, started)))
