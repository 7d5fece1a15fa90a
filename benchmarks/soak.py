"""Keeps a server under abuse, then checks that nothing is left of it. Run it as `make soak`.

Clients chat, leave early, read slowly and send bad requests, while the stored blocks are damaged under the server.
Beside them, one key sends the heaviest requests that the limits allow, and another floods the queue.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import re
import shlex
import statistics
import sys
import tempfile
import time
import urllib.request
import uuid
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
import psutil

from benchmarks.heavy import heavy_requests
from kvtide.lab.bench.launch import launch_server
from kvtide.models.checkpoints.hub import locate
from kvtide.models.config import ModelConfig

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
GREEDY = {"temperature": 0, "ignore_eos": True}
MAX_HEALTH_SECONDS = 0.1
MAX_GROWTH = 0.03  # of resident memory, from the run's second quarter to its last
NUM_SAMPLES = 24
CROWD, HOG, FLOOD = ({"x-api-key": key} for key in ("crowd", "hog", "flood"))
WORDS = "tide harbour moon salt rope keel fog gull anchor swell reef sail north deep cold light".split()  # noqa: SIM905
BAD_BODIES = [
    b"",
    b"{",
    b"\xff\xfe\x00",
    b"[" * 5000,
    b'{"prompt": [-1], "messages": 7, "input": {}}',
    b'{"prompt": "a", "n": 1000, "messages": [], "input": []}',
    b'{"prompt": "\\ud800", "messages": [{"role": "king"}]}',
    json.dumps({"prompt": "far too long " * 100_000}).encode(),
]


class Crowd:
    def __init__(self, session: aiohttp.ClientSession, seed: int) -> None:
        self._session = session
        self._random = random.Random(seed)
        self._documents = [self._tokens(self._random.randrange(64, 400)) for _ in range(40)]
        self.done: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.answers: list[tuple[dict, list]] = []

    async def act_until(self, end: float) -> None:
        acts = {self.ask: 5, self.chat: 3, self.constrain: 1, self.leave: 3, self.lag: 1, self.err: 3, self.pry: 1}
        while time.monotonic() < end:
            (act,) = self._random.choices(list(acts), list(acts.values()))
            try:
                await act()
            except aiohttp.ClientError as error:
                self.faults[f"{act.__name__}: {error!r}"] += 1
            self.done[act.__name__] += 1

    async def ask(self) -> None:
        body = GREEDY | {"prompt": self._prompt(), "max_tokens": self._random.randrange(1, 24), "logprobs": 2}
        if reply := await self.post(COMPLETIONS, body):
            self.answers.append((body, json.loads(reply)["choices"]))

    async def chat(self) -> None:
        turns = [{"role": "user", "content": " ".join(self._random.choices(WORDS, k=20))}]
        path, body = self._random.choice(
            [
                (CHAT, {"messages": turns, "max_tokens": 12, "n": self._random.randrange(1, 4)}),
                (MESSAGES, {"messages": turns, "max_tokens": 12}),
                (RESPONSES, {"input": turns, "max_output_tokens": 16}),
            ]
        )
        await self.post(path, body | {"stream": self._random.random() < 0.7})

    async def constrain(self) -> None:
        schema = {"type": "object", "properties": {self._random.choice(WORDS): {"type": "integer"}}}
        shape = {"type": "json_schema", "json_schema": {"name": "fact", "schema": schema}}
        turns = [{"role": "user", "content": "Count."}]
        await self.post(CHAT, {"messages": turns, "max_tokens": 16, "response_format": shape})

    async def leave(self) -> None:
        """At a random moment: queued, loading, prefilling or decoding."""
        body = GREEDY | {"prompt": self._prompt(), "max_tokens": 2000, "stream": self._random.random() < 0.5}
        with suppress(TimeoutError):
            async with asyncio.timeout(30 * self._random.random() ** 2):
                await self.post(COMPLETIONS, body)

    async def lag(self) -> None:
        body = GREEDY | {"prompt": self._prompt(), "max_tokens": 48, "logprobs": 20, "n": 2, "stream": True}
        await self.post(COMPLETIONS, body, pause=self._random.uniform(10, 40))

    async def err(self) -> None:
        path = self._random.choice([COMPLETIONS, CHAT, MESSAGES, RESPONSES])
        async with self._session.post(path, data=self._random.choice(BAD_BODIES)) as response:
            await response.read()
            if not 400 <= response.status < 500:
                self.faults[f"a bad request to {path} got {response.status}"] += 1

    async def pry(self) -> None:
        """As a stranger's page, and with a guess at another client's prompt."""
        page = {"Origin": "https://stranger.example"}
        async with self._session.post("/reset_prefix_cache?reset_external=true", headers=page) as response:
            if response.status != 403:
                self.faults[f"a stranger's page got {response.status}"] += 1
        document = self._random.choice(self._documents)
        reply = await self.post("/v1/cache/explain", {"prompt": document[:50] + self._tokens(50)})
        if reply and json.loads(reply)["departure"]["token"] % 32:
            self.faults["explain told how far a guess matches"] += 1

    async def hog(self, end: float, requests: dict[str, tuple[str, bytes]]) -> None:
        """One after another, each left unread and abandoned after a while."""
        while time.monotonic() < end:
            for name, (path, data) in requests.items():
                with suppress(TimeoutError):
                    async with (
                        asyncio.timeout(min(end - time.monotonic(), 8)),
                        self._session.post(path, data=data, headers=HOG) as response,
                    ):
                        if response.status not in (200, 400, 429):  # its last request may not have left the queue yet
                            self.faults[f"{name} got {response.status}"] += 1
                        await asyncio.sleep(8 if response.status == 200 else 0)
                self.done["hog"] += 1

    async def flood(self, end: float) -> None:
        while time.monotonic() < end:
            body = GREEDY | {"prompt": [self._tokens(8)] * 8, "n": 8, "max_tokens": 8, "priority": -(10**9)}
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(end - time.monotonic()),
                    self._session.post(COMPLETIONS, json=body, headers=FLOOD) as response,
                ):
                    await response.read()
                    if response.status not in (200, 429):
                        self.faults[f"the flood got {response.status}"] += 1
                    await asyncio.sleep(5)
            self.done["flood"] += 1

    async def post(self, path: str, body: dict, pause: float = 0) -> bytes | None:
        async with self._session.post(path, json=body) as response:
            await asyncio.sleep(pause)
            reply = await response.read()
        if response.status != 200 or any(
            mark in reply for mark in (b'data: {"error"', b"event: error", b"response.failed")
        ):
            self.faults[f"{path} got {response.status}: {reply[-200:]!r}"] += 1
            return None
        return reply

    def _prompt(self) -> list[int]:
        return self._random.choice(self._documents) + self._tokens(self._random.randrange(1, 40))

    def _tokens(self, count: int) -> list[int]:
        return [self._random.randrange(100, 500) for _ in range(count)]


async def damage(tier: Path, end: float, seed: int) -> None:
    """Truncate, alter, swap or delete a stored block, twice a second."""
    rng = random.Random(seed)

    def strike() -> None:
        files = list(tier.rglob("*.kv"))
        with suppress(OSError, ValueError):  # the tier is empty, or has just evicted it
            victim, other = rng.sample(files, 2)
            data = victim.read_bytes()
            middle = rng.randrange(len(data))
            altered = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
            if contents := rng.choice([data[:middle], altered, other.read_bytes(), None]):
                with victim.open("r+b") as file:  # never create it again
                    file.write(contents)
                    file.truncate()
            else:
                victim.unlink()

    while time.monotonic() < end:
        await asyncio.sleep(0.5)
        await asyncio.to_thread(strike)


def watch(url: str, pid: int, pipe: Connection) -> None:
    """In a process of its own, so that the crowd's event loop is not what is timed. A failure is infinitely slow."""
    server, waits, sizes = psutil.Process(pid), [], []
    pipe.send("ready")
    while not pipe.poll(0.1):
        start = time.perf_counter()
        try:
            urllib.request.urlopen(f"{url}/health", timeout=30).close()
            waits.append(time.perf_counter() - start)
        except OSError:
            waits.append(float("inf"))
        sizes.append(server.memory_info().rss / 2**20)
    pipe.send((waits, sizes))


