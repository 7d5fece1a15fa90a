"""Two properties of a 16-sequence decode step: Python's share of it, and what shared-prefix attention saves.

usage: python benchmarks/steps.py MODEL [--quantization int8|int4]
"""

import argparse
import random
import statistics
import time

import numpy as np

from kvtide import LLM, SamplingParams
from kvtide.backends.cpu.backend import CpuBackend
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import DRAW, EDIT, Step
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.support import host

SEQUENCES, PREFIX_TOKENS = 16, 4096


def python_share(model, quantization):
    """Everything between two native calls counts: scheduling, detokenizing, and waiting for the reader's GIL."""
    calls, run = [], CpuBackend.run

    def timed(backend, step):
        start = time.perf_counter()
        result = run(backend, step)
        if len(step.tokens) == len(step.token_counts) == SEQUENCES:
            calls.append((start, time.perf_counter()))
        return result

    CpuBackend.run = timed
    with LLM(model, quantization=quantization, speculate=0) as llm:
        prompts = [random.choices(range(300, 20_000), k=128) for _ in range(SEQUENCES)]
        llm.generate(prompts, SamplingParams(max_tokens=128, temperature=0, ignore_eos=True))
    CpuBackend.run = run
    whole, native = calls[-1][1] - calls[0][0], sum(end - start for start, end in calls)
    print(f"a step takes {whole / len(calls) * 1e3:.1f} ms, of which Python takes {1 - native / whole:.1%}")


def shared_prefix(model, quantization):
    """The same step on the same pages, read together and apart by turns. Timing needs no real keys."""
    folder, shared = hub.locate(model), PREFIX_TOKENS // BLOCK_TOKENS
    config, own = ModelConfig.read(folder), np.arange(shared, shared + SEQUENCES)
    draws = np.zeros(SEQUENCES, DRAW)
    draws["token_index"], draws["forced"], draws["num_logprobs"] = range(SEQUENCES), -1, -1
    ones, tables = np.ones(SEQUENCES), [[*range(shared), block] for block in own]
    arrays = (own, ones * PREFIX_TOKENS, own * BLOCK_TOKENS, ones, ones * (PREFIX_TOKENS + 1), tables)
    step = Step(*(np.array(array, np.int32).ravel() for array in arrays), draws, np.empty(0, EDIT))
    options = {"threads": host.usable_threads(), "quantization": quantization}
    seconds = {
        CpuBackend(config, Checkpoint(folder), shared + SEQUENCES, share_pages=share, **options): []
        for share in (True, False)
    }
    for backend in seconds:
        backend.pool[:] = np.random.default_rng(0).normal(size=config.layout.shape).astype(np.float16)
    for _ in range(30):
        for backend, times in seconds.items():
            start = time.perf_counter()
            backend.run(step)
            times.append(time.perf_counter() - start)
    together, apart = (statistics.median(times) * 1e3 for times in seconds.values())
    print(f"behind one prefix: {together:.1f} ms read together, {apart:.1f} ms apart ({apart / together:.2f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization", choices=("int8", "int4"))
    args = parser.parse_args()
    python_share(args.model, args.quantization)
    shared_prefix(args.model, args.quantization)
