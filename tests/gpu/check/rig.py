"""Random models, profiles and steps, made with nothing but NumPy and torch."""

import threading
import zlib
from dataclasses import fields, replace

import numpy as np
import torch

from kvtide.backends.torch.batch import SHORT_TOKENS, QueryTile, Tiling
from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.devices.opening import open_device
from kvtide.backends.torch.model import Model, read_weights
from kvtide.backends.torch.operands import HOPPER_SHARED_BYTES, Heads
from kvtide.backends.torch.tiles import Tiles
from kvtide.contract.blocks import Repacking
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import ChannelStats, Pages
from kvtide.contract.step import DRAW, EDIT, Step
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.layers import AttentionSpec, LayerSpec, MlpSpec, RopeSpec
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import load_weights

FORMATS = ("float16", "int8", "k8v4", "int4")


def vary(config, *, num_layers=None, windows=None, **changes):
    """Another config. Each of `changes` is a field of the model, or of every layer's attention or feed-forward."""

    def changed(spec):
        return replace(spec, **{field.name: changes[field.name] for field in fields(spec) if field.name in changes})

    first, windows = config.layers[0], windows or [layer.mixer.window for layer in config.layers[:num_layers]]
    mixers = (replace(changed(first.mixer), window=window) for window in windows)
    return replace(changed(config), layers=tuple(LayerSpec(mixer, changed(first.feed_forward)) for mixer in mixers))


_MLP_NAMES = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_LAYER = LayerSpec(AttentionSpec(32, 8, 128, RopeSpec(theta=500_000.0)), MlpSpec(14_336, _MLP_NAMES))
LLAMA_8B = ModelConfig(128_256, 4096, (_LAYER,) * 32, 1e-5, 131_072, tied_embeddings=False, eos_token_ids=frozenset())
TINY = vary(LLAMA_8B, vocab_size=300, hidden_size=48, size=80, num_layers=3, num_heads=4, num_kv_heads=2, head_dim=32)


class Interpreter(Device):
    """A CPU that runs the Triton kernels. TRITON_INTERPRET=1 must be set before Triton is imported."""

    def __init__(self):
        from kvtide.backends.torch import kernels

        super().__init__()
        self.name, self.kernels, self.num_programs = "Triton's interpreter", kernels, 16
        self.tiles = Tiles(HOPPER_SHARED_BYTES, 1)  # large ones, since each program takes its time
        _spare_the_interpreter()
        _launch_in_turn()
        _multiply_as_tensor_cores()
        _round_bfloat16_as_a_card()


def _spare_the_interpreter():
    """Half of its time goes to checks of integers whose outcome it ignores, and to redoing what it has done."""
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    from kvtide.backends.torch.kernels.attention import store

    store._CODED_TOKENS = 32  # a program takes as long for one token as for many
    patch_and_call, patched = InterpretedFunction.__call__, set()

    def call(function, *args, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **options)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **options)

    find_type, types = interpreter._get_np_dtype, {}

    def numpy_type(own):
        name = own.scalar.name
        return types[name] if name in types else types.setdefault(name, find_type(own))

    interpreter._get_np_dtype = numpy_type
    InterpretedFunction.__call__ = call
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def _launch_in_turn():
    """The interpreter keeps the running program in globals, and a tier's threads launch kernels too."""
    from triton.runtime.interpreter import GridExecutor

    def launch(*args, **options):
        with lock:
            return run(*args, **options)

    run, lock = GridExecutor.__call__, threading.Lock()
    GridExecutor.__call__ = launch


