"""Decode steps: Python's share of one, its time over long contexts, and what a shared prefix or a read budget saves.

usage: python benchmarks/steps.py MODEL [python] [deep] [prefix] [budget] [--quantization Q] [--kv-cache-dtype FORMAT]
"""

import argparse
import random
import statistics
import time
from itertools import zip_longest

import numpy as np

from kvtide import LLM, SamplingParams
from kvtide.backends.cpu.backend import CpuBackend
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import ChannelStats, Pages
from kvtide.contract.step import DRAW, EDIT, ReadBudgets, Step
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.rope import rope_frequencies
from kvtide.support import host

SEQUENCES, PREFIX_BLOCKS = 16, 4096 // BLOCK_TOKENS
DEEP_SEQUENCES, DEEP_BLOCKS = 8, 2048 // BLOCK_TOKENS
BUDGET_BLOCKS = 8000 // BLOCK_TOKENS
KINDS_OF_BLOCK = 61  # so that a budget's choice is scattered


def python_share(args):
    """Everything between two native calls counts: scheduling, detokenizing, and waiting for the reader's GIL."""
    calls, run = [], CpuBackend.run

    def timed(backend, step):
        start = time.perf_counter()
        result = run(backend, step)
        if len(step.tokens) == len(step.token_counts) == SEQUENCES:
            calls.append((start, time.perf_counter()))
        return result

    CpuBackend.run = timed
    with LLM(args.model, quantization=args.quantization, kv_cache_dtype=args.kv_cache_dtype, speculate=0) as llm:
        prompts = [random.choices(range(300, 20_000), k=128) for _ in range(SEQUENCES)]
        llm.generate(prompts, SamplingParams(max_tokens=128, temperature=0, ignore_eos=True))
    CpuBackend.run = run
    whole, native = calls[-1][1] - calls[0][0], sum(end - start for start, end in calls)
    print(f"a step takes {whole / len(calls) * 1e3:.1f} ms, of which Python takes {1 - native / whole:.1%}")


def filled_backend(args, num_blocks, share_pages=True):
    """Timing needs no real rows, so nothing is prefilled. The model's layers must all be of one group."""
    folder = hub.locate(args.model)
    config = ModelConfig.read(folder)
    (group,), stats = config.groups, []
    layout = config.cache.in_format("float16" if args.kv_cache_dtype == "auto" else args.kv_cache_dtype)
    if layout.block.is_quantized:
        ones = np.ones((group.num_layers, group.num_kv_heads, group.head_dim), np.float32)
        stats = [ChannelStats(0 * ones, ones, 0 * ones, ones, rope_frequencies(group)[0], "", 0 * ones)]
    backend = CpuBackend(
        config,
        Checkpoint(folder),
        num_blocks,
        pages=[Pages(own.layout, own_stats) for own, own_stats in zip_longest(layout.groups, stats)],
        threads=host.usable_threads(),
        quantization=args.quantization,
        share_pages=share_pages,
    )
    for kind in range(KINDS_OF_BLOCK):
        halves = np.random.default_rng(kind).standard_normal(group.layout.shape, np.float32).astype(np.float16)
        backend.pool[kind::KINDS_OF_BLOCK] = backend.quantize_block(halves, 0) if stats else halves
    return backend


def decode_step(tables):
    """Each sequence's new token is the first row of its last block."""
    count, length = len(tables), (tables.shape[1] - 1) * BLOCK_TOKENS
    draws, ones = np.zeros(count, DRAW), np.ones(count)
    draws["token_index"], draws["forced"], draws["num_logprobs"] = range(count), -1, -1
    arrays = 300 + np.arange(count), ones * length, tables[:, -1] * BLOCK_TOKENS, ones, ones * (length + 1), tables
    return Step(*(np.array(array, np.int32).ravel() for array in arrays), draws, np.empty(0, EDIT))


def median_milliseconds(*runs):
    """Of each backend's step. They take turns, so that a machine's drift falls on all alike."""
    seconds = [[] for _ in runs]
    for _ in range(30):
        for (backend, step), times in zip(runs, seconds, strict=True):
            start = time.perf_counter()
            backend.run(step)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) * 1e3 for times in seconds]


def deep(args):
    tables = np.arange(DEEP_SEQUENCES * (DEEP_BLOCKS + 1)).reshape(DEEP_SEQUENCES, -1)
    backend = filled_backend(args, tables.size)
    (step,) = median_milliseconds((backend, decode_step(tables)))
    gigabytes = (DEEP_SEQUENCES * DEEP_BLOCKS * backend.layout.block_bytes + backend.weight_bytes) / 1e9
    print(f"{DEEP_SEQUENCES} long contexts: {step:.1f} ms a step, which reads {gigabytes:.2f} GB")


def shared_prefix(args):
    copies = np.arange(SEQUENCES * (PREFIX_BLOCKS + 1)).reshape(SEQUENCES, -1)
    shared = np.array([[*range(PREFIX_BLOCKS), own] for own in copies[:, -1]])
    backend, unsharing = (filled_backend(args, copies.size, share_pages) for share_pages in (True, False))
    together, apart, copied = median_milliseconds(
        (backend, decode_step(shared)), (unsharing, decode_step(shared)), (backend, decode_step(copies))
    )
    print(
        f"behind one prefix: {together:.1f} ms read together, {apart:.1f} ms if each reads the same pages "
        f"({apart / together:.2f}x), {copied:.1f} ms with a copy each ({copied / together:.2f}x)"
    )


def read_budget(args):
    tables = np.arange(DEEP_SEQUENCES * (BUDGET_BLOCKS + 1)).reshape(DEEP_SEQUENCES, -1)
    backend, step, pages = filled_backend(args, tables.size), decode_step(tables), BUDGET_BLOCKS // 8
    budgets = ReadBudgets(np.full(DEEP_SEQUENCES, pages, np.int32), np.arange(DEEP_SEQUENCES, dtype=np.int32))
    whole, eighth = median_milliseconds((backend, step), (backend, step._replace(read_budgets=budgets)))
    halves_bytes = tables.size * ModelConfig.read(hub.locate(args.model)).cache.block_bytes
    print(
        f"{DEEP_SEQUENCES} contexts of {BUDGET_BLOCKS * BLOCK_TOKENS:,} tokens: {whole:.1f} ms a step with all read, "
        f"{eighth:.1f} ms with {pages} pages a head ({whole / eighth:.2f}x); "
        f"sketches take {backend.sketch_bytes / halves_bytes:.1%} of the 16-bit cache"
    )


if __name__ == "__main__":
    parts = {"python": python_share, "deep": deep, "prefix": shared_prefix, "budget": read_budget}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", type=parts.get, default=parts.values(), help="by default, all")
    parser.add_argument("--quantization", choices=("w8a8", "int8", "int4"))
    parser.add_argument("--kv-cache-dtype", choices=("auto", "int8", "k8v4", "int4"), default="auto")
    args = parser.parse_args()
    if None in args.parts:
        parser.error(f"the parts are {', '.join(parts)}")
    for part in args.parts:
        part(args)
