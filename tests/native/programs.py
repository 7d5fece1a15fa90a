"""Runs a few operations natively, and as the array ops that define them."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.packing import ABSENT, pack
from kvtide.backends.cpu.recorder import Recorder
from kvtide.contract.state import StateLayout
from kvtide.contract.step import States
from kvtide.models.array_ops import ArrayOps
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.operands import Linear
from tests.backends.driver import make_draws

EPSILON, BLOCK_BYTES = 1e-3, 2752  # a block holds a few strips, and is no multiple of any


class Operands:
    """The same random ones for each implementation. Matrices are exact in 16 bits."""

    def __init__(self, packer, dtype="float32"):
        self._random, self.pack, self._dtype = np.random.default_rng(0), packer, dtype

    def vector(self, *shape, low=-1.0, high=1.0):
        return self._random.uniform(low, high, shape).astype(np.float32)

    def matrix(self, *shape, role="linear"):
        return self.packed(self._random.integers(-100, 101, shape) / 256, role)

    def packed(self, numbers, role):
        return self.pack(Weight.of(np.ascontiguousarray(numbers, self._dtype)), role)

    def linear(self, *shape, role="linear", bias=False, scale=1.0):
        return Linear(self.matrix(*shape, role=role), self.vector(*shape[:-1]) if bias else None, scale)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def defined(program, inputs, state_arrays=()):
    """program(ops, operands, x), for one sequence, in float64."""
    spec = SimpleNamespace(groups=(), norm_eps=EPSILON, cache=SimpleNamespace(state_arrays=state_arrays))
    ops = ArrayOps(spec, None, np.arange(len(inputs)), np.float64)
    return program(ops, Operands(lambda weight, role: weight), inputs.astype(np.float64))


class Recorded:
    """A model whose logits for token i are the program's result for row i of the inputs. Its pool starts as NaN."""

    def __init__(self, isa, program, inputs, width, state_arrays=(), *, threads=2, weights="float32", cap=None):
        self.state, self._width = StateLayout(tuple(state_arrays), BLOCK_BYTES), width
        self.pool = np.full((max(8 * self.state.num_blocks, 1), BLOCK_BYTES // 4), np.nan, np.float32)
        self.blocks = np.random.default_rng(2).permutation(8 * self.state.num_blocks).astype(np.int32).reshape(8, -1)
        self.model = _native.Model(isa, threads, self.pool.view(np.uint16), EPSILON)
        quantization, dtype = (weights, "float32") if "float" not in weights else (None, weights)
        ops, exact = Recorder(self.model, EPSILON, self.state), Operands(partial(pack, self.model, None))
        x = ops.embed(exact.packed(inputs, "embedding"), 1)
        y = program(ops, Operands(partial(pack, self.model, quantization), dtype), x)
        ops.head(ops.select(y), exact.packed(np.eye(width), "head"), 1, cap)

    def run(self, *sequences, sources=None, targets=None):
        """Sources and targets count the rows of `blocks`. By default no state is read or written."""
        tokens, none = np.int32([token for sequence in sequences for token in sequence]), np.empty(0, np.int32)
        states = States(self.blocks, np.int32(sources or [-1] * len(sequences)), np.int32(targets or tokens * 0 - 1))
        logits = np.empty((len(tokens), self._width), np.float32)
        step = tokens, tokens, none, np.int32([len(sequence) for sequence in sequences]), none, none
        draws = make_draws(range(len(tokens))).view(np.uint8)
        self.model.run(*step, draws, ABSENT.view(np.uint8), logits.reshape(-1), (), None, None, (), states, None, ())
        return logits


def error(isa, program, inputs, state_arrays=(), **options):
    """Of the worst row, relative to a typical one."""
    expected = defined(program, inputs, state_arrays)
    got = Recorded(isa, program, inputs, expected.shape[1], state_arrays, **options).run(range(len(inputs)))
    return np.sqrt(np.square(got - expected).sum(axis=1).max() / np.square(expected).sum(axis=1).mean())
