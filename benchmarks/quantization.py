"""What each --quantization costs: KL divergence from the unquantized model, and bytes.

usage: python benchmarks/quantization.py MODEL TEXT_FILE [--chunks N] [--only NAME] [--device cpu|cuda]

As in llama.cpp's llama-perplexity, the text is cut into chunks of 1,024 tokens and each one's second half is scored.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from kvtide.backends.cpu.backend import CpuBackend
from kvtide.contract.step import DRAW
from kvtide.lab.calibrate.prefill import blocks_needed, make_step
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.support import host
from kvtide.support.files import read_text
from kvtide.text.tokenizer import Tokenizer

CHUNK = 1024


def logprobs(backend, tokens):
    """After each token of the second half."""
    scored = range(len(tokens) // 2, len(tokens))
    draws = np.zeros(len(scored), DRAW)
    draws["token_index"], draws["num_logprobs"] = scored, -1
    step = make_step(backend.layout, list(tokens), 0, len(tokens))
    logits = backend.submit(step._replace(draws=draws, wants_logits=True)).result().logits
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def on_torch(config, checkpoint, num_blocks, device_name, quantization):
    from kvtide.backends.torch.backend import Options, TorchBackend
    from kvtide.backends.torch.devices.opening import open_device
    from kvtide.backends.torch.model import Model, choose_dtype, read_weights

    device = open_device(device_name)
    weights = read_weights(checkpoint, config, device, choose_dtype("auto", checkpoint, device), quantization)
    return TorchBackend(Model(config, weights, device), num_blocks, Options())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--device", help="quantize with the torch backend, on this device")
    parser.add_argument("--only", choices=("w8a8", "int8", "int4"), action="append", help="repeats")
    args = parser.parse_args()
    folder = hub.locate(args.model)
    config, checkpoint = ModelConfig.read(folder), Checkpoint(folder)
    tokens = Tokenizer(folder).encode(read_text(args.text)[: args.chunks * CHUNK * 16])
    if len(tokens) < args.chunks * CHUNK:
        parser.error(f"{args.text} has only {len(tokens):,} tokens")
    num_blocks = blocks_needed(config.cache, CHUNK)
    on_cpu = partial(CpuBackend, config, checkpoint, num_blocks, threads=host.usable_threads())
    make = partial(on_torch, config, checkpoint, num_blocks, args.device) if args.device else on_cpu
    names = args.only or ["w8a8"] * (not args.device) + ["int8", "int4"]
    exact, quantized = on_cpu(), [make(quantization=quantization) for quantization in names]
    divergences, agreements = np.zeros((2, len(quantized)))
    for chunk in np.reshape(tokens[: args.chunks * CHUNK], (-1, CHUNK)):
        wanted = logprobs(exact, chunk)
        for index, backend in enumerate(quantized):
            got = logprobs(backend, chunk)
            divergences[index] += (np.exp(wanted) * (wanted - got)).sum(axis=1).mean() / args.chunks
            agreements[index] += (wanted.argmax(axis=1) == got.argmax(axis=1)).mean() / args.chunks
    print(f"unquantized: {exact.weight_bytes:,} bytes")
    for name, backend, divergence, agreement in zip(names, quantized, divergences, agreements, strict=True):
        print(f"{name}: {backend.weight_bytes:,} bytes, KL {divergence:.5f}, same top token {agreement:.1%}")


if __name__ == "__main__":
    main()
