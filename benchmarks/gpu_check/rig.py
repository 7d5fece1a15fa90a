"""Random models, profiles and steps, made with nothing but NumPy and torch."""

import zlib
from dataclasses import replace

import numpy as np
import torch

from kvtide.backends.torch.device import Device
from kvtide.backends.torch.model import Model, read_weights
from kvtide.backends.torch.opening import open_device
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import Pages, Profile
from kvtide.contract.step import DRAW, EDIT, Step
from kvtide.models.config import ModelConfig, RopeConfig
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import load_weights

FORMATS = ("float16", "int8", "k8v4", "int4")

LLAMA_8B = ModelConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    norm_eps=1e-5,
    max_positions=131_072,
    windows=(None,) * 32,
    rope=RopeConfig(theta=500_000.0),
    eos_token_ids=frozenset(),
    qkv_bias=False,
    output_bias=False,
    mlp_bias=False,
    qk_norm=False,
    tied_embeddings=False,
)
TINY = replace(LLAMA_8B, vocab_size=300, hidden_size=48, intermediate_size=80, num_layers=3, windows=(None,) * 3)
TINY = replace(TINY, num_heads=4, num_kv_heads=2, head_dim=32)


class Interpreter(Device):
    """A CPU that runs the Triton kernels. TRITON_INTERPRET=1 must be set before Triton is imported."""

    def __init__(self):
        from kvtide.backends.torch import kernels

        super().__init__()
        self.name, self.kernels, self.num_programs = "Triton's interpreter", kernels, 32


def open_any_device(name):
    return Interpreter() if name == "interpreter" else open_device(name)


class RandomCheckpoint:
    """Gives the same numbers for the same names. If hollow, its matrices are only shapes."""

    def __init__(self, is_hollow=False):
        self._is_hollow = is_hollow

    def __contains__(self, name):
        return True

    def tensor(self, name, shape):
        return self.stack({name: shape[0]}, shape[1:])

    def stack(self, rows, row_shape):
        name, shape = next(iter(rows)), (sum(rows.values()), *row_shape)
        if row_shape and self._is_hollow:
            return np.broadcast_to(np.float32(0), shape)
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        return noise / row_shape[0] ** 0.5 if row_shape else 0.1 * noise + np.float32("norm" in name)


def make_pages(config, page_format="float16"):
    layout = replace(config.layout, format=page_format)
    noise = np.random.default_rng(0).standard_normal((5, layout.num_layers, layout.num_kv_heads, layout.head_dim))
    means, scales = noise[:3].astype(np.float32) / 2, np.exp(noise[3:] / 3).astype(np.float32)
    frequencies = rope_frequencies(config)[0]
    return Pages(layout, Profile(means[0], scales[0], means[1], scales[1], frequencies, "random", means[2]))


def small_model(config, device, dtype=torch.float32, page_format="float16"):
    """With the weights that the reference backend reads from a RandomCheckpoint."""
    return Model(
        config, read_weights(RandomCheckpoint(), config, device, dtype), device, make_pages(config, page_format)
    )


def large_model(config, device, dtype):
    def draw(matrix, role):
        return torch.empty(matrix.shape, dtype=dtype, device=device.place).normal_(std=matrix.shape[1] ** -0.5)

    return Model(config, load_weights(RandomCheckpoint(is_hollow=True), config, draw), device, make_pages(config))


def make_step(sequences, computed, tables, **draw):
    """Computes each sequence of tokens from row `computed[i]` on, and draws greedily after it unless `draw` differs."""
    rows = [np.arange(start, len(tokens)) for tokens, start in zip(sequences, computed, strict=True)]
    tables = [np.asarray(table)[: blocks_for(len(tokens))] for tokens, table in zip(sequences, tables, strict=True)]
    counts = [len(each) for each in rows]
    draws = np.zeros(len(rows), DRAW)
    for name, value in ({"token_index": np.cumsum(counts) - 1, "forced": -1, "top_p": 1} | draw).items():
        draws[name] = value
    slots = [
        table[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for table, at in zip(tables, rows, strict=True)
    ]
    new = [tokens[start:] for tokens, start in zip(sequences, computed, strict=True)]
    arrays = *map(np.concatenate, (new, rows, slots)), counts, [*map(len, sequences)], np.concatenate(tables)
    return Step(*(np.array(array, np.int32) for array in arrays), draws, np.empty(0, EDIT))
