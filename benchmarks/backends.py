"""How far the torch backend is from the native one, and what a tier on the device costs: KL divergence in nats.

usage: python benchmarks/backends.py MODEL TEXT_FILE [--device cpu] [--chunks N]

Each chunk of the text has 768 tokens of context, and then 256 that are scored. A tier holds the whole context.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from kvtide.backends.cpu.backend import CpuBackend
from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.backends.torch.devices.opening import open_device
from kvtide.backends.torch.model import Model, choose_dtype, read_weights
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import DRAW, EDIT, Rows, States, Step
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.support import host
from kvtide.support.files import read_text
from kvtide.text.tokenizer import Tokenizer

CONTEXT, CHUNK = 768, 1024
GROUP_BLOCKS = blocks_for(CHUNK)  # each group has a run of the pool, and the state follows them


def run(backend, tokens, start, end):
    """The logprobs after each token, unless they are context."""
    layout, rows = backend.layout, np.arange(start, end, dtype=np.int32)
    draws, targets = np.zeros(len(rows) if start else 0, DRAW), np.full_like(rows, -1)
    draws["token_index"], draws["num_logprobs"], targets[-1] = range(len(draws)), -1, -1 if start else 0
    *firsts, last = range(0, GROUP_BLOCKS * len(layout.groups) + 1, GROUP_BLOCKS)
    table = np.arange(blocks_for(end), dtype=np.int32)
    first, *further = (Rows(rows + at * BLOCK_TOKENS, np.int32([end]), table + at) for at in firsts)
    states = States(np.int32([range(last, last + layout.state.num_blocks)]), np.int32([0 if start else -1]), targets)
    step = Step(
        np.int32(tokens[start:end]), rows, first.slots, np.int32([len(rows)]), *first[1:], draws, np.empty(0, EDIT)
    )
    step = step._replace(wants_logits=bool(start), further_rows=further, states=states if layout.state_arrays else None)
    logits = backend.submit(step).result().logits
    return torch.from_numpy(logits).double().log_softmax(dim=1) if start else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chunks", type=int, default=2)
    options = parser.parse_args()
    folder, device = hub.locate(options.model), open_device(options.device)
    config, checkpoint = ModelConfig.read(folder), Checkpoint(folder)
    num_groups, state = len(config.groups), config.cache.state
    parts = [*np.repeat(range(num_groups), GROUP_BLOCKS), *range(num_groups, num_groups + state.num_blocks)]
    num_blocks = len(parts)
    tokens = Tokenizer(folder, None).encode(read_text(options.text)[: 10 * CHUNK * options.chunks])
    if len(tokens) < CHUNK * options.chunks:
        parser.error(f"the text has only {len(tokens):,} tokens; lower --chunks")
    native = CpuBackend(config, checkpoint, num_blocks, threads=host.usable_threads())
    weights = read_weights(checkpoint, config, device, choose_dtype("auto", checkpoint, device))
    backend = TorchBackend(Model(config, weights, device), num_blocks, Options())
    divergences = {}
    for start in range(0, CHUNK * options.chunks, CHUNK):
        chunk = tokens[start : start + CHUNK]
        for each in (native, backend):
            run(each, chunk, 0, CONTEXT)
        expected, kept = run(native, chunk, CONTEXT, CHUNK), {}
        for name, bits in (("torch", None), ("torch, codec=int8", 8), ("torch, codec=int4", 4)):
            buffer = BlockBuffer(device, backend.layout, 4 * num_blocks, is_on_device=True, bits=bits)
            kept[name] = [backend.blocks.save_block(buffer, block, part) for block, part in enumerate(parts)]
        for name, copies in kept.items():
            for block, copy in enumerate(copies):
                copy.restore(block)
            divergence = (expected.exp() * (expected - run(backend, chunk, CONTEXT, CHUNK))).sum(dim=1)
            divergences.setdefault((name, len(copies[0])), []).append(divergence)
    for (name, block_bytes), chunks in divergences.items():
        values = torch.cat(chunks)
        print(f"{name:18} mean {values.mean():.2e}  max {values.max():.2e}  {block_bytes:,} bytes a block")


if __name__ == "__main__":
    main()
