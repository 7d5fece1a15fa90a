"""What is decided before Ray starts, or without it."""

import socket

import pytest

from kvtide.cluster import connect, conversations
from kvtide.cluster.connect import Node
from kvtide.cluster.fingerprint import fingerprint
from kvtide.settings import ServerSettings
from kvtide.support.errors import KvtideError


def settings(**given):
    return ServerSettings(model="m", **given)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(connect, "find_spec", lambda _: None)
    with pytest.raises(KvtideError, match="`ray` extra"):
        connect.check(settings(replicas=1))


def test_too_few_cpus_are_refused_before_ray_starts():
    with pytest.raises(KvtideError, match=r"5000 replicas need 1 CPU each, but this machine has \d+ free"):
        connect.check(settings(replicas=5000))


def test_a_cluster_that_does_not_listen_is_refused():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(KvtideError, match=r"cannot reach a Ray cluster at 127\.0\.0\.1"):
            connect.check(settings(ray_address=f"127.0.0.1:{unheard.getsockname()[1]}"))


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "127.0.0.1", "127.0.0.1:port"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(KvtideError, match="HOST:PORT"):
        connect.check(settings(ray_address=address))


@pytest.mark.parametrize(("replicas", "threads"), [(1, 8), (2, 4), (3, 3), (4, 2), (11, 1)])
def test_replicas_get_the_most_threads_with_which_all_fit(replicas, threads):
    assert connect.threads_for_each(settings(replicas=replicas), [Node(8, 0), Node(3, 0)]) == threads


def test_each_replica_of_a_gpu_server_needs_a_gpu():
    assert connect.uses_gpus(settings(replicas=2), [Node(8, 2)])
    assert not connect.uses_gpus(settings(replicas=2, backend="cpu"), [Node(8, 2)])
    with pytest.raises(KvtideError, match="each of 3 replicas needs a GPU, but Ray has 2 free"):
        connect.uses_gpus(settings(replicas=3, device="cuda"), [Node(8, 2)])


def test_a_later_turn_extends_the_fingerprint_whatever_the_system_prompt_and_the_markers():
    first = [{"role": "system", "content": "At noon"}, {"role": "user", "content": "Hi"}]
    marked = {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]}
    later = [{"role": "system", "content": "At one"}, marked, {"role": "assistant", "content": "Hello"}]
    earlier, extended = (fingerprint({"messages": messages}, "") for messages in (first, later))
    assert extended.startswith(earlier)
    assert len(extended) > len(earlier) > 0
    assert fingerprint({"input": "Hi"}, "") == earlier


def test_a_match_counts_only_whole_pieces():
    seen = conversations.Conversations()
    mark = fingerprint({"prompt": "a" * 256 + "The code is 1234"}, "")
    seen.add(mark)
    guesses = [fingerprint({"prompt": "a" * 256 + f"The code is {code}"}, "") for code in range(1000, 1234)]
    assert {seen.match(guess) for guess in guesses} == {len(mark) // 2}
    assert seen.match(mark) == len(mark)


def test_a_replica_remembers_its_latest_conversations_however_many_turns_they_have(monkeypatch):
    def chat(*turns):
        return fingerprint({"messages": [{"role": "user", "content": turn} for turn in turns]}, "")

    monkeypatch.setattr(conversations, "_MOST_CONVERSATIONS", 3)
    seen = conversations.Conversations()
    for turns in ("a", "b", "c", "ax", "axy", "axy", "d"):
        seen.add(chat(*turns))
    assert [seen.match(chat(*turns)) for turns in ("axyz", "b", "cx", "d")] == [
        len(chat(*turns)) for turns in ("axy", "", "c", "d")
    ]


def test_tenants_and_salts_share_no_fingerprint():
    prompt = {"prompt": "a" * 1000}
    marks = [fingerprint(prompt, "one"), fingerprint(prompt, "two"), fingerprint(prompt | {"cache_salt": "s"}, "one")]
    assert len({mark[:8] for mark in marks}) == 3


@pytest.mark.parametrize("value", [None, 1, {}, [[]], [None], [{"content": [None, {"text": 1}]}]])
@pytest.mark.parametrize("field", ["prompt", "messages", "input", "cache_salt"])
def test_a_malformed_body_still_has_a_fingerprint(field, value):
    assert set(fingerprint({field: value}, "")) <= set("0123456789abcdef")
