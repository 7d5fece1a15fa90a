"""What a step costs in Python: the engine, decoding on a backend that answers at once.

python benchmarks/scheduler.py
"""

import random
import statistics
import time

import numpy as np

from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.params import SamplingParams
from kvtide.engine.request import Request
from kvtide.kv.cache import KVCache
from kvtide.layout import blocks_for
from kvtide.step import Step, StepResult

PROMPT_TOKENS, STEPS, VOCAB_SIZE = 128, 128, 50_000


class InstantBackend:
    def run(self, step: Step) -> StepResult:
        tokens = step.tokens[step.draws["token_index"]]
        return StepResult(tokens, np.empty(len(tokens), np.float32), np.empty((0, 0), np.int32), np.empty((0, 0), "f"))


def step_seconds(num_requests: int) -> list[float]:
    """The time of each decode step while all the requests run."""
    budget = num_requests * PROMPT_TOKENS
    config = EngineConfig(
        vocab_size=VOCAB_SIZE, max_model_len=4096, max_num_seqs=num_requests, max_num_batched_tokens=budget
    )
    engine = Engine(config, InstantBackend(), KVCache(num_requests * (blocks_for(PROMPT_TOKENS + STEPS) + 2)))
    for seed in range(num_requests):
        prompt = random.Random(seed).choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
        engine.add(Request(prompt, SamplingParams(max_tokens=None)))
    engine.step()
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        deltas = engine.step()
        seconds.append(time.perf_counter() - start)
        assert len(deltas) == num_requests
    return seconds


def main() -> None:
    print("running  median ms a step  mean ms a step  mean us a request")
    for num_requests in (1, 16, 100, 1000):
        seconds = step_seconds(num_requests)
        median, mean = statistics.median(seconds), statistics.mean(seconds)
        print(f"{num_requests:7,}  {median * 1e3:16.3f}  {mean * 1e3:14.3f}  {mean * 1e6 / num_requests:17.1f}")


if __name__ == "__main__":
    main()
