"""What the tiers gain and cost, on real server processes. Run it from the repository's root:

    python -m benchmarks.tiers [SCENARIO...]

Redis and S3 scenarios start redis-server and weed (SeaweedFS) on loopback, as the tests do.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from kvtide.kv.offload.warming import SAVE_SECONDS
from kvtide.kv.tiers import open_tier
from kvtide.kv.tiers.base import Item, Key, tenant_id
from kvtide.models.checkpoints import hub
from kvtide.text.tokenizer import Tokenizer
from testkit.servers import HOST, Proxy, RedisServer, S3Server, free_ports


class Reply(NamedTuple):
    seconds: float  # of the whole request, which with one token is the time to first token
    cached_tokens: int
    logprobs: dict


class Server:
    def __init__(self, port: int, ready_seconds: float) -> None:
        self._port = port
        self.ready_seconds = ready_seconds

    def fetch(self, path: str, body: dict | None = None) -> dict:
        with closing(HTTPConnection(HOST, self._port, timeout=300)) as connection:
            connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)

    def complete(self, prompt: list[int], max_tokens: int = 1) -> Reply:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 5}
        start = time.perf_counter()
        reply = self.fetch("/v1/completions", body)
        cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Reply(time.perf_counter() - start, cached_tokens, reply["choices"][0]["logprobs"])

    def await_writes(self) -> None:
        while any(tier["queued_writes"] for tier in self.fetch("/v1/cache")["tiers"]):
            time.sleep(0.01)


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self._folder = folder

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    @contextmanager
    def server(self, *tiers: object, flags: tuple[str, ...] = ("--no-kv-warming",)) -> Iterator[Server]:
        """It has answered one short request, and it ends by kill -9. Without warming, loads are on the clock."""
        (port,) = free_ports(1)
        command = [sys.executable, "-m", "kvtide", "serve", self.options.model, "--quantization", "int8"]
        command += [
            f"--kv-cache-dtype={self.options.kv_cache_dtype}",
            f"--port={port}",
            "--speculate=0",
            *flags,
            *(f"--kv-tier={tier}" for tier in tiers),
        ]
        start = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any(line.startswith("Ready") for line in process.stderr), f"{command} did not start"
                server = Server(port, time.perf_counter() - start)
                server.complete(tokens(8, "start"))
                yield server
            finally:
                process.kill()

    def restart(
        self,
        name: str,
        store: object,
        load_from: object = None,
        *,
        cold_folder: Path | None = None,
        document: list[int] | None = None,
    ) -> None:
        """Compute a document, kill the server, and time the document on new ones."""
        document = document or tokens(4096, "document")
        with self.server(store) as server:
            computed = server.complete(document)
            server.await_writes()
        loads = []
        for _ in range(self.options.repeat):
            if cold_folder:
                drop_from_page_cache(cold_folder)
            with self.server(load_from or store) as server:
                loads.append(server.complete(document))
        median = statistics.median(load.seconds for load in loads)
        report(
            name,
            recompute_s=computed.seconds,
            restored_s=[load.seconds for load in loads],
            times_sooner=computed.seconds / median,
            cached_tokens=[load.cached_tokens for load in loads],
            logprobs_equal=all(load.logprobs == computed.logprobs for load in loads),
        )


def disk(bench: Bench) -> None:
    bench.restart("disk", bench.folder())


def disk_cold(bench: Bench) -> None:
    folder = bench.folder()
    bench.restart("disk_cold", folder, cold_folder=folder)


def svd(bench: Bench) -> None:
    """Needs `kvtide calibrate MODEL`. The document is this project's manual, since random tokens do not compress."""
    folder, manual = bench.folder(), "".join(path.read_text("utf-8") for path in sorted(Path("docs").rglob("*.md")))
    document = Tokenizer(hub.locate(bench.options.model)).encode(manual)[:4096]
    bench.restart("svd", f"{folder}?codec=svd", document=document)
    report("svd", stored_bytes=sum(path.stat().st_size for path in folder.rglob("*.kv")))


def redis(bench: Bench) -> None:
    with RedisServer(bench.folder()) as service:
        bench.restart("redis", service.url())


def s3(bench: Bench) -> None:
    with S3Server(bench.folder()) as service, Proxy(service.port, delay=0.02) as proxy:
        bench.restart("s3", service.url())
        bench.restart("s3 + 20 ms", service.url(prefix="far"), service.url(proxy.port, prefix="far"))


