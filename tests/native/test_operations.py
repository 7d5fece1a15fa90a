"""The operations on rows, against the array ops."""

from functools import partial

import numpy as np
import pytest

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.packing import ABSENT, pack
from kvtide.models.layers import MlpSpec
from kvtide.models.operands import Mlp
from tests.native.programs import Operands, Recorded, error, normal

WIDTH = 140  # no whole number of groups


def norms(ops, make, x):
    x = ops.norm(ops.norm(x, make.vector(WIDTH)), make.vector(WIDTH), eps=0.5)
    runs = [ops.norm(x, make.vector(WIDTH), width) for width in (1, 7, 35, WIDTH)]
    return ops.join([*runs, ops.norm(ops.columns(x, 0, 128), make.vector(128), 64)])


def columns(ops, make, x):
    """Views, copies, and a view of a view, as every kind of input."""
    view, tail, odd = ops.columns(x, 32, 96), ops.columns(x, 96, WIDTH), ops.columns(x, 5, 69)
    inner = ops.columns(view, 32, 64)
    normalized = ops.linear(ops.norm(view, make.vector(64)), make.linear(44, 64), residual=tail)
    return ops.join([normalized, ops.add(view, odd, 0.3), ops.linear(inner, make.linear(3, 32)), inner, tail])


def outliving_view(ops, make, x):
    view = ops.columns(ops.add(x, x), 64, 128)
    for _ in range(3):  # these would take its memory
        x = ops.linear(x, make.linear(WIDTH, WIDTH, scale=0.3))
    return ops.join([x, view])


def gates(ops, make, x):
    by, one = ops.linear(x, make.linear(WIDTH, WIDTH, scale=9)), ops.columns(x, 3, 4)
    return ops.join([ops.gate(x, y, squash) for squash in ("identity", "sigmoid", "silu", "gelu") for y in (by, one)])


def by_head(ops, make, x):
    x = ops.linear_by_head(x, make.matrix(4, 32, 35, role="exact"))
    x = ops.linear_by_head(ops.columns(x, 32, 128), make.matrix(3, 64, 32, role="exact"))
    return ops.linear_by_head(x, make.matrix(6, 5, 32, role="exact"))


def mlp(activation, clamp, ops, make, x):
    up = make.linear(40 if activation == "relu2" else 80, WIDTH, role=activation, bias=True, scale=0.9)
    both = Mlp(MlpSpec(40, (), activation=activation, clamp=clamp), up, make.linear(WIDTH, 40, bias=True, scale=0.5))
    return ops.mlp(ops.norm(x, make.vector(WIDTH)), both, x if clamp else None)


MLPS = {
    name: partial(mlp, name, (1.7, 1.5) if name == "clamped_swiglu" else None)
    for name in ("swiglu", "geglu", "clamped_swiglu", "relu2")
}
PROGRAMS = {program.__name__: program for program in (norms, columns, outliving_view, gates, by_head)} | MLPS


def everything(ops, make, x):
    return ops.join([ops.columns(program(ops, make, x), 0, 30) for program in PROGRAMS.values()])


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_operation_agrees_with_its_definition(isa, name):
    assert error(isa, PROGRAMS[name], normal(5, WIDTH)) < 1e-5


@pytest.mark.parametrize("name", MLPS)
def test_a_quantized_mlp_has_its_activation(name):
    assert error(_native.supported_isas()[0], MLPS[name], normal(5, WIDTH), weights="int8") < 0.05


def test_exact_matrices_are_never_quantized():
    assert error(_native.supported_isas()[0], by_head, normal(5, WIDTH), weights="int4") < 1e-5


def test_a_row_gets_the_same_bits_in_any_batch_beside_any_row(isa):
    inputs = normal(70, WIDTH)  # enough for several tasks
    inputs[::9] = np.nan
    model = Recorded(isa, everything, inputs, 30 * len(PROGRAMS), threads=3)
    whole = model.run(range(70))
    assert np.isnan(whole).any(axis=1).tolist() == np.isnan(inputs[:, 0]).tolist()
    for rows in ([7], [69, 1]):
        np.testing.assert_array_equal(model.run(rows), whole[rows])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_table_is_read_where_it_lies(isa, dtype):
    table = np.float32(np.random.default_rng(0).integers(-100, 101, (9, 37)) / 256)
    model = Recorded(isa, lambda ops, make, x: ops.embed(make.packed(table, "embedding"), 3), table, 37, weights=dtype)
    np.testing.assert_array_equal(model.run([8, 0, 3]), 3 * table[[8, 0, 3]])


