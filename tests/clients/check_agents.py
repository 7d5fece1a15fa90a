"""Codex's and Claude Code's own programs, on loopback. `make test-clients` installs them and runs this file.

The test chooses the model's words, so an agent runs one harmless command and no other. Only the tokenizer and the chat
template then matter, and a tiny model with Granite's saves minutes on each first prompt. In the last test Granite
itself speaks.
"""

import asyncio
import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from kvtide.models.checkpoints.hub import locate
from kvtide.server import reply
from tests.dialects import spelled
from tests.server.harness import serving
from tests.tiny import make_checkpoint

PROGRAMS = Path(__file__).parents[2] / ".venv-clients/agents/node_modules/.bin"
GRANITE, END = "ibm-granite/granite-4.0-350m", 100257
COMMAND, CODE_WORD, ANSWER = "cat tide.txt", "spindrift", "Well, that is the word."
PATIENCE = 900  # seconds
pytestmark = pytest.mark.timeout(2 * PATIENCE)
CODEX_CONFIG = """
model_provider = "kvtide"
approval_policy = "never"
sandbox_mode = "read-only"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = { plugins = false, apps = false }

[model_providers.kvtide]
name = "kvtide"
base_url = "%s/v1"
env_key = "KVTIDE_API_KEY"
request_max_retries = 0
stream_max_retries = 0
stream_idle_timeout_ms = 5000
"""
CLAUDE_QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
)
CODEX = ["codex", "exec", "--skip-git-repo-check"]
CLAUDE = ["claude", "--print", "--permission-mode=dontAsk", f"--allowedTools=Bash({COMMAND})"]
# Each with the words that continue its last conversation, and the call that it understands.
AGENTS = {
    "codex": ([*CODEX, "--model=local"], ["resume", "--last"], ("exec_command", {"cmd": COMMAND})),
    # For OpenAI's own models, Codex sends its tools as an item, and runs commands through a custom tool.
    "codex-as-gpt": (
        CODEX,
        ["resume", "--last"],
        ("exec", {"input": f"text(await tools.exec_command({json.dumps({'cmd': COMMAND})}))"}),
    ),
    "claude-code": (CLAUDE, ["--continue"], ("Bash", {"command": COMMAND})),
}


def serving_agents(model):
    names, greedy = ["local", "gpt-*", "claude-*"], {"temperature": 0, "max_new_tokens": 100}
    options = {"api_key": "made-up", "request_log": "off", "kv_cache_memory_bytes": "256MiB"}
    return serving(model, served_model_name=names, override_generation_config=greedy, **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    shape = {"vocab_size": 100352, "eos_token_id": END, "max_position_embeddings": 2**15}
    folder = make_checkpoint(tmp_path_factory.mktemp("granite"), **shape)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
        shutil.copyfile(Path(locate(GRANITE)) / name, folder / name)
    with serving_agents(folder) as running:
        yield running


def converse(server, scratch, command, going_on, replies=None):
    """Have an agent ask for the file and then say thanks. Return what it printed each time."""
    home, folder = scratch / "home", scratch / "work"
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(CODEX_CONFIG % server.url)
    folder.mkdir()
    (folder / "tide.txt").write_text(CODE_WORD)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "ANTHROPIC_BASE_URL": server.url}
    environment |= dict.fromkeys(("KVTIDE_API_KEY", "ANTHROPIC_API_KEY"), "made-up") | dict.fromkeys(CLAUDE_QUIET, "1")
    served, printed, generate = [], [], server.server.bridge.generate

    @contextmanager
    def watch(requests, streamed):
        if replies:
            server.backend.say(itertools.chain(server.tokenizer.encode(next(replies)), itertools.repeat(END)))
        if command[0] == "codex" and not served:  # a first prompt that takes longer than Codex waits in silence
            server.backend.allow(0)
            asyncio.get_running_loop().call_later(7, server.backend.allow)
        with generate(requests, streamed) as generation:
            served.append((server.tokenizer.decode(requests[0].prompt), generation))
            yield generation

    options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "timeout": PATIENCE}
    with mock.patch.object(server.server.bridge, "generate", watch):
        for words in ([f"Run the command `{COMMAND}` and tell me its output."], [*going_on, "Thank you."]):
            done = subprocess.run(
                [PROGRAMS / command[0], *command[1:], *words], capture_output=True, text=True, **options
            )
            assert done.returncode == 0, done.stdout + done.stderr
            printed.append(done.stdout.strip())

    counts = [(generation.cached_tokens, generation.prompt_tokens) for _, generation in served]
    print(f"\ncached and prompt tokens of each request: {counts}; printed: {printed}")
    assert [CODE_WORD in prompt for prompt, _ in served[:3]] == [False, True, True], served[-1][0][-2000:]
    assert all(cached >= 0.95 * total for cached, total in counts[1:])
    return printed


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_runs_a_tool_and_finds_its_history_cached(server, agent, tmp_path, monkeypatch):
    monkeypatch.setattr(reply, "PING_SECONDS", 0.2)
    command, going_on, (tool, arguments) = AGENTS[agent]
    replies = itertools.chain([spelled("hermes", (tool, json.dumps(arguments)))], itertools.repeat(ANSWER))
    assert converse(server, tmp_path, command, going_on, replies) == [ANSWER] * 2


def test_claude_code_runs_the_command_that_granite_asks_for(tmp_path):
    with serving_agents(locate(GRANITE)) as server:
        assert all(converse(server, tmp_path, [*CLAUDE, "--tools=Bash", "--max-turns=3"], ["--continue"]))
