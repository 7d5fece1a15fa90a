"""Times a short request, and weighs the server, beside each of the heaviest requests and beside a flood.

python -m benchmarks.fairness
"""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.heavy import COMPLETIONS, heavy_requests
from kvtide.lab.bench.launch import launch_server

MAX_SECONDS, MAX_FLOOD_SECONDS, MAX_GROWTH_MIB = 1.0, 2.0, 256
PROMPT_TOKENS, REPLY_TOKENS = 16, 4
NUM_QUEUED = 1000
HOG, OTHER = {"x-api-key": "hog"}, {"x-api-key": "other"}
FLOOD = f"{NUM_QUEUED:,} requests kept queued"


async def time_short(session: aiohttp.ClientSession, key: dict[str, str]) -> tuple[float, float]:
    """Seconds to its first token and to its last. A refusal is infinitely slow."""
    prompt = [random.randrange(300, 500) for _ in range(PROMPT_TOKENS)]
    body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "stream": True}
    start = time.perf_counter()
    with suppress(TimeoutError):
        async with asyncio.timeout(30), session.post(COMPLETIONS, json=body, headers=key) as response:
            times = [time.perf_counter() - start async for line in response.content if line.startswith(b"data: {")]
            if response.status == 200:
                return times[0], times[-1]
    return float("inf"), float("inf")


async def send(session: aiohttp.ClientSession, path: str, data: bytes, is_read: bool) -> int:
    async with session.post(path, data=data, headers=HOG) as response:
        while await response.content.readany() if is_read else await asyncio.sleep(1, True):
            pass
        return response.status


async def keep_one_queued(session: aiohttp.ClientSession) -> None:
    while True:
        body = {"prompt": [random.randrange(300, 500) for _ in range(64)], "max_tokens": 256, "ignore_eos": True}
        await send(session, COMPLETIONS, json.dumps(body).encode(), is_read=True)


def peak_mib(server: psutil.Process, pool_bytes: int) -> float:
    """Since the last call. The process that compiles grammars counts, and the pool does not."""
    maps = server.memory_maps(grouped=False)
    total = -min(maps, key=lambda region: abs(region.size - pool_bytes)).rss / 1024
    for folder in (Path(f"/proc/{process.pid}") for process in (server, *server.children())):
        total += int(re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[0])
        (folder / "clear_refs").write_text("5")
    return total / 1024


async def measure(url: str, request: tuple[str, dict] | None, seconds: float) -> tuple[str, bool]:
    """Without a request, the load is the flood, and only the other key is timed."""
    (server,) = psutil.Process().children()
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=patience) as session:
        await time_short(session, OTHER)
        async with session.get("/v1/cache", headers=OTHER) as response:
            cache = await response.json()
        weigh = partial(peak_mib, server, cache["pool"]["blocks"] * cache["block_bytes"])
        weigh()
        idle = most = weigh()
        if request:
            path, body = request
            loads = [asyncio.create_task(send(session, path, json.dumps(body).encode(), not body.get("stream")))]
        else:
            loads = [asyncio.create_task(keep_one_queued(session)) for _ in range(NUM_QUEUED + 256)]
        times: dict[str, list[tuple[float, float]]] = {"other": [], "hog": []}
        end = time.monotonic() + seconds
        while time.monotonic() < end and not (loads[0].done() and times["hog"]):
            for key in (OTHER, HOG) if request else (OTHER,):
                await asyncio.sleep(random.uniform(0.05, 1))
                times[key["x-api-key"]].append(await time_short(session, key))
                most = max(most, weigh())
        growth = most - idle
        outcome = loads[0].result() if loads[0].done() else "running"
        for load in loads:
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
    first = max(first for first, _ in times["other"])
    other, same = (max((last for _, last in times[key]), default=0) for key in ("other", "hog"))
    is_quick = max(other, same) < MAX_SECONDS if request else first < MAX_FLOOD_SECONDS
    figures = f"{outcome} | {first:.2f} | {other:.2f} | {f'{same:.2f}' if request else ''} | {growth:.0f}"
    return figures, is_quick and growth < MAX_GROWTH_MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocab-size", type=int, default=49152)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--seconds", type=float, default=60, help="The longest that a request is left to run.")
    parser.add_argument("--only", default="", help="A regular expression for the names.")
    options = parser.parse_args()
    os.environ["KVTIDE_API_KEY"] = "hog,other"
    print("| Beside | Its status | First token, s | Last token, s | Under the same key, s | Growth, MiB |")
    print("| --- " * 6 + "|")
    verdicts = []
    for name, request in (heavy_requests(options.vocab_size, options.context) | {FLOOD: None}).items():
        if re.search(options.only, name):
            with launch_server(options.serve) as url:
                figures, is_good = asyncio.run(measure(url, request, options.seconds))
            print(f"| {name} | {figures} |{'' if is_good else ' FAILED'}", flush=True)
            verdicts.append(is_good)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