async def abuse(url: str, tier: Path, options: argparse.Namespace) -> dict[str, bool]:
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=patience, headers=CROWD) as session:
        config = ModelConfig.read(locate(shlex.split(options.serve)[0]))
        heavy = heavy_requests(config.vocab_size, options.context, options.seed)
        heavy = {name: (path, json.dumps(body).encode()) for name, (path, body) in heavy.items()}
        crowd, end = Crowd(session, options.seed), time.monotonic() + 60 * options.minutes
        await asyncio.gather(
            damage(tier, end, options.seed),
            crowd.hog(end, heavy),
            *(crowd.flood(end) for _ in range(16)),
            *(crowd.act_until(end) for _ in range(options.clients)),
        )
        samples = random.Random(options.seed).sample(crowd.answers, min(NUM_SAMPLES, len(crowd.answers)))
        num_equal = 0
        for body, choices in samples:
            cold = await crowd.post(COMPLETIONS, body | {"cache_salt": uuid.uuid4().hex})
            num_equal += bool(cold) and json.loads(cold)["choices"] == choices
        async with session.get("/v1/cache") as response:
            held = (await response.json())["pool"]["held"]
        async with session.get("/metrics") as response:
            counts = re.findall(r'kvtide_tier_blocks_total{.*outcome="(\w+)".*} (\S+)', await response.text())
    stored = {outcome: int(float(count)) for outcome, count in counts}
    return {
        f"{crowd.done.total():,} requests {dict(crowd.done)}, with faults: {dict(crowd.faults)}": not crowd.faults,
        f"{held} blocks are held": held == 0,
        f"{stored['loaded']:,} blocks were loaded, and {stored['damaged']} found damaged": stored["damaged"] > 0,
        f"{num_equal} of {len(samples)} sampled answers equal cold ones": 0 < num_equal == len(samples),
    }