def test_logits_are_capped(isa):
    inputs = np.float32([[0, 1e-3, -2, 40, -1e4, 1e30], [np.nan] * 6])
    got = Recorded(isa, lambda ops, make, x: x, inputs, 6, cap=30).run([0, 1])
    np.testing.assert_allclose(got, 30 * np.tanh(inputs / 30), atol=2e-5)


def test_operations_that_do_not_fit_are_refused():
    model = _native.Model("portable", 1, np.zeros((1, 2), np.uint16), 0.0)
    make = Operands(partial(pack, model, None))
    table, square, gated = make.matrix(4, 8, role="embedding"), make.matrix(8, 8), make.matrix(8, 8, role="geglu")
    x, ones = model.embed(table), np.ones(8, np.float32)
    half, drawn, wide = model.columns(x, 0, 4), model.select(x), model.join([x] * 2**10)

    def linear(matrix, activation, residual=-1):
        return model.linear(x, ABSENT, matrix, ABSENT, residual, activation=activation)

    for cause, mistake in [
        ("cannot be multiplied", lambda: linear(table, (0, 0, 0))),
        ("must hold floats", lambda: model.add_table(np.ones((2, 8), np.uint8), 3)),
        ("whole, aligned", lambda: model.add_table(np.ones((2, 6), np.uint8), 2)),
        ("empty", lambda: model.add_table(np.ones((0, 8), np.uint8), 2)),
        ("no such activation", lambda: linear(square, (6, 0, 0))),
        ("gated activation", lambda: linear(square, (1, 0, 0))),
        ("gated activation", lambda: linear(gated, (4, 0, 0))),
        ("must be finite", lambda: linear(gated, (3, np.nan, 1))),
        ("must be positive", lambda: linear(gated, (3, 1, 0))),
        ("no residual", lambda: linear(gated, (1, 0, 0), half)),
        ("must be positive", lambda: model.head(drawn, ABSENT, square, cap=0)),
        ("fill the row", lambda: model.norm(x, ones, 3, 0)),
        ("fill the row", lambda: model.norm(x, ones, 0, 0)),
        ("not negative", lambda: model.norm(x, ones, 4, -1)),
        ("needs a gain", lambda: model.norm(x, ABSENT, 4, 0)),
        ("wrong length", lambda: model.norm(x, ones[:4], 4, 0)),
        ("needs a head", lambda: model.linear_by_head(x, [])),
        ("not as wide", lambda: model.linear_by_head(x, [square] * 2)),
        ("one shape", lambda: model.linear_by_head(x, [make.matrix(2, 4), make.matrix(3, 4)])),
        ("plain matrices", lambda: model.linear_by_head(x, [gated])),
        ("too wide", lambda: model.linear_by_head(wide, [make.matrix(4096, 1)] * 2**13)),
        ("within the row", lambda: model.columns(x, -1, 4)),
        ("within the row", lambda: model.columns(x, 4, 4)),
        ("within the row", lambda: model.columns(x, 0, 32)),
        ("nothing to join", lambda: model.join([])),
        ("no such value", lambda: model.join([x, 10**6])),
        ("same rows", lambda: model.join([x, drawn])),
        ("too wide", lambda: model.join([wide] * 2**12)),
        ("one shape", lambda: model.add(x, half, 1)),
        ("one shape", lambda: model.add(x, drawn, 1)),
        ("must be finite", lambda: model.add(x, x, np.inf)),
        ("one column", lambda: model.gate(x, half, 0)),
        ("one column", lambda: model.gate(x, model.columns(drawn, 0, 1), 0)),
        ("no such squash", lambda: model.gate(x, x, 4)),
    ]:
        with pytest.raises(ValueError, match=cause):
            mistake()
