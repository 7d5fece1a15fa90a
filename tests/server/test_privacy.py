"""What one client can learn of another's prompt."""

import json
import re

import pytest

from kvtide.text.grammar.worker import _Worker
from tests.engine.fake import text
from tests.server.harness import CHAT, COMPLETIONS, serving
from tests.server.test_cache_routes import DOCUMENT, call
from tests.server.test_explain import EXPLAIN, verdict
from tests.server.test_journal import LIVE, ended

REMOTE = {"X-Forwarded-For": "192.0.2.7"}
_TIMES = re.compile("seconds|^(id|time|clock|created|trends)$")


def timeless(value):
    if isinstance(value, dict):
        return {name: timeless(item) for name, item in value.items() if not _TIMES.search(name)}
    return [*map(timeless, value)] if isinstance(value, list) else value


@pytest.mark.parametrize("block", [0, 1, 3, 4])
def test_two_servers_that_differ_within_one_block_of_anothers_prompt_answer_alike(tiny_model, block):
    start = 32 * block + 1
    head, tail, secret = DOCUMENT[:start], DOCUMENT[start + 3 :], [101, 102, 103]
    guesses = [head + secret[:length] + [99] * (3 - length) for length in range(3)]
    probes = [*guesses, *(guess + ending for guess in guesses for ending in (tail, text(70, 1)))]
    probes += [[*text(40, 2), *(head + secret + tail)[max(0, start - 25) : start + 15], *text(9, 3)]]

    def answers(secret):
        with serving(tiny_model, api_key=["a"]) as server:
            call(server, COMPLETIONS, {"prompt": head + secret + tail, "max_tokens": 0})
            seen = [call(server, EXPLAIN, {"prompt": probe}) for probe in probes]
            seen += [call(server, COMPLETIONS, {"prompt": probe, "max_tokens": 1, "seed": 0}) for probe in probes]
            ended(server, 1 + len(probes))
            seen += [call(server, path) for path in ("/v1/cache", LIVE, f"{LIVE}?cause=changed")]
            seen.append(json.loads(server.fetch(LIVE, headers=REMOTE | {"x-api-key": "a"}).data))
            return timeless([*seen, {str(name): value for name, value in server.metrics().items()}])

    assert answers(secret) == answers([201, 202, 203])


def test_only_the_operator_learns_that_a_passage_was_in_anothers_prompt(tiny_model, capsys):
    with serving(tiny_model, api_key=["a"]) as server:
        call(server, COMPLETIONS, {"prompt": [7, 7, 100, *DOCUMENT], "max_tokens": 1})
        assert verdict(server, [7, 7, 200, 201, *DOCUMENT]) == (0, "never_seen", 0)
        call(server, COMPLETIONS, {"prompt": [7, 7, 200, 201, *DOCUMENT], "max_tokens": 1})
        assert ended(server, 2)[0]["miss"] == "changed"
        remote = json.loads(server.fetch(LIVE, headers=REMOTE | {"x-api-key": "a"}).data)
        assert [row["miss"] for row in remote["requests"]] == ["never_seen"] * 2
        assert server.metrics()["kvtide_prompt_misses_total", "changed"] == 0
    assert "miss=changed changed_at=2 " in capsys.readouterr().err


@pytest.mark.parametrize("fields", [{"store": False}, {"kv_cache": {"store": False}}])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"])
def test_a_request_that_is_not_to_be_stored_leaves_no_text(server, path, fields):
    words, prompt_history = "The vault opens at dawn. " * 20, server.runtime.engine.meter.prompt_history
    body = {COMPLETIONS: {"prompt": words}, "/v1/responses": {"input": words}}.get(
        path, {"messages": [{"role": "user", "content": words}]}
    )
    prompt_history._by_tenant.clear()
    call(server, path, body | fields | {"max_tokens": 2, "max_output_tokens": 16})
    server.wait_until_idle()
    assert not prompt_history._by_tenant


def test_a_grammar_is_compiled_anew_for_each_key_and_salt(tiny_model, monkeypatch):
    compiled, compile_grammar = [], _Worker._compile
    monkeypatch.setattr(_Worker, "_compile", lambda *given: compiled.append(1) or compile_grammar(*given))
    worker = _Worker(tiny_model, 515, [2])

    class InProcess:
        def ask(self, *question):
            return worker._answer(*json.loads(json.dumps(question)))

    def is_compiled(key, salt="", regex="a"):
        count = len(compiled)
        call(server, COMPLETIONS, {"prompt": "a", "max_tokens": 1, "guided_regex": regex, "cache_salt": salt}, key)
        return len(compiled) > count

    monkeypatch.setattr("kvtide.text.grammar.matchers.Matchers._running", lambda _: InProcess())
    with serving(tiny_model, api_key=["a", "b"]) as server:
        assert [is_compiled("a"), is_compiled("a"), is_compiled("b"), is_compiled("a", "s")] == [1, 0, 1, 1]
        assert all(is_compiled("b", regex="b" * length) for length in range(1, 20))
        assert not is_compiled("a")
