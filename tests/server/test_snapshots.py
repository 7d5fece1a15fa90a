"""What the server does and shows for models with windows or recurrent state."""

import json

import pytest

from kvtide import LLM, SamplingParams
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.pool import BlockKind
from tests import dialects
from tests.engine.fake import text
from tests.server.agents import AGENTS, script
from tests.server.harness import CHAT, COMPLETIONS, serving, wait_until
from tests.server.test_cache_routes import RESET, WARM, cached_tokens, call
from tests.server.test_explain import EXPLAIN, explain, verdict
from tests.tiny import PROSE, make_checkpoint

DOCUMENT = text(8 * 32 + 5)
WORDS = PROSE.replace("\n", " ")
TEMPLATES = {"delta_net": dialects.THINKING, "windowed": dialects.FOLDED}

pytestmark = pytest.mark.usefixtures("patient")


@pytest.fixture(scope="module", params=TEMPLATES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def model(kind, hybrid_models):
    return hybrid_models[kind]


@pytest.fixture(scope="module")
def server(model, kind):
    with serving(model, chat_template=TEMPLATES[kind], kv_cache_memory_bytes="16MiB") as running:
        yield running


def chat(system, question=None):
    messages = [{"role": "system", "content": system}]
    return {"messages": messages + [{"role": "user", "content": question}] * bool(question), "max_tokens": 1}


def last_request(server):
    return call(server, "/v1/cache/live")["requests"][0]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_second_conversation_a_next_turn_and_an_edit_resume_on_every_api(server, agent):
    system = [f"{agent.__name__}. {WORDS[:400].strip()}"]

    def ask(*texts):
        one = agent(server, streamed=False)
        for role, said in zip(("user", "assistant", "user"), texts, strict=False):
            one.tell(said, role)
        script(server, WORDS[2000:2200])
        return one.ask(system)

    def assert_computes_only(new, *earlier):
        turn = ask(*earlier, *new)
        assert turn.prompt_tokens - turn.cached_tokens <= len(server.tokenizer.encode(" ".join(new))) + 2 * BLOCK_TOKENS
        assert last_request(server)["miss"] is None

    question, other, rewritten_reply, follow_up, edit = (WORDS[at : at + 300] for at in range(400, 1900, 300))
    ask(question)
    assert_computes_only([other])
    assert_computes_only([rewritten_reply, follow_up], question)
    assert_computes_only([edit], question, rewritten_reply)
    server.backend.edit = None


def test_the_places_are_the_same_for_a_chat_and_for_its_tokens(server, kind, model, monkeypatch):
    places, open_ = [], type(server.runtime.engine.cache).open

    def record(cache, table, given):
        places.append(dict(map(reversed, given)))
        return open_(cache, table, given)

    monkeypatch.setattr(type(server.runtime.engine.cache), "open", record)
    body = chat(WORDS[:200], WORDS[200:400])
    call(server, CHAT, body)
    call(server, COMPLETIONS, {"prompt": call(server, "/tokenize", body)["tokens"], "max_tokens": 1})
    with LLM(model, chat_template=TEMPLATES[kind], kv_cache_memory_bytes="1MiB") as llm:
        llm.chat(body["messages"], SamplingParams(max_tokens=1))
    by_chat, by_tokens, by_library = places
    assert by_chat == by_library
    assert by_chat.keys() == {"system", "message", "turn"}
    assert (by_tokens["message"], by_tokens["turn"]) == (by_chat["message"], by_chat["turn"])


def test_a_warmed_system_prompt_serves_its_first_conversation(server):
    system = f"Warm. {WORDS[:500]}"
    warmed = call(server, WARM, chat(system))
    explained = call(server, EXPLAIN, chat(system, WORDS[600:900]))
    cached = call(server, CHAT, chat(system, WORDS[600:900]))["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert explained["cached_tokens"] == cached > warmed["prompt_tokens"] - 2 * BLOCK_TOKENS


def test_a_warmed_document_serves_its_first_question_wherever_its_end_falls_in_a_block(server):
    for length in range(200, 200 + 64, 8):
        document = f"{length} {WORDS[:length]}"
        warmed = call(server, WARM, chat("", document))["prompt_tokens"]
        assert call(server, EXPLAIN, chat("", f"{document} Why so?"))["cached_tokens"] > warmed - 2 * BLOCK_TOKENS


def drop_snapshots(server):
    """As eviction would: the full rows stay."""

    def drop(engine):
        pool = engine.cache.blocks.pool
        for block in range(pool.num_blocks):
            if pool.key_of(block) and pool.kinds[block] != BlockKind.full:
                pool.ref(block)
                pool.withdraw(block)
                pool.release_pieces([block])

    server.server.bridge.thread.call(drop).result()


def test_explain_the_log_and_the_metrics_tell_a_lost_snapshot_from_one_never_taken(model):
    def question(seed):
        return DOCUMENT[:165] + text(70, seed)

    with serving(model) as server:
        assert verdict(server, DOCUMENT) == (0, "never_seen", 0)
        cached_tokens(server, prompt=DOCUMENT)
        assert verdict(server, DOCUMENT) == (256, None, None)
        assert verdict(server, DOCUMENT + text(40, 1)) == (256, "never_seen", 256)

        drop_snapshots(server)
        answer = explain(server, DOCUMENT)
        assert (answer["cached_tokens"], answer["row_tokens"], answer["cause"]) == (0, 256, "evicted")
        assert "the snapshot that they need" in answer["explanation"]
        assert verdict(server, question(1)) == (0, "no_snapshot", 160)
        assert verdict(server, question(1), previous={"prompt": DOCUMENT}) == (0, "no_snapshot", 165)

        outcomes = [
            (cached_tokens(server, prompt=prompt), last_request(server)["miss"])
            for prompt in (question(1), question(2), DOCUMENT, DOCUMENT)
        ]
        assert outcomes == [(0, "no_snapshot"), (160, None), (160, "evicted"), (256, None)]
        metrics = server.metrics()
        causes = {"never_seen": 1, "no_snapshot": 1, "evicted": 1, "changed": 0}
        assert {cause: metrics["kvtide_prompt_misses_total", cause] for cause in causes} == causes
        assert metrics["kvtide_recomputed_tokens_total", "evicted"] == 256 - 160
        assert metrics["kvtide_snapshots_total", "resumed"] == 3
        asked, found = metrics["vllm:prompt_tokens_total"], metrics["vllm:prefix_cache_hits_total"]
        assert metrics["kvtide_estimated_hit_rate", "4"] == pytest.approx((found + 256 - 160) / asked)


def test_each_kind_is_counted_while_it_is_live_and_once_it_is_cached(model, kind):
    with serving(model) as server:
        server.backend.allow(2)
        with server.complete(DOCUMENT, stream=True) as stream:
            wait_until(server.backend.is_holding)
            live = call(server, "/v1/cache")
            server.backend.allow()
            list(stream)
        server.wait_until_idle()
        idle, metrics = call(server, "/v1/cache"), server.metrics()
    held = {name: counts["held"] for name, counts in live["kinds"].items()}
    # Two groups of windows of 45 tokens, or a state of two blocks.
    assert held == {"full": 9} | ({"window": 2 * 3} if kind == "windowed" else {"state": 2, "snapshot": 2})
    assert sum(held.values()) == live["pool"]["held"]
    assert sum(counts["cached"] for counts in idle["kinds"].values()) == idle["pool"]["cached"]
    for name, counts in idle["kinds"].items():
        assert metrics["kvtide_pool_bytes", name, "cached"] == counts["cached"] * idle["block_bytes"]
    assert idle["snapshots"] == {"taken": 1, "resumed": 0, "loaded": 0, "missed": 0, "absent": 0}


def test_explain_says_what_comes_from_a_tier_and_a_damaged_snapshot_is_counted(model, tmp_path):
    longer = DOCUMENT + text(100, 1)
    with serving(model, kv_tier=[tmp_path], kv_warming=False) as server:
        cached_tokens(server, prompt=DOCUMENT)
        rows_and_first = set(tmp_path.rglob("*.kv"))
        cached_tokens(server, prompt=longer)
    with serving(model, kv_tier=[tmp_path], kv_warming=False) as server:
        assert verdict(server, DOCUMENT[:165] + text(70, 2)) == (0, "no_snapshot", 160)
        assert explain(server, DOCUMENT)["tokens"] == {"pool": 0, "tier0": 256, "missing": 5}
        assert cached_tokens(server, prompt=DOCUMENT) == 256
        assert explain(server, longer)["tokens"] == {"pool": 256, "tier0": 96, "missing": 9}
        assert cached_tokens(server, prompt=longer) == 352
        assert (last_request(server)["pool_tokens"], last_request(server)["tier_tokens"]) == (256, {"0": 96})

        call(server, RESET, b"")
        for path in set(tmp_path.rglob("*.kv")) - rows_and_first:
            path.write_bytes(path.read_bytes()[:-4] + b"junk")
        assert cached_tokens(server, prompt=longer) == 256
        report = call(server, "/v1/cache")
        assert report["snapshots"]["missed"] == 1 <= report["tiers"][0]["damaged"]


def test_a_model_with_only_windows_is_explained_and_counted(tmp_path):
    with serving(make_checkpoint(tmp_path, "mistral", sliding_window=40)) as server:
        cached_tokens(server, prompt=DOCUMENT)
        assert verdict(server, DOCUMENT) == (256, None, None)
        assert verdict(server, DOCUMENT[:165] + text(70, 1)) == (160, "never_seen", 160)
        assert call(server, "/v1/cache")["kinds"] == {"window": {"held": 0, "cached": 8}}
        call(server, RESET, b"")
        assert verdict(server, DOCUMENT) == (0, "evicted", 0)


def test_a_plain_model_shows_no_kinds_and_gets_no_places(shared_server):
    assert not {"kinds", "snapshots"} & call(shared_server, "/v1/cache").keys()
    assert "snapshot" not in shared_server.fetch("/metrics").data.decode() + json.dumps(explain(shared_server))
    assert not shared_server.runtime.engine.cache.needs_places
