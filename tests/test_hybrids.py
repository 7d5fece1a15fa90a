"""Models with windows, recurrent state or a latent, through the whole engine on the cpu backend."""

import random
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from itertools import takewhile
from operator import eq

import pytest

from kvtide import LLM, SamplingParams
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.speculation.drafter import Guess
from kvtide.runtime import load
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import parse_size
from kvtide.text.tokenizer import Tokenizer
from tests.engine.fake import Client, ask, fix_costs
from tests.tiny import CHAT_TEMPLATE, HYBRID_FAMILIES, PROSE, VOCAB_SIZE, make_checkpoint

WINDOWED = {
    "mistral": {"sliding_window": 45},
    "qwen2": {"use_sliding_window": True, "sliding_window": 45, "max_window_layers": 1},
}
FAMILIES = (*HYBRID_FAMILIES, *WINDOWED)
PROMPT = random.Random(0).choices(range(3, VOCAB_SIZE), k=170)
SETTINGS = {"kv_cache_memory_bytes": "4MiB", "kv_warming": False, "threads": 1}
STORE_AND_DIE = f"""
import os, signal, sys, time
from kvtide import SamplingParams
from kvtide.engine.request import Request
from kvtide.runtime import load
from kvtide.settings import Settings
for folder in sys.argv[1:]:
    runtime = load(Settings(model=folder, kv_tier=[folder + "/tier"], **{SETTINGS}))
    runtime.engine.add(Request({PROMPT}, SamplingParams(max_tokens=1)))
    while runtime.engine.has_work or runtime.tiers.writers[0].num_queued:
        runtime.engine.step()
        time.sleep(0.001)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each has a tier with PROMPT, left by a process that was killed."""
    made = {name: make_checkpoint(tmp_path_factory.mktemp(name), name, **WINDOWED.get(name, {})) for name in FAMILIES}
    ended = subprocess.run([sys.executable, "-c", STORE_AND_DIE, *made.values()], capture_output=True, check=False)
    assert ended.returncode == -signal.SIGKILL, ended.stderr.decode()
    return made


def start(folder, **settings):
    return closing(load(Settings.resolve({"model": folder} | SETTINGS | settings)))


def question(prompt=PROMPT, **fields):
    return ask(prompt, 40, logprobs=3, temperature=1, seed=1, ignore_eos=True, **fields)


def answer(client, request, *beside):
    return client.run(request, *beside).answer(request)[0], client.cached_tokens(request)


@pytest.mark.parametrize(
    ("family", "read_budget"),
    [*((family, 0) for family in FAMILIES), *((family, 128) for family in ("gemma4_text", "lfm2", "deepseek_v3"))],
)
def test_logprobs_are_equal_to_the_bit_however_they_come_about(family, read_budget, folders, patient):
    begin = partial(start, folders[family], kv_read_budget=read_budget)
    with begin(enable_prefix_caching=False) as runtime:
        alone, _ = answer(Client(runtime.engine), question())
        assert bool(runtime.engine.stats.budget.tokens) == bool(read_budget)
    with begin(kv_tier=[f"{folders[family]}/tier"]) as runtime:
        assert answer(Client(runtime.engine), question()) == (alone, 160), "restored"
    with begin(max_num_batched_tokens=23, threads=2, speculate=4) as runtime:
        client, engine = Client(runtime.engine), fix_costs(runtime.engine)
        assert answer(client, question(), question(PROMPT[::-1]), question(PROMPT[:9])) == (alone, 0), "batched"
        assert answer(client, question(n=2)) == (alone, 160), "cached"

        client.add(preempted := question(cache_salt="new"))
        for steps in (3, 9, 25):
            client.step(steps)
            engine.scheduler.preempt(engine.scheduler.running[0])
        assert client.run().answer(preempted)[0] == alone, "preempted"

        client.add(speculated := question())
        (sequence,) = engine.scheduler.shares.waiting
        guesses = PROMPT + [entry.token if at % 7 else 0 for at, entry in enumerate(alone)]
        sequence.drafter.guess = lambda least_odds: Guess(guesses[len(sequence.tokens) :][:4], [1.0] * 4)
        assert client.run().answer(speculated)[0] == alone, "speculated"
        assert engine.stats.drafted_tokens > engine.stats.accepted_tokens > 20


# The reply opens with reasoning, of which the history shows nothing.
DROPS_REASONING = CHAT_TEMPLATE.replace("assistant\\n' }}", "assistant\\n' + 'Let me think about the tide. ' * 9 }}")


def passage(seed, length=700):
    at = random.Random(seed).randrange(len(PROSE) - length)
    return f"{seed}. {PROSE[at : at + length]}".strip()


def user(text):
    return {"role": "user", "content": text}


class Chats:
    """Checks that each request computes no more than its new tokens and two blocks."""

    def __init__(self, folder, tier):
        self._settings = SETTINGS | {"model": folder, "kv_tier": tier, "kv_cache_memory_bytes": "8MiB"}
        self._word = dict.fromkeys(Tokenizer(folder).encode(" the", False), 100)  # so a reply's text gives its tokens
        self._llm, self._seen = LLM(**self._settings), [[]]

    def restart(self):
        self.close()
        self._llm = LLM(**self._settings)

    def close(self):
        self._llm.close()

    def say(self, *messages, is_checked=True):
        (result,) = self._llm.chat([*messages], SamplingParams(max_tokens=70, logit_bias=self._word))
        prompt, (reply,) = list(result.prompt_token_ids), result.outputs
        known = max(sum(takewhile(bool, map(eq, prompt, earlier))) for earlier in self._seen)
        assert not is_checked or known - result.num_cached_tokens <= 2 * BLOCK_TOKENS < known
        self._seen.append(prompt + list(reply.token_ids))
        return {"role": "assistant", "content": reply.text}


@pytest.mark.parametrize("kind", ["delta_net", "windowed"])
@pytest.mark.parametrize(
    ("template", "restarts"), [(CHAT_TEMPLATE, False), (DROPS_REASONING, True)], ids=["pool", "disk-drops-reasoning"]
)
def test_a_sequel_computes_its_new_tokens_and_two_blocks_at_most(
    kind, template, restarts, hybrid_models, tmp_path, patient
):
    folder = shutil.copytree(hybrid_models[kind], tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    with closing(Chats(folder, str(tmp_path / "tier"))) as chats:

        def say(*messages, **options):
            if restarts:
                chats.restart()
            return chats.say(*messages, **options)

        history = [system := {"role": "system", "content": passage(0)}]
        for turn in range(1, 11):
            history.append(user(passage(turn, 130)))
            history.append(say(*history, is_checked=turn > 1))
        say(*history[:-1])  # a retry
        say(*history[:-2], user(passage(11, 300)))  # an edit
        for conversation in (12, 13):
            say(system, user(passage(conversation, 200)))
        for asked in (21, 22, 23):
            say(user(passage(20, 1200) + passage(asked, 400)), is_checked=asked == 23)


def test_a_pool_without_room_for_one_state_is_refused_with_the_size_that_it_needs(hybrid_models):
    folder = hybrid_models["delta_net"]
    with pytest.raises(KvtideError, match=r"one sequence's state.* needs") as refusal:
        start(folder, kv_cache_memory_bytes="20KiB")
    size = parse_size(str(refusal.value).split("bytes to ")[-1].split()[0])
    with start(folder, kv_cache_memory_bytes=size) as runtime:
        assert len(answer(Client(runtime.engine), question(PROMPT[:5]))[0]) == 40
