"""Token-id prompts from a seed, so that every server is given the same work whatever its tokenizer."""

import zlib

import numpy as np

from kvtide.lab.bench.client import Tokens
from kvtide.lab.bench.workloads.traces import TraceRequest

# Most vocabularies begin with control tokens and single bytes.
_FIRST_PLAIN_TOKEN = 300


class Prompts:
    """One run's tokens. They depend on the seed and the run's name alone, so runs share no prefix."""

    def __init__(self, seed: int, run_name: str, vocab_size: int) -> None:
        self._entropy = (seed, zlib.crc32(run_name.encode()))
        self._ids = (min(_FIRST_PLAIN_TOKEN, vocab_size // 4), vocab_size)
        self._random = np.random.default_rng(self._entropy)

    def fresh(self, length: int) -> Tokens:
        return self._random.integers(*self._ids, size=length)

    def for_request(self, request: TraceRequest, block_tokens: int) -> Tokens:
        if not request.hash_ids:
            return self.fresh(request.input_length)
        blocks = [self._block(hash_id, block_tokens) for hash_id in request.hash_ids]
        return np.concatenate(blocks)[: request.input_length]

    def _block(self, hash_id: int, length: int) -> Tokens:
        seed = np.random.SeedSequence(self._entropy, spawn_key=(hash_id,))
        return np.random.default_rng(seed).integers(*self._ids, size=length)
