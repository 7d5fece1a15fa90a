"""Multipliers, scaled queries, and layers without RoPE."""

import numpy as np
import pytest

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.packing import ABSENT
from kvtide.contract.layout import BlockLayout
from tests.backends.harness import make_draws, make_step
from tests.native.rig import add_matrix, bare_model, read_rows, run

HEAD_DIM, TOKENS, ANCHORS = 32, 40, 4096
QKV = np.random.default_rng(0).normal(size=(TOKENS, 3 * HEAD_DIM))
FREQUENCIES = np.geomspace(1, 1e-3, HEAD_DIM // 2, dtype=np.float32)


def test_scales_multiply_results_before_the_residual_is_added(isa):
    random = np.random.default_rng(0)
    table, matrix, head = random.normal(size=(3, 40, 40))
    bias = random.normal(size=40).astype(np.float32)
    model = bare_model(isa)
    x = model.embed(add_matrix(model, table), scale=12)
    y = model.linear(x, ABSENT, add_matrix(model, matrix), bias, x, scale=0.22)
    model.head(model.select(y), ABSENT, add_matrix(model, head), scale=1 / 6)
    expected = (12 * table + 0.22 * (12 * table @ matrix.T + bias)) @ head.T / 6
    np.testing.assert_allclose(read_rows(model, range(40), 40), expected, atol=1e-4)


class TwoLayers:
    """One head. Both layers attend to QKV, and the logits are the second's output."""

    def __init__(self, isa, pool_format, frequencies, factor=1.0, uses_rope=(), **options):
        layout, coding = BlockLayout(2, 1, HEAD_DIM, pool_format), None
        if layout.is_quantized:
            profile = np.random.default_rng(1).uniform(0.5, 1.5, (2, 1, 5, HEAD_DIM))
            angles = np.outer(np.arange(ANCHORS) * 256 + 128, frequencies)
            coding = (*layout.bits, np.float32(profile), np.float32(np.hstack([np.cos(angles), np.sin(angles)])))
        self.pool = np.zeros((2, *layout.shape), np.uint16)
        self.model = model = _native.Model(isa, 2, self.pool.reshape(2, -1), 0.0)
        model.add_group(2, 1, 1, HEAD_DIM, frequencies, factor, coding=coding, uses_rope=uses_rope)
        table = add_matrix(model, QKV)
        for layer in range(2):
            mixed = model.attend(model.embed(table), layer, TOKENS, ABSENT, ABSENT, **options)
        model.head(model.select(mixed), ABSENT, add_matrix(model, np.eye(HEAD_DIM)))

    def attend(self, positions):
        outputs = np.empty((TOKENS, HEAD_DIM), np.float32)
        step = make_step([range(TOKENS)], draws=make_draws(range(TOKENS)))
        run(self.model, step._replace(positions=np.int32(positions)), outputs.reshape(-1))
        return outputs

    def quantize_block(self):
        halves = np.random.default_rng(2).normal(size=2 * 2 * 32 * HEAD_DIM).astype(np.float16)
        block = np.empty_like(self.pool[0])
        self.model.quantize_block(halves.view(np.uint16), 640, block.reshape(-1))
        return block


@pytest.mark.parametrize(("pool_format", "tolerance"), [("float16", 0.005), ("int8", 0.08)])
def test_queries_are_scaled_by_a_factor_and_by_their_position(isa, pool_format, tolerance):
    positions = np.arange(TOKENS) * 3
    layers = TwoLayers(isa, pool_format, FREQUENCIES * 0, scale=0.1, position_scaling=(0.5, 12))
    queries, keys, values = np.split(QKV, 3, axis=1)
    growth = 1 + 0.5 * np.log1p(positions // 12)
    weights = np.tril(np.exp(0.1 * growth[:, None] * queries @ keys.T))
    expected = weights @ values / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(layers.attend(positions), expected, atol=tolerance)


@pytest.mark.parametrize("pool_format", ["float16", "int8", "int4"])
def test_a_layer_without_rope_is_one_whose_angles_are_zero(isa, pool_format):
    mixed = TwoLayers(isa, pool_format, FREQUENCIES, 1.3, uses_rope=[True, False])
    turning, still = TwoLayers(isa, pool_format, FREQUENCIES, 1.3), TwoLayers(isa, pool_format, FREQUENCIES * 0)
    positions = np.arange(TOKENS) * 20  # these pass several anchors
    np.testing.assert_array_equal(mixed.attend(positions), still.attend(positions))
    assert (turning.attend(positions) != still.attend(positions)).any()
    for layer, same in enumerate((turning, still)):
        np.testing.assert_array_equal(mixed.pool[:, layer], same.pool[:, layer])
        if pool_format != "float16":
            np.testing.assert_array_equal(mixed.quantize_block()[layer], same.quantize_block()[layer])
