"""Convolutions and scans: against the array ops, and with their state in the pool."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.packing import ABSENT, pack
from kvtide.contract.state import STRIP_CHANNELS, StateArray
from kvtide.models.operands import Convolution, Scan
from tests.native.programs import BLOCK_BYTES, Operands, Recorded, defined, error, normal

TOKENS = 70  # more than are staged at once


class Convolving:
    def __init__(self, taps, channels, squash):
        self.arrays, self.squash = [StateArray(1, taps - 1, channels)], squash
        self.inputs, self.width = normal(TOKENS, 32 + channels), channels

    def __call__(self, ops, make, x):
        weights = make.vector(self.arrays[0].rows + 1, self.width)
        bias = make.vector(self.width) if self.squash == "silu" else None
        return ops.convolve(ops.columns(x, 32, 32 + self.width), Convolution(0, weights, bias, self.squash))


class Scanning:
    def __init__(self, is_delta, key_heads, key_dim, heads, value_dim):
        self.arrays, self.sizes = [StateArray(heads, key_dim, value_dim)], (key_heads, key_dim, heads, value_dim)
        self.is_delta, self.width, self.size = is_delta, heads * value_dim, 2 * key_heads * key_dim + heads * value_dim
        self.inputs = normal(TOKENS, self.size + heads * (1 + is_delta))
        self.inputs[5, self.size :], self.inputs[9, self.size :] = 100, -100  # their exponentials are out of range

    def __call__(self, ops, make, x):
        heads = self.sizes[2]
        scan = Scan(0, self.is_delta, *self.sizes, make.vector(heads, low=-0.3, high=0), make.vector(heads))
        if not self.is_delta:
            scan = scan._replace(skip=make.vector(heads), step_limits=(0.2, 1.5))
        return ops.scan(ops.columns(x, 0, self.size), ops.columns(x, self.size, self.inputs.shape[1]), scan)


CASES = {
    "convolution": Convolving(4, 300, "silu"),
    "short_convolution": Convolving(2, 21, "identity"),
    "delta_rule": Scanning(True, 2, 16, 4, 32),
    "odd_delta_rule": Scanning(True, 1, 7, 2, 53),
    "mamba2": Scanning(False, 2, 19, 6, 5),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def record(isa, case, threads=2):
    return Recorded(isa, case, case.inputs, case.width, case.arrays, threads=threads)


def read_state(model, state):
    """[strips, rows, STRIP_CHANNELS]."""
    size = model.state.arrays[0].strip_bytes // 4
    strips = [model.pool[model.blocks[state, block], at : at + size] for block, at in model.state.places[0]]
    return np.reshape(strips, (len(strips), -1, STRIP_CHANNELS))


@each_case
def test_a_recurrence_agrees_with_its_definition(isa, case):
    assert error(isa, case, case.inputs, case.arrays) < 1e-5


@each_case
def test_no_chunks_batch_or_threads_change_a_bit(isa, case):
    alone, model = record(isa, case, threads=1), record(isa, case, threads=5)
    whole = alone.run(range(TOKENS), targets=[-1] * (TOKENS - 1) + [0])
    for start, end in pairwise([0, 1, 2, 4, TOKENS - 1, TOKENS]):
        targets = [-1, 1] + [-1] * (end - start - 1) + [0]
        got = model.run([3, 3], range(start, end), sources=[-1, 0 if start else -1], targets=targets)
        np.testing.assert_array_equal(got[2:], whole[start:end])
    np.testing.assert_array_equal(read_state(model, 0), read_state(alone, 0))


@each_case
def test_state_is_written_after_its_tokens_and_nowhere_else(isa, case):
    model = record(isa, case)
    whole = model.run(range(TOKENS))
    assert np.isnan(model.pool).all()
    model.run(range(3), targets=[-1, -1, 0])
    # The source is an early target, two follow each other, one ends the staged tokens, and the last token has none.
    written = {3: 0, 10: 1, 11: 2, 66: 3}
    got = model.run(range(3, TOKENS), sources=[0], targets=[written.get(token, -1) for token in range(3, TOKENS)])
    np.testing.assert_array_equal(got, whole[3:])
    strips = np.array([read_state(model, state) for state in range(4)])
    assert np.isfinite(strips).all()
    assert np.isfinite(model.pool).sum() == strips.size
    heads, _, channels = case.arrays[0]
    assert not strips.reshape(4, heads, -1, *strips.shape[2:])[:, :, -1, :, (channels - 1) % STRIP_CHANNELS + 1 :].any()

    before, resumed = model.pool.copy(), [*written.items(), (10, 1)]  # two sequences share a source
    got = model.run(*([token + 1] for token, _ in resumed), sources=[state for _, state in resumed])
    np.testing.assert_array_equal(got, whole[[token + 1 for token, _ in resumed]])
    np.testing.assert_array_equal(model.pool, before)


def test_a_convolution_of_one_tap_has_no_state():
    case = Convolving(1, 21, "silu")
    model = Recorded("portable", case, case.inputs, case.width, case.arrays)
    np.testing.assert_allclose(model.run(range(9)), defined(case, case.inputs[:9], case.arrays), atol=1e-6)


def test_decaying_state_skips_the_subnormal_numbers(isa):
    def fading(ops, make, x):
        scan = Scan(0, False, 1, 1, 1, 1, np.float32([-1]), np.float32([0]), step_limits=(4, 4))
        return ops.scan(ops.columns(x, 0, 3), ops.columns(x, 0, 1), scan)

    model = Recorded(isa, fading, np.float32([[1, 1, 1], [1, 0, 0]]), 1, [StateArray(1, 1, 1)], threads=1)
    model.run([0] + [1] * 23, targets=[-1] * 22 + [0, 1])
    # 4 exp(-4 * 22) is the last that is normal.
    assert [read_state(model, state)[0, 0, 0] for state in (0, 1)] == [pytest.approx(4 * np.exp(-88), 1e-4, 0), 0]
    assert np.float32(1e-38) / 16 > 0, "the thread must get its own arithmetic back"


def test_recurrences_that_do_not_fit_are_refused():
    model = _native.Model("portable", 1, np.zeros((1, BLOCK_BYTES // 2), np.uint16), 0.0)
    x = model.embed(Operands(partial(pack, model, None)).matrix(4, 8, role="embedding"))
    rates, two, last = model.columns(x, 0, 2), np.ones(2, np.float32), BLOCK_BYTES // 4 - 2 * STRIP_CHANNELS
    convolution = {"x": x, "places": np.int32([[0, last]]), "weights": normal(3, 8), "bias": ABSENT, "squash": 0}
    scan = {"qkv": x, "rates": rates, "places": np.int32([[0, 0], [0, last]]), "is_delta": False, "sizes": (1, 2, 2, 2)}
    scan |= {"decay": two, "step_bias": two, "skip": two, "step_limits": (0, np.inf)}
    model.convolve(**convolution)
    model.scan(**scan)
    for cause, change in [
        ("every token", {"x": model.select(x)}),
        ("taps", {"weights": ABSENT}),
        ("taps", {"weights": normal(65, 8)}),
        ("wrong length", {"weights": normal(3, 9)}),
        ("wrong length", {"bias": two}),
        ("no such squash", {"squash": -1}),
        ("needs a place", {"places": scan["places"]}),
        ("within a block", {"places": np.int32([[0, last + 1]])}),
        ("within a block", {"places": np.int32([[0, -1]])}),
        ("within a block", {"places": np.int32([[-1, 0]])}),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.convolve(**convolution | change)
    for cause, change in [
        ("empty or too large", {"sizes": (0, 2, 2, 2)}),
        ("empty or too large", {"sizes": (1, 2**31 - 1, 2, 2)}),
        ("a multiple", {"sizes": (2, 1, 1, 4)}),
        ("keys and values", {"sizes": (1, 2, 2, 3)}),
        ("keys and values", {"qkv": model.select(x)}),
        ("rates", {"is_delta": True}),
        ("rates", {"rates": model.select(rates)}),
        ("in order", {"step_limits": (1, np.nan)}),
        ("needs decays", {"decay": ABSENT}),
        ("needs decays", {"step_bias": ABSENT}),
        ("wrong length", {"skip": two[:1]}),
        ("needs a place", {"places": convolution["places"]}),
        ("within a block", {"places": np.int32([[0, 0], [0, last + 1]])}),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.scan(**scan | change)


@pytest.mark.parametrize("width", [0, -1])
def test_a_step_must_name_the_whole_state(width):
    model = record("portable", CASES["delta_rule"])
    model.blocks = model.blocks[:, :width].copy()
    with pytest.raises(ValueError, match="all blocks of the recurrent state"):
        model.run([0])
