"""Streams beside long prompts, on a prefill and a decode server against two ordinary ones, behind vllm-router.

python -m benchmarks.split MODEL [--seconds 30] [--kill]

--kill puts deploy/split-haproxy.cfg before the pair, and kills each under load in a run of its own. It needs haproxy.
"""

import argparse
import asyncio
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.latency import p99
from benchmarks.restart import serve, start
from testkit.servers import HOST, free_ports
from testkit.vllm_router import vllm_router

STREAMS, SHORT_TOKENS, REPLY_TOKENS = 4, 64, 128
LONG_TOKENS, LONG_EVERY_SECONDS = 2048, 5
ROLES = ("prefill", "decode")
BALANCER = Path(__file__).parents[1] / "deploy/split-haproxy.cfg"


@dataclass
class Asked:
    num_tokens: int
    times: list[float] = field(default_factory=lambda: [time.perf_counter()])  # it was sent, and each token came
    ended: float = 0
    is_whole: bool = False


async def load(url, seconds, interrupt=lambda: None):
    """`interrupt` is called after a third of the time."""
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
        one.ended = time.perf_counter()
        await asyncio.sleep(0 if one.is_whole else 0.5)

    async def chat():
        while time.perf_counter() < end:
            await ask(SHORT_TOKENS, REPLY_TOKENS)

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        asyncio.get_running_loop().call_later(seconds / 3, interrupt)
        for _ in range(STREAMS):
            tasks.create_task(chat())
        for _ in range(int(seconds / LONG_EVERY_SECONDS)):
            tasks.create_task(ask(LONG_TOKENS, 8))
            await asyncio.sleep(LONG_EVERY_SECONDS)
    return asked


def start_pair(stack, model, roles):
    """The servers' addresses, and their processes."""
    folder, ports = stack.enter_context(tempfile.TemporaryDirectory()), free_ports(2)
    flags = [["--speculate=0", *[f"--kv-role={role}"] * bool(role)] for role in roles]
    processes = [serve(stack, model, port, folder, *own) for port, own in zip(ports, flags, strict=True)]
    return [f"{HOST}:{port}" for port in ports], processes


def split_router(prefill, decode):
    return vllm_router("--vllm-pd-disaggregation", f"--prefill=http://{prefill}", f"--decode=http://{decode}")


def plain_router(*addresses):
    return vllm_router("--policy=round_robin", "--worker-urls", *(f"http://{address}" for address in addresses))


def compare(model, seconds):
    for name, roles, router in (("Split", ROLES, split_router), ("Ordinary", ("", ""), plain_router)):
        with ExitStack() as stack, router(*start_pair(stack, model, roles)[0]) as url:
            asked = asyncio.run(load(url, seconds))
        assert all(one.is_whole for one in asked), "a request failed"
        short, long = ([one.times for one in asked if one.num_tokens == size] for size in (SHORT_TOKENS, LONG_TOKENS))
        gaps = [(later - earlier) * 1e3 for times in short for earlier, later in itertools.pairwise(times[1:])]
        waits = [statistics.mean(times[1] - times[0] for times in some) for some in (short, long)]
        print(
            f"{name}: {statistics.median(gaps):.1f} ms between tokens, and {p99(gaps):.1f} at the p99; a first token "
            f"after {waits[0]:.2f} s, or {waits[1]:.2f} s for a long prompt; {len(gaps) / seconds:.0f} tokens/s"
        )


def kill(model, seconds, role):
    """Whether only streams that were under way failed."""
    with ExitStack() as stack:
        (addresses, processes), killed = start_pair(stack, model, ("both", "both")), []
        fronts, victim = [f"{HOST}:{port}" for port in free_ports(2)], processes[ROLES.index(role)]
        names = [f"{each.upper()}_{part}" for part in ("SERVER", "FRONT") for each in ROLES]
        os.environ.update(zip(names, addresses + fronts, strict=True))
        start(stack, ["haproxy", "-db", "-f", BALANCER])
        with split_router(*fronts) as url:
            asked = asyncio.run(load(url, seconds, lambda: (victim.kill(), killed.append(time.perf_counter()))))
    held = [one for one in asked if one.times[0] < killed[0] < one.ended]
    others = [one for one in asked if one not in held]
    num_held_lost, num_others_lost = (sum(not one.is_whole for one in some) for some in (held, others))
    num_later = sum(one.times[0] > killed[0] for one in others)
    print(
        f"The {role} server was killed. {num_held_lost} of {len(held)} requests under way failed, and "
        f"{num_others_lost} of the {len(others)} others, of which {num_later} came later"
    )
    return not num_others_lost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--kill", action="store_true")
    args = parser.parse_args()
    if args.kill:
        sys.exit(sum(not kill(args.model, args.seconds, role) for role in ROLES))
    compare(args.model, args.seconds)
