from dataclasses import dataclass
from typing import Literal

# vLLM's `priority` is `fcfs` with priorities, which count here under any policy.
SchedulingPolicy = Literal["weighed", "fcfs", "priority"]

MAX_DRAFT = 32  # by default; a longer draft would save next to no reading of the weights


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int] = frozenset()
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 256
    scheduling_policy: SchedulingPolicy = "weighed"
    speculate: int = 0  # the most guessed tokens of a sequence in a step
    seed: int | None = None  # of the requests that have none
    max_waiting_requests: int = 1024
    max_n: int = 128
    max_logprobs: int = 20
    max_stop_strings: int = 64
