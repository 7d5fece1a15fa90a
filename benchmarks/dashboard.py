"""What an open dashboard costs: output tokens a second without it, and with it.

python -m benchmarks.dashboard [MODEL] [--blocks N] [--rows N]

Without MODEL it serves a tiny random one, of which 100,000 blocks fit in memory. Its steps are mostly Python, so it
feels the server's other work most. The pool is filled first. The cases take turns: closed; polled, which is all that a
browser elsewhere does to the server; and open in Chromium on the server's own cores, drawn without a GPU.
"""

import argparse
import json
import random
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import uvloop
from playwright.sync_api import Page, sync_playwright

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.core import Engine
from kvtide.models.checkpoints.hub import locate
from kvtide.models.config import ModelConfig
from kvtide.runtime import load
from kvtide.server.run import Listener, Server, bind, url_of
from kvtide.settings import ServerSettings
from testkit.chromium import launch

LIVE = "/v1/cache/live"
POLL_SECONDS = 2.0  # as the page has it
CHAIN_BLOCKS = 20


def make_tiny_model(folder: str) -> Path:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    config = LlamaConfig(vocab_size=512, hidden_size=72, intermediate_size=100, num_hidden_layers=2, **heads)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(letter * 2 for letter in letters)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    return Path(folder)


@contextmanager
def serving(settings: ServerSettings) -> Iterator[str]:
    """In this process, so that its pool can be filled without computing. Yields the URL."""
    made: Future[Server] = Future()

    async def run() -> None:
        made.set_result(Server(runtime, settings, await Listener.on(sock, settings)))
        await made.result().run()

    with bind("127.0.0.1", 0) as sock, closing(load(settings)) as runtime:
        fill(runtime.engine)
        thread = threading.Thread(target=uvloop.run, args=[run()], daemon=True)
        thread.start()
        try:
            yield url_of(sock)
        finally:
            made.result().listener.handle_exit(signal.SIGTERM, None)
            thread.join()


def fetch(url: str, path: str, body: object = None) -> None:
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        reply = response.read()
    assert response.status == 200, reply


def fill(engine: Engine) -> None:
    """Pass twice the pool's size through it, a third of that more than once. Nothing is computed."""
    cache, rng = engine.cache.blocks, random.Random(0)
    for number in range(3 * cache.num_blocks // CHAIN_BLOCKS):
        salt = rng.randrange(number + 1) if number % 3 == 0 else number
        table = cache.open([0] * CHAIN_BLOCKS * BLOCK_TOKENS, "", str(salt))
        match = cache.match(table, len(table.tokens))
        cache.admit(table, match)
        cache.advance(table, len(table.tokens))
        engine.meter.hit_rates.count(table.keys(), len(table.tokens), match.num_tokens, held_blocks=0)
        cache.release(table)


def throughput(url: str, seconds: float, rng: random.Random) -> float:
    start, num_tokens = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        prompts = [rng.choices(range(10, 500), k=40) for _ in range(8)]
        fetch(url, "/v1/completions", {"prompt": prompts, "max_tokens": 48, "ignore_eos": True})
        num_tokens += 8 * 48
    return num_tokens / (time.perf_counter() - start)


@contextmanager
def polled(url: str, path: str) -> Iterator[None]:
    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            fetch(url, path)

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


def poll_cost(url: str, path: str) -> float:
    """Seconds of processor time, the client's included."""
    start = time.process_time()
    for _ in range(100):
        fetch(url, path)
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
        folder = locate(options.model) if options.model else make_tiny_model(scratch)
        pool_bytes = options.blocks * ModelConfig.read(folder).layout.block_bytes
        with serving(ServerSettings(model=folder, kv_cache_memory_bytes=pool_bytes, request_log="off")) as url:
            for _ in range(options.rows):
                fetch(url, "/v1/completions", {"prompt": "The tide", "max_tokens": 1})
            browser = launch(playwright)
            page, rng = browser.new_page(viewport={"width": 1360, "height": 900}), random.Random(0)
            browser_shares: list[float] = []
            cases = {
                "closed": nullcontext,
                "polled": lambda: polled(url, path),
                "open": lambda: shown(page, url, options.rows, browser_shares),
            }
            rates: dict[str, list[float]] = {name: [] for name in cases}
            throughput(url, 2, rng)
            for _ in range(options.rounds):
                for name in rng.sample(list(cases), len(cases)):
                    with cases[name]():
                        rates[name].append(throughput(url, options.seconds, rng))
            cost = poll_cost(url, path)
    print(f"{options.blocks:,} blocks; a poll takes {1000 * cost:.2f} ms, or {cost / POLL_SECONDS:.2%} of one core")
    print(f"Chromium takes {statistics.median(browser_shares):.2%} of one core")
    for name, runs in rates.items():
        rate = statistics.median(runs)
        loss = statistics.median(1 - run / closed for run, closed in zip(runs, rates["closed"], strict=True))
        print(f"{name:8}{rate:10,.1f} tokens/s ({min(runs):,.1f} to {max(runs):,.1f}), {loss:+.1%} lost")


if __name__ == "__main__":
    main()
