"""A weight file's KL divergence from the unquantized model, on the same tokens and base as llama.cpp's figure.

usage: python -m benchmarks.divergence BASE MODEL...

    llama-perplexity -m bf16.gguf -f TEXT --chunks 8 --kl-divergence-base BASE      writes the base
    llama-perplexity -m MODEL --kl-divergence-base BASE --kl-divergence             prints llama.cpp's figure

As there, each chunk's second half is scored. For a model whose prompts start with a BOS token, name it with --bos.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.quantization import logprobs
from kvtide.backends.cpu.backend import CpuBackend
from kvtide.lab.calibrate.prefill import blocks_needed
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.support import host

MAGIC = b"_logits_"
FLOOR = -16  # the base has no logprob below this


def read_base(path):
    """Each chunk's tokens, and a record for each of its scored places."""
    data = np.memmap(path, np.uint8, "r")
    if bytes(data[:8]) != MAGIC:
        raise SystemExit(f"{path} is not a base that llama-perplexity wrote")
    length, vocab, chunks = data[8:20].view("<i4").tolist()
    end = 20 + 4 * chunks * length
    record = np.dtype([("step", "<f4"), ("lowest", "<f4"), ("steps", "<u2", vocab + vocab % 2)])
    return np.array(data[20:end].view("<i4")).reshape(chunks, length), data[end:].view(record).reshape(chunks, -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--bos", type=int)
    args = parser.parse_args()
    chunks, records = read_base(args.base)
    if args.bos is not None:
        chunks[:, 0] = args.bos
    for model in args.models:
        path = hub.locate(model)
        config = ModelConfig.read(path)
        num_blocks = blocks_needed(config.cache, chunks.shape[1])
        backend = CpuBackend(config, Checkpoint(path), num_blocks, threads=host.usable_threads())
        divergences, agreements = [], []
        for tokens, base in zip(chunks, records, strict=True):
            got = logprobs(backend, tokens)[:-1]
            wanted = base["steps"][:, : got.shape[1]] * base["step"][:, None] + base["lowest"][:, None]
            divergences.extend((np.exp(wanted) * (wanted - got)).sum(axis=1, where=wanted > FLOOR, dtype=float))
            agreements.extend(wanted.argmax(axis=1) == got.argmax(axis=1))
        error = np.std(divergences) / np.sqrt(len(divergences))
        print(f"{model}: KL {np.mean(divergences):.6f} +- {error:.6f}, same top token {np.mean(agreements):.1%}")


if __name__ == "__main__":
    main()
