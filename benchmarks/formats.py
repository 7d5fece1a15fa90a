"""The speed of each pool format on the `deep` and `prefill` workloads, beside the 16-bit pool's.

The formats take turns, so that a machine's drift falls on all alike. KVTIDE_ISA names an instruction set.
usage: python benchmarks/formats.py MODEL [--quantization w8a8|int8|int4] [--rounds N]
"""

import argparse
import random
import statistics
import time
from contextlib import ExitStack

from kvtide import LLM, SamplingParams
from kvtide.kv.snapshots.layout import blocks_for_sequence
from kvtide.lab.bench.workloads.closed_loop import WORKLOADS
from kvtide.models.checkpoints import hub
from kvtide.models.config import ModelConfig

FORMATS = ("auto", "int8", "k8v4", "int4")
DEEP, PREFILL = WORKLOADS["deep"], WORKLOADS["prefill"]


def seconds(llm, prompts, output):
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=output, temperature=0, ignore_eos=True))
    return time.perf_counter() - start


def report(workload, speeds):
    for name, found in speeds.items():
        ratio = statistics.median(speed / base for speed, base in zip(found, speeds["auto"], strict=True))
        print(f"{workload:8}{name:5}{statistics.median(found):8.0f} tokens/s  {ratio:.2f}x", flush=True)


def main(model, quantization, rounds):
    config, draw = ModelConfig.read(hub.locate(model)), random.Random(0)
    own = blocks_for_sequence(config.cache, DEEP.history + DEEP.added + DEEP.output, config.max_positions)
    blocks = DEEP.chats * (own + 8 * len(config.groups) + 2 * config.cache.state.num_blocks)

    def tokens(count):
        return draw.choices(range(300, config.vocab_size), k=count)

    with ExitStack() as stack:
        options = {"quantization": quantization, "kv_cache_memory_bytes": blocks * config.cache.block_bytes}
        llms = {name: stack.enter_context(LLM(model, kv_cache_dtype=name, speculate=0, **options)) for name in FORMATS}
        speeds = {name: [] for name in llms}
        histories = [tokens(DEEP.history) for _ in range(DEEP.chats)]
        assert (DEEP.history, PREFILL.output) == (PREFILL.added, 1), (
            "the histories no longer serve as prefill's prompts"
        )
        for history in histories:
            for name, llm in llms.items():
                speeds[name].append(len(history) / seconds(llm, [history], PREFILL.output))
        report("prefill", speeds)

        speeds = {name: [] for name in llms}
        for _ in range(rounds):
            prompts = [history + tokens(DEEP.added) for history in histories]
            for name, llm in llms.items():
                speeds[name].append(DEEP.chats * DEEP.output / seconds(llm, prompts, DEEP.output))
        report("deep", speeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization", choices=("w8a8", "int8", "int4"))
    parser.add_argument("--rounds", type=int, default=3, help="of deep")
    main(**vars(parser.parse_args()))
