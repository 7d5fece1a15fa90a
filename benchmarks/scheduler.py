"""What a step costs in Python: the engine, decoding on a backend that answers at once.

python benchmarks/scheduler.py
"""

import random
import statistics
import time

import numpy as np

from kvtide.backends.base import HostPool
from kvtide.contract.layout import BlockLayout, CacheLayout, GroupLayout, blocks_for
from kvtide.contract.step import Step, StepResult
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.sampling_params import SamplingParams

PROMPT_TOKENS, STEPS, VOCAB_SIZE = 128, 128, 50_000


class InstantBackend(HostPool):
    def __init__(self) -> None:
        self.layout = CacheLayout((GroupLayout(BlockLayout(1, 1, 2)),))

    def run(self, step: Step) -> StepResult:
        tokens = step.tokens[step.draws["token_index"]]
        return StepResult(tokens, np.empty(len(tokens), np.float32), np.empty((0, 0), np.int32), np.empty((0, 0), "f"))


def running_engine(num_requests: int) -> Engine:
    budget = num_requests * PROMPT_TOKENS
    config = EngineConfig(
        vocab_size=VOCAB_SIZE, max_model_len=4096, max_num_seqs=num_requests, max_num_batched_tokens=budget
    )
    backend, blocks = InstantBackend(), BlockManager(num_requests * (blocks_for(PROMPT_TOKENS + STEPS) + 2))
    engine = Engine(config, backend, KVCache(blocks, backend))
    for seed in range(num_requests):
        prompt = random.Random(seed).choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
        engine.add(Request(prompt, SamplingParams(max_tokens=None)))
    engine.step()
    return engine


def main() -> None:
    """Ten engines of 100 touch as much memory as one of 1,000: they tell cache misses from the algorithm."""
    print("engines  running in each  median ms a step  us a request")
    for num_engines, num_requests in ((1, 1), (1, 16), (1, 100), (10, 100), (1, 1000)):
        engines, seconds = [running_engine(num_requests) for _ in range(num_engines)], []
        for _ in range(STEPS):
            start = time.perf_counter()
            deltas = [engine.step() for engine in engines]
            seconds.append((time.perf_counter() - start) / num_engines)
            assert all(len(own) == num_requests for own in deltas)
        median = statistics.median(seconds)
        print(f"{num_engines:7}  {num_requests:15,}  {median * 1e3:16.3f}  {median * 1e6 / num_requests:12.1f}")


if __name__ == "__main__":
    main()