def overhead(bench: Bench) -> None:
    """Prompts that never repeat. The servers take turns, so that the machine's drift falls on all alike."""

    def seconds(server: Server, seed: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(lambda client: server.complete(tokens(256, f"{seed} {client}"), 8), range(4)))
        server.await_writes()
        return time.perf_counter() - start

    flags = ("--kv-cache-memory-bytes=64MiB",)  # soon full, as a pool in service is
    with (
        RedisServer(bench.folder()) as service,
        bench.server(flags=flags) as plain,
        bench.server(bench.folder(), flags=flags) as on_disk,
        bench.server(service.url(), flags=flags) as on_redis,
    ):
        rounds = [
            [seconds(server, seed) for server in (plain, on_disk, on_redis)] for seed in range(4 * bench.options.repeat)
        ]
    for at, name in enumerate(("disk", "redis"), 1):
        losses = [100 * (1 - times[0] / times[at]) for times in rounds]
        report(f"overhead of {name}", median_percent=statistics.median(losses), percent=losses)


def slow(bench: Bench) -> None:
    """A tier that holds the prompt, but delivers a block in 0.25 s: the first time unmeasured, then measured."""
    prompts = [tokens(1024, f"slow {seed}") for seed in range(1 + bench.options.repeat)]
    with RedisServer(bench.folder()) as service, Proxy(service.port, delay=0.02) as proxy:
        with bench.server(service.url()) as server:
            for prompt in prompts:
                server.complete(prompt)
            server.await_writes()
            proxy.rate = 4 * server.fetch("/v1/cache")["block_bytes"]
        with bench.server() as plain, bench.server(service.url(proxy.port)) as tiered:
            pairs = [(plain.complete(prompt), tiered.complete(prompt)) for prompt in prompts]
    report(
        "slow",
        no_tier_s=[without.seconds for without, _ in pairs],
        slow_tier_s=[reply.seconds for _, reply in pairs],
        percent_later=[100 * (reply.seconds / without.seconds - 1) for without, reply in pairs],
        cached_tokens=[reply.cached_tokens for _, reply in pairs],
    )


def warming(bench: Bench) -> None:
    """Over a tier of 25 MB/s: a favourite document 3 s after a start, and chats that return to a pool of 2.5."""
    document = tokens(1024, "favourite")
    with RedisServer(bench.folder()) as service, Proxy(service.port, delay=0.02, rate=25e6) as proxy:
        with bench.server(service.url(), flags=()) as server:
            server.complete(document)
            server.complete(document)
            time.sleep(SAVE_SECONDS + 0.5)
        for switch in ("--no-kv-warming", "--kv-warming"):
            with bench.server(service.url(proxy.port), flags=(switch, "--kv-cache-memory-bytes=32MiB")) as server:
                time.sleep(3)
                after_start = server.complete(document).seconds
                turns = []
                for turn in range(7):
                    for chat in range(5):
                        turns.append(server.complete(tokens(512 + 8 * turn, f"{switch} {chat}")).seconds)
                        time.sleep(max(0, 1 - turns[-1]))
                warmed = server.fetch("/v1/cache")["warming"]
            report(switch, after_start_s=after_start, last_15_returns_mean_s=statistics.mean(turns[-15:]), **warmed)


def readiness(bench: Bench) -> None:
    """A disk tier of 100,000 records. They are small, since a start reads none of them."""
    folder, draw = bench.folder(), random.Random(0).randbytes
    with closing(open_tier(str(folder))) as tier:
        for _ in range(100):
            tier.put([Item(Key(tenant_id(""), draw(16)), [b"record"]) for _ in range(1000)])
    seconds: dict[str, list[float]] = {"no_tier_s": [], "tier_s": []}
    for _ in range(bench.options.repeat):
        for name, tiers in zip(seconds, ([], [folder]), strict=True):
            with bench.server(*tiers, flags=()) as server:
                seconds[name].append(server.ready_seconds)
    report(
        "readiness", **seconds, delay_s=statistics.median(seconds["tier_s"]) - statistics.median(seconds["no_tier_s"])
    )


def tokens(count: int, seed: str) -> list[int]:
    return random.Random(seed).choices(range(300, 20_000), k=count)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(scenario: str, **figures: object) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    print(json.dumps({"scenario": scenario, **rounded}), flush=True)


def main() -> None:
    scenarios = {run.__name__: run for run in (disk, disk_cold, svd, redis, s3, overhead, slow, warming, readiness)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(scenarios)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    for name in set(options.scenarios) - scenarios.keys():
        parser.error(f"there is no scenario {name!r}")
    for name in options.scenarios or scenarios:
        with tempfile.TemporaryDirectory() as folder:
            scenarios[name](Bench(options, Path(folder)))


if __name__ == "__main__":
    main()
