"""Streams beside long prompts, on a prefill and a decode server against two ordinary ones, behind vllm-router.

python -m benchmarks.split MODEL [--seconds 30] [--kill]

With --kill there are two servers of each role, and one of each is killed under load, to see which requests fail.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

import aiohttp

from benchmarks.latency import p99
from benchmarks.restart import serve
from testkit.servers import HOST, free_ports
from testkit.vllm_router import vllm_router

STREAMS, SHORT_TOKENS, REPLY_TOKENS = 4, 64, 128
LONG_TOKENS, LONG_EVERY_SECONDS = 2048, 5


@dataclass
class Asked:
    num_tokens: int
    times: list[float] = field(default_factory=lambda: [time.perf_counter()])  # it was sent, and each token came
    is_whole: bool = False


async def load(url, seconds, interruptions=()):
    """Each of `interruptions` is called in turn, at equal distances."""
    rng, asked, end = random.Random(0), [], time.perf_counter() + seconds

    async def ask(num_tokens, max_tokens):
        body = {"prompt": rng.choices(range(300, 20_000), k=num_tokens), "max_tokens": max_tokens, "ignore_eos": True}
        asked.append(one := Asked(num_tokens))
        try:
            async with session.post(f"{url}/v1/completions", json=body | {"stream": True}) as reply:
                async for line in reply.content:
                    one.times += [time.perf_counter()] * (b'"choices"' in line)
                    one.is_whole |= b'"finish_reason":"length"' in line
        except aiohttp.ClientError:
            pass
        await asyncio.sleep(0 if one.is_whole else 0.5)

    async def chat():
        while time.perf_counter() < end:
            await ask(SHORT_TOKENS, REPLY_TOKENS)

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        for number, interrupt in enumerate(interruptions, 1):
            asyncio.get_running_loop().call_later(seconds * number / (len(interruptions) + 1), interrupt)
        for _ in range(STREAMS):
            tasks.create_task(chat())
        for _ in range(int(seconds / LONG_EVERY_SECONDS)):
            tasks.create_task(ask(LONG_TOKENS, 8))
            await asyncio.sleep(LONG_EVERY_SECONDS)
    return asked


def start(stack, model, roles):
    """The router's URL, and the servers' processes."""
    folder, ports = stack.enter_context(tempfile.TemporaryDirectory()), free_ports(len(roles))
    flags = [["--speculate=0", *[f"--kv-role={role}"] * bool(role)] for role in roles]
    processes = [serve(stack, model, port, folder, *own) for port, own in zip(ports, flags, strict=True)]
    urls = [f"http://{HOST}:{port}" for port in ports]
    split = ["--vllm-pd-disaggregation", *(f"--{role}={url}" for role, url in zip(roles, urls, strict=True))]
    routing = split if all(roles) else ["--worker-urls", *urls]
    return stack.enter_context(vllm_router("--policy=round_robin", *routing)), processes


def compare(model, seconds):
    for name, roles in (("Split", ("prefill", "decode")), ("Ordinary", ("", ""))):
        with ExitStack() as stack:
            asked = asyncio.run(load(start(stack, model, roles)[0], seconds))
        assert all(one.is_whole for one in asked), "a request failed"
        short, long = ([one.times for one in asked if one.num_tokens == size] for size in (SHORT_TOKENS, LONG_TOKENS))
        gaps = [(later - earlier) * 1e3 for times in short for earlier, later in itertools.pairwise(times[1:])]
        waits = [statistics.mean(times[1] - times[0] for times in some) for some in (short, long)]
        print(
            f"{name}: {statistics.median(gaps):.1f} ms between tokens, and {p99(gaps):.1f} at the p99; a first token "
            f"after {waits[0]:.2f} s, or {waits[1]:.2f} s for a long prompt; {len(gaps) / seconds:.0f} tokens/s"
        )


def kill(model, seconds):
    with ExitStack() as stack:
        (url, processes), killed = start(stack, model, ("prefill", "decode") * 2), []
        kills = [lambda one=one: (killed.append(time.perf_counter()), one.kill()) for one in processes[:2]]
        asked = asyncio.run(load(url, seconds, kills))
    print(f"A prefill server was killed at 0 s, and a decode server at {killed[1] - killed[0]:.1f} s")
    for one in (one for one in asked if not one.is_whole):
        print(f"A request of {one.times[0] - killed[0]:.1f} s failed after {len(one.times) - 1} tokens")
    print(f"{sum(one.is_whole for one in asked)} of {len(asked)} requests were answered in full")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--kill", action="store_true")
    args = parser.parse_args()
    (kill if args.kill else compare)(args.model, args.seconds)
