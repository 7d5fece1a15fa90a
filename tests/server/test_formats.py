"""Calls that are not JSON, through the APIs. Templates in KVTIDE_TEST_TEMPLATES are tried too."""

import pytest

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.text.chat.conversation import Chat
from kvtide.text.chat.dialect import Dialect
from tests import dialects
from tests.server.agents import AGENTS, script
from tests.server.harness import serving
from tests.tiny import PROSE, make_checkpoint

HELLO = Chat([{"role": "user", "content": "Hi"}], variables={"enable_thinking": True})
SOURCES = {name: dialects.FORMATS[name] for name in ("qwen3-coder", "gemma4", "harmony")} | dialects.PUBLISHED


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.mark.parametrize("name", SOURCES)
def test_a_call_comes_back_as_json_and_the_next_turn_is_cached(model, tmp_path, name):
    with serving(dialects.with_template(model, tmp_path, SOURCES[name]), kv_cache_memory_bytes="16MiB") as server:
        dialect, thinking = Dialect(server.tokenizer), {"chat_template_kwargs": HELLO.variables}
        agent, before = AGENTS[list(SOURCES).index(name) % len(AGENTS)](server, streamed=True), None
        agent.tell("How deep?")
        for number in range(2):
            call = ("depth", {"port": "Cork", "why": " ".join(PROSE.replace('"', "").split()[number:30])})
            thought = dialect.thought_format
            is_opened = thought and dialect.expect(HELLO, dialect.render(HELLO)).thinking == "begun"
            script(server, (thought.ending if is_opened else "") + dialect.call_format.write([call]))
            turn = agent.ask(**thinking)
            assert (turn.calls, turn.reason) == ([call], agent.called)
            if before:
                new = turn.prompt_tokens - before.prompt_tokens - before.output_tokens
                assert before.output_tokens > 3 * BLOCK_TOKENS  # so computing the call again would show
                assert turn.prompt_tokens - turn.cached_tokens <= max(new, 0) + 2 * BLOCK_TOKENS
            agent.answer("7 m")
            before = turn