def judge(waits: list[float], sizes: list[float]) -> dict[str, bool]:
    quarter = len(sizes) // 4
    early, late = statistics.median(sizes[quarter : 2 * quarter]), statistics.median(sizes[-quarter:])
    usual, worst = 1000 * statistics.median(waits), 1000 * max(waits)
    slow = {f"probe {at}": round(1000 * wait) for at, wait in enumerate(waits) if MAX_HEALTH_SECONDS < wait < 1e9}
    pace = f"{usual:.1f} ms at the median and {worst:.0f} ms at most, in {len(waits):,} probes; too slow: {slow}"
    tenths = [round(statistics.median(sizes[len(sizes) * at // 10 : len(sizes) * (at + 1) // 10])) for at in range(10)]
    growth = f"from {early:.0f} to {late:.0f} MiB, with a peak of {max(sizes):.0f}; in each tenth of the run: {tenths}"
    return {
        f"/health took {pace}": max(waits) <= MAX_HEALTH_SECONDS,
        f"memory went {growth}": late / early < 1 + MAX_GROWTH,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--serve",
        default="HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8",
        help="The model, which may be a hybrid or a GGUF file, and then any flags.",
    )
    parser.add_argument("--context", type=int, default=2048, help="Of the heavy requests; the pool must hold it.")
    parser.add_argument("--pool", default="96MiB")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["KVTIDE_API_KEY"] = "crowd,hog,flood"
    with tempfile.TemporaryDirectory() as tier:
        storage = shlex.join(["--kv-cache-memory-bytes", options.pool, "--kv-tier", f"{tier}?size=512MiB"])
        with launch_server(f"{options.serve} {storage}") as url:
            (server,) = psutil.Process().children()
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=watch, args=(url, server.pid, theirs), daemon=True).start()
            ours.recv()
            checks = asyncio.run(abuse(url, Path(tier), options))
            ours.send("stop")
            checks |= judge(*ours.recv())
    for finding, is_good in checks.items():
        print("ok    " if is_good else "FAILED", finding)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
