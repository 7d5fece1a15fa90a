"""Returning chats on two one-thread engines, under several ways of routing them:

python -m benchmarks.replicas TEXT [SETUP...]
"""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp

from kvtide.lab.bench.launch import launch_server
from kvtide.support.files import read_text
from testkit.vllm_router import vllm_router

NUM_CHATS, NUM_TURNS, NUM_AT_ONCE = 16, 4, 4
OPENING_WORDS, FOLLOWING_WORDS, REPLY_TOKENS = 500, 40, 32
SETUPS = ("ray-tier", "ray", "round-robin", "ray-one", "vllm-router")


class Turn(NamedTuple):
    seconds: float
    known_tokens: int  # of the turn before, with its reply
    cached_tokens: int


async def converse(urls: list[str], words: list[str], model: str) -> tuple[list[Turn], float]:
    """The returning turns, and the seconds that all turns took. Chats return in a new order each round."""
    rng, next_url, room = random.Random(0), itertools.cycle(urls), asyncio.Semaphore(NUM_AT_ONCE)
    chats: list[list[dict]] = [[] for _ in range(NUM_CHATS)]
    known, turns = [0] * NUM_CHATS, []

    async def speak(number: int, text: str) -> None:
        chats[number].append({"role": "user", "content": text})
        body = {"model": model, "messages": chats[number], "max_tokens": REPLY_TOKENS, "temperature": 0}
        async with room:
            start = time.perf_counter()
            async with session.post(f"{next(next_url)}/v1/chat/completions", json=body | {"ignore_eos": True}) as sent:
                reply = await sent.json()
        chats[number].append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        usage = reply["usage"]
        if known[number]:
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            turns.append(Turn(time.perf_counter() - start, known[number], cached))
        known[number] = usage["total_tokens"]

    def passage(length: int) -> str:
        start = rng.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        start = time.perf_counter()
        for length in [OPENING_WORDS] + [FOLLOWING_WORDS] * (NUM_TURNS - 1):
            await asyncio.gather(
                *(speak(number, passage(length)) for number in rng.sample(range(NUM_CHATS), NUM_CHATS))
            )
        return turns, time.perf_counter() - start


@contextmanager
def started(setup: str, model: str) -> Iterator[list[str]]:
    engine = f"{model} --quantization int8 --threads 1 --speculate 0 --kv-cache-memory-bytes 1GiB"
    with ExitStack() as stack:
        if setup.startswith("ray"):
            tier = f"--kv-tier {stack.enter_context(tempfile.TemporaryDirectory())}" if setup == "ray-tier" else ""
            yield [stack.enter_context(launch_server(f"{engine} --replicas {2 - (setup == 'ray-one')} {tier}"))]
        else:
            urls = [stack.enter_context(launch_server(engine)) for _ in range(2)]
            router = vllm_router("--policy", "cache_aware", "--worker-urls", *urls)
            yield urls if setup == "round-robin" else [stack.enter_context(router)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a long text, from which the users' messages are cut")
    parser.add_argument("setups", nargs="*", default=SETUPS, help=", ".join(SETUPS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if unknown := set(options.setups) - set(SETUPS):
        parser.error(f"unknown setups {sorted(unknown)}")
    words = read_text(options.text).split()
    for setup in options.setups:
        with started(setup, options.model) as urls:
            turns, seconds = asyncio.run(converse(urls, words, options.model))
        share = sum(turn.cached_tokens for turn in turns) / sum(turn.known_tokens for turn in turns)
        latency, rate = statistics.mean(turn.seconds for turn in turns), NUM_CHATS * NUM_TURNS / seconds
        print(f"{setup:12} {share:6.1%} of returning tokens cached, in {latency:.2f} s a turn; {rate:.2f} turns/s")


if __name__ == "__main__":
    main()