def _multiply_as_tensor_cores():
    """They add 16 exact products at a time to the sums, in order. NumPy's BLAS would round a row by its place."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def numbers(operand):
        """The interpreter holds a bfloat16 as its bits, and would multiply those."""
        data = (operand.data.astype(np.uint32) << 16).view(np.float32) if operand.dtype.is_bf16() else operand.data
        return data.astype(float)

    def dot(left, right, sums, *_):
        rows, columns, total = numbers(left), numbers(right), sums.data
        for start in range(0, rows.shape[-1], 16):
            total = (total + rows[..., start : start + 16] @ columns[..., start : start + 16, :]).astype(total.dtype)
        return TensorHandle(total, sums.dtype.scalar)

    interpreter_builder.create_dot = dot


def _round_bfloat16_as_a_card():
    """To the nearest, where the interpreter cuts."""
    from triton.runtime import interpreter

    def convert(data, source, target, rounding, others=interpreter._convert_float):
        if not (source.is_fp32() and target.is_bf16()):
            return others(data, source, target, rounding)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    interpreter._convert_float = convert


def open_any_device(name):
    return Interpreter() if name == "interpreter" else open_device(name)


class RandomCheckpoint:
    """Gives the same numbers for the same names. If hollow, its matrices are only shapes. Its states decay slowly."""

    def __init__(self, is_hollow=False):
        self._is_hollow = is_hollow

    def __contains__(self, name):
        return True

    def tensor(self, name, shape):
        return self.stack({name: shape[0]}, shape[1:])

    def weight(self, rows, *row_shape):
        return Weight.of(self.stack(rows, row_shape))

    def stack(self, rows, row_shape):
        name, shape = next(iter(rows)), (sum(rows.values()), *row_shape)
        if row_shape and self._is_hollow:
            return np.broadcast_to(np.float32(0), shape)
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        return (
            noise / row_shape[-1] ** 0.5
            if row_shape
            else 0.1 * noise + np.float32(("norm" in name) - 3 * ("A_log" in name))
        )


def make_pages(config, page_format="float16"):
    """For each group."""

    def make(group):
        noise = np.random.default_rng(0).standard_normal((5, group.num_layers, group.num_kv_heads, group.head_dim))
        means, scales = noise[:3].astype(np.float32) / 2, np.exp(noise[3:] / 3).astype(np.float32)
        turning = rope_frequencies(group)[0], "random", means[2], group.uses_rope
        stats = ChannelStats(means[0], scales[0], means[1], scales[1], *turning)
        return Pages(replace(group.layout, format=page_format), stats)

    return list(map(make, config.groups))


def make_heads(config, pages, device):
    """Of a model with one group."""
    return Heads(
        config.groups[0], pages, pages.layout.block_bytes, device.place, device.num_programs, device.tiles.shared_bytes
    )


def make_tiling(gqa_size, window=None):
    """As on a large card."""
    tiles = QueryTile(16, 1, 132, 2**13), QueryTile(128, SHORT_TOKENS + 1, 17, 2**15)
    return Tiling(gqa_size, *tiles, window)


def small_model(config, device, dtype=torch.float32, page_format="float16", quantization=None):
    """With the weights that the reference backend reads from a RandomCheckpoint."""
    weights = read_weights(RandomCheckpoint(), config, device, dtype, quantization)
    return Model(config, weights, device, make_pages(config, page_format))


def large_model(config, device, dtype):
    def draw(matrix, role):
        return torch.empty(matrix.shape, dtype=dtype, device=device.place).normal_(std=matrix.shape[-1] ** -0.5)

    return Model(config, load_weights(RandomCheckpoint(is_hollow=True), config, draw), device)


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


def make_repacking(sources, kept, targets):
    """For each head: its pages, the rows that stay, and the pages that those fill. The last row fills the rest."""
    sizes = [blocks_for(len(rows)) for rows in kept]
    firsts, ends = np.cumsum([0, *map(len, sources)]) * BLOCK_TOKENS, np.cumsum(sizes)
    rows = [
        first + np.pad(own, (0, -len(own) % BLOCK_TOKENS), "edge") for first, own in zip(firsts, kept, strict=False)
    ]
    filled = [pages[:size] for pages, size in zip(targets, sizes, strict=True)]
    sources, rows, filled = (np.concatenate(each).astype(np.int32) for each in (sources, rows, filled))
    return Repacking(sources, rows.reshape(-1, BLOCK_TOKENS), filled, np.int32([np.stack([ends - sizes, ends], 1)]))
