"""What dropping rows buys: blocks and decode speed at a quarter of the context, and `window` without end.

usage: python benchmarks/retention.py batch MODEL TEXT [--policies none,window,snapkv,dms]
       python benchmarks/retention.py generate|read MODEL TEXT [--budget 256] [--times 10]

batch     decodes eight sequences of 2,048 tokens under each policy, with a budget of 512
generate  samples `--times` the trained length under `window`
read      scores the text's first context, `--times` over; the window is far too short to see the copy before
"""

import argparse
import math
import resource
import sys
import time
from contextlib import closing
from pathlib import Path

from kvtide import SamplingParams
from kvtide.engine.request import Request
from kvtide.kv.table import CacheOptions
from kvtide.runtime import load
from kvtide.settings import Settings
from kvtide.support.files import read_text

SEQUENCES, CONTEXT, STEPS = 8, 2048, 128


def batch(engine, tokens, policies):
    """The steps that are timed include their compactions."""
    for name in policies:
        options = CacheOptions(retention=name, budget=None if name == "none" else CONTEXT // 4)
        params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
        # Prompts that share nothing, and end together: each is computed once, and then they all start from the cache.
        prompts = [tokens[at : at + CONTEXT] for at in range(0, SEQUENCES * CONTEXT, CONTEXT)]
        start = time.perf_counter()
        for prompt in prompts:
            engine.add(Request(prompt, SamplingParams(max_tokens=1), kv_cache=options))
        while engine.has_work:
            engine.step()
        prefill = SEQUENCES * CONTEXT / (time.perf_counter() - start)
        requests = [Request(prompt, params, kv_cache=options) for prompt in prompts]
        for request in requests:
            engine.add(request)
        while len(engine.step()) < SEQUENCES:
            pass
        fewest, most = engine.stats.held_blocks, 0
        start, cpu_start = time.perf_counter(), time.process_time()
        for _ in range(STEPS):
            assert len(engine.step()) == SEQUENCES
            most = max(most, engine.stats.held_blocks)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        print(
            f"{name:7} {fewest / SEQUENCES:4.1f} to {most / SEQUENCES:4.1f} blocks a sequence, "
            f"decode {SEQUENCES * STEPS / seconds:4.0f} tokens/s ({cpu_seconds / STEPS * 1e3:.1f} ms of CPU a step), "
            f"prefill {prefill:.0f} tokens/s",
            flush=True,
        )
        for request in requests:
            engine.abort(request)
        engine.reset_cache("", tiers=False)


def endless(engine, request, length):
    """A line for each `length` tokens."""
    engine.add(request)
    [sequence] = engine.scheduler.shares.waiting
    scored, logprobs = sequence.group.prompt_logprobs, []
    done, most = 0, 0
    start, cpu_start = time.perf_counter(), time.process_time()
    while engine.has_work:
        logprobs += (entry.logprob for delta in engine.step() for entry in delta.logprobs or ())
        most = max(most, engine.stats.held_blocks)
        if sequence.num_computed < done + length and engine.has_work:
            continue
        logprobs = logprobs or [logprob for _, logprob in scored.chosen()][done : done + length]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        done += length
        print(
            f"to {done:7,}: perplexity {math.exp(-sum(logprobs) / len(logprobs)):6.2f}, {most} blocks, {peak:.0f} MiB, "
            f"{length / (time.perf_counter() - start):.0f} tokens/s "
            f"({(time.process_time() - cpu_start) / length * 1e3:.2f} ms of CPU a token)",
            flush=True,
        )
        logprobs, most, start, cpu_start = [], 0, time.perf_counter(), time.process_time()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("batch", "generate", "read"))
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--policies", default="none,window,snapkv,dms")
    parser.add_argument("--budget", type=int, default=256)
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--quantization", choices=("w8a8", "int8", "int4"))
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    settings = Settings.resolve(
        {name: getattr(args, name) for name in ("model", "quantization", "threads")} | {"speculate": 0}
    )
    with closing(load(settings)) as runtime:
        engine, length = runtime.engine, runtime.model_config.max_positions
        needed = SEQUENCES * CONTEXT if args.what == "batch" else length
        tokens = runtime.tokenizer.encode(read_text(args.text)[: 8 * needed], False)[:needed]
        if len(tokens) < needed:
            parser.error(f"{args.text} has {len(tokens):,} tokens, but {needed:,} are needed")
        window = CacheOptions(retention="window", budget=args.budget)
        if args.what == "batch":
            batch(engine, tokens, args.policies.split(","))
        elif args.what == "read":
            params = SamplingParams(max_tokens=0, prompt_logprobs=0)
            endless(engine, Request(tokens * args.times, params, kv_cache=window), length)
        else:
            # Without a stop token: the window would soon forget the turn that it ended. Without top-p: a small model
            # falls into a loop sooner or later, and with the unlikely tokens cut off, it never leaves it.
            count = args.times * length - 32
            params = SamplingParams(max_tokens=count, min_tokens=count, seed=0, logprobs=0)
            endless(engine, Request(tokens[:32], params, kv_cache=window), length)


if __name__ == "__main__":
    main()
