"""One context, four times as long as the pool, against a pool that holds it: logprobs, time and private memory.

usage: python -m benchmarks.overflow MODEL FOLDER [--tokens 8192] [--replies 64] [--text FILE] [--read-budget N]

FOLDER must be on a disk. "cold once" drops the file from the page cache after the prompt, as when a conversation has
been away. "always cold" drops it before every step, as on a host with no memory to spare. Dropping is not timed.

With a read budget, the exact overflow is compared with one that skips pages. How often those are found in the pool
depends on the text, so give one: it is the prompt, and the reply is made to follow it. Otherwise the prompt is random.
"""

import argparse
import multiprocessing
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from kvtide.engine.request import Request
from kvtide.models.checkpoints import hub
from kvtide.models.config import ModelConfig
from kvtide.runtime import load
from kvtide.sampling_params import SamplingParams
from kvtide.settings import Settings
from kvtide.telemetry.stats import BudgetStats

MIB = 2**20


class Run(NamedTuple):
    logprobs: list
    prefill: float
    decode: float
    private_bytes: int  # the growth, at its peak
    read_bytes: int
    budget: BudgetStats


def counter(name, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self", name).read_text())[1])


def measure(args, pool_tokens, overflow=None, cold=None, read_budget=None):
    config = ModelConfig.read(hub.locate(args.model))
    pool_bytes = pool_tokens * config.cache.block_bytes // 32
    settings = {"model": args.model, "kv_cache_memory_bytes": pool_bytes, "kv_overflow": overflow}
    if read_budget and not overflow:
        settings["kv_cache_memory_bytes"] += pool_tokens * config.sketch_bytes // 32  # the flag takes them out of it
    settings["kv_read_budget"] = read_budget
    with closing(load(Settings.resolve(settings | {"speculate": 0}))) as runtime:
        engine, draw = runtime.engine, random.Random(0)

        def add(length, replies, text=()):
            params = SamplingParams(max_tokens=replies, temperature=0, logprobs=5, ignore_eos=True)
            prompt = text[:length] or draw.choices(range(config.vocab_size), k=length)
            engine.add(Request(prompt, params, forced=text[length : length + replies]))

        # Both start as a server that has been in use: the step's buffers and the small pool are resident.
        add(256, 2)
        while engine.has_work:
            engine.step()
        engine.reset_cache("", tiers=False)
        engine.backend.pool[: min(args.tokens // 4 // 32, engine.cache.blocks.num_blocks)] = 0

        text = runtime.tokenizer.encode(args.text.read_text("utf-8-sig")[: 10 * args.tokens]) if args.text else []
        if args.text and len(text) < args.tokens:
            raise SystemExit(f"{args.text} has fewer than {args.tokens:,} tokens")
        add(args.tokens - args.replies, args.replies, text)
        logprobs, seconds = [], [0.0, 0.0]
        peak = before = counter("status", "RssAnon")
        read = counter("io", "read_bytes")
        while engine.has_work:
            is_decoding = bool(logprobs)
            if cold == "always" or (cold == "once" and len(logprobs) == 1):
                engine.backend.overflow.drop_page_cache()
            start = time.perf_counter()
            logprobs += [entry for delta in engine.step() for entry in delta.logprobs]
            seconds[is_decoding] += time.perf_counter() - start
            peak = max(peak, counter("status", "RssAnon"))
        return Run(logprobs, *seconds, (peak - before) * 1024, counter("io", "read_bytes") - read, engine.stats.budget)


def measure_apart(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def main(args):
    small = args.tokens // 4
    cases = {
        "large pool": (args.tokens,),
        "overflow": (small, args.folder),
        "cold once": (small, args.folder, "once"),
        "always cold": (small, args.folder, "always"),
    }
    if args.read_budget:
        cases = {
            "large pool": (args.tokens, None, None, args.read_budget),
            "overflow": (small, args.folder, None, args.read_budget),
            "always cold": (small, args.folder, "always", args.read_budget),
        }
    large = None
    for name, case in cases.items():
        run = measure_apart(args, *case)
        large = large or run
        ratio = (run.prefill + run.decode) / (large.prefill + large.decode)
        print(
            f"{name:11}  prefill {run.prefill:5.1f} s  decode {run.decode / (args.replies - 1) * 1e3:6.1f} ms/token  "
            f"total {ratio:.2f}x  private +{run.private_bytes / MIB:.1f} MiB  read {run.read_bytes / MIB:.0f} MiB  "
            f"logprobs {'equal' if run.logprobs == large.logprobs else 'DIFFER'}"
        )
        if pages := run.budget.overflow_hits + run.budget.overflow_misses:
            print(
                f"{'':11}  {run.budget.overflow_hits / pages:.1%} of the overflow's chosen pages were in the pool, and "
                f"{run.budget.overflow_bytes / run.budget.tokens / MIB:.1f} MiB a token were fetched"
            )
    if args.read_budget:
        exact = measure_apart(args, small, args.folder, "always")
        print(
            f"always cold and exact: {exact.decode / (args.replies - 1) * 1e3:.1f} ms/token, "
            f"so the budget is {exact.decode / run.decode:.2f}x as fast"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, default=8192, help="in the prompt and the reply together")
    parser.add_argument("--replies", type=int, default=64, help="tokens to generate")
    parser.add_argument("--text", type=Path, help="a file of at least that many tokens")
    parser.add_argument("--read-budget", type=int, help="as --kv-read-budget")
    main(parser.parse_args())
