"""What an open dashboard costs: output tokens a second without it, and with it.

python -m benchmarks.dashboard [MODEL] [--blocks N] [--rows N]

Without MODEL it serves a tiny random one, of which 100,000 blocks fit in memory. Its steps are mostly Python, so it
feels the server's other work most. The pool is filled first. The cases take turns: closed; polled, which is all that a
browser elsewhere does to the server; and open in Chromium on the server's own cores, drawn without a GPU.
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import psutil
from playwright.sync_api import Page, sync_playwright

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.core import Engine
from kvtide.models.checkpoints.hub import locate
from kvtide.models.config import ModelConfig
from tests.server.dashboard.browser import launch
from tests.server.harness import COMPLETIONS, Running, serving
from tests.tiny import make_checkpoint

LIVE = "/v1/cache/live"
POLL_SECONDS = 2.0  # as the page has it
CHAIN_BLOCKS = 20


def fill(engine: Engine) -> None:
    """Pass twice the pool's size through it, a third of that more than once. Nothing is computed."""
    cache, rng = engine.cache, random.Random(0)
    for number in range(3 * cache.num_blocks // CHAIN_BLOCKS):
        salt = rng.randrange(number + 1) if number % 3 == 0 else number
        table = cache.open([0] * CHAIN_BLOCKS * BLOCK_TOKENS, "", str(salt))
        match = cache.match(table, len(table.tokens))
        cache.admit(table, match)
        cache.advance(table, len(table.tokens))
        engine.meter.hit_rates.count(table.keys(), len(table.tokens), match.num_tokens, held_blocks=0)
        cache.release(table)


def throughput(server: Running, seconds: float, rng: random.Random) -> float:
    start, num_tokens = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        prompts = [rng.choices(range(10, 500), k=40) for _ in range(8)]
        assert server.fetch(COMPLETIONS, {"prompt": prompts, "max_tokens": 48, "ignore_eos": True}).status == 200
        num_tokens += 8 * 48
    return num_tokens / (time.perf_counter() - start)


@contextmanager
def polled(server: Running, path: str) -> Iterator[None]:
    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            server.fetch(path)

    done = threading.Event()
    threading.Thread(target=poll, daemon=True).start()
    yield
    done.set()


@contextmanager
def shown(page: Page, url: str, num_rows: int, shares: list[float]) -> Iterator[None]:
    page.goto(url)
    page.locator("#status", has_text="Live").wait_for()
    while (num_shown := page.locator("#rows tr").count()) < num_rows:
        page.locator("#older").click()
        page.locator("#rows tr").nth(num_shown).wait_for()
    time.sleep(2)  # loading is not what is measured
    start, used = time.perf_counter(), chromium_seconds()
    yield
    shares.append((chromium_seconds() - used) / (time.perf_counter() - start))
    page.goto("about:blank")
    time.sleep(0.5)


def chromium_seconds() -> float:
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4]) if "chrom" in child.name() else 0
    return seconds


def poll_cost(server: Running, path: str) -> float:
    """Seconds of processor time, the client's included."""
    start = time.process_time()
    for _ in range(100):
        server.fetch(path)
    return (time.process_time() - start) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--blocks", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=20, help="of the request list, up to 1,000")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=6, help="of each case in each round")
    options = parser.parse_args()
    path = f"{LIVE}?limit={options.rows}"
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = locate(options.model) if options.model else make_checkpoint(scratch)
        pool_bytes = options.blocks * ModelConfig.read(folder).layout.block_bytes
        with serving(folder, kv_cache_memory_bytes=pool_bytes, request_log="off") as server:
            server.server.bridge.thread.call(fill).result()
            for _ in range(options.rows):
                server.complete(max_tokens=1)
            browser = launch(playwright)
            page, rng = browser.new_page(viewport={"width": 1360, "height": 900}), random.Random(0)
            browser_shares: list[float] = []
            cases = {
                "closed": nullcontext,
                "polled": lambda: polled(server, path),
                "open": lambda: shown(page, server.url, options.rows, browser_shares),
            }
            rates: dict[str, list[float]] = {name: [] for name in cases}
            throughput(server, 2, rng)
            for _ in range(options.rounds):
                for name in rng.sample(list(cases), len(cases)):
                    with cases[name]():
                        rates[name].append(throughput(server, options.seconds, rng))
            cost = poll_cost(server, path)
    print(f"{options.blocks:,} blocks; a poll takes {1000 * cost:.2f} ms, or {cost / POLL_SECONDS:.2%} of one core")
    print(f"Chromium takes {statistics.median(browser_shares):.2%} of one core")
    for name, runs in rates.items():
        rate = statistics.median(runs)
        loss = statistics.median(1 - run / closed for run, closed in zip(runs, rates["closed"], strict=True))
        print(f"{name:8}{rate:10,.1f} tokens/s ({min(runs):,.1f} to {max(runs):,.1f}), {loss:+.1%} lost")


if __name__ == "__main__":
    main()
