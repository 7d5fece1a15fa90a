"""A file's quantized weights against `Codes.floats`."""

import numpy as np
import pytest

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.packing import ABSENT, pack, packed_bytes
from kvtide.backends.cpu.repacking import native_scheme, panel_scheme
from kvtide.models.checkpoints import ggml
from kvtide.models.checkpoints.codes import Codes, Scheme
from kvtide.models.checkpoints.stored import Stored
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.layers import ExpertsSpec, MlpSpec
from kvtide.models.operands import Experts, Linear, Mlp
from kvtide.support.errors import KvtideError
from tests.native.programs import Recorded, defined, normal
from tests.native.rig import add_matrix, bare_model, read_rows

GGUF = {kind.name: kind.scheme for kind in ggml.TYPES.values() if isinstance(kind.scheme, Scheme)}
WIDTH = 340  # a stretch, two groups, and a short group
SCHEMES = GGUF | {
    "awq": Scheme(4, 128, 128, "float16", has_zeros=True),
    "2 bits in 16": Scheme(2, 16, 16, "float16", zero=2),
    "3 bits in 48": Scheme(3, 48, 48, "bfloat16", has_zeros=True),
    "4 bits in a row": Scheme(4, WIDTH, WIDTH, "float32", zero=8),
    "6 bits with a low zero": Scheme(6, 64, 64, "float32", zero=1),
    "7 bits": Scheme(7, 32, 64, "float16", has_zeros=True, has_offsets=True),
    "8 bits in 16": Scheme(8, 16, 16, "bfloat16", zero=128),
    "8 bits with zeros": Scheme(8, 32, 32, "float16", has_zeros=True),
    "8 bits in a row": Scheme(8, WIDTH, WIDTH, "bfloat16", zero=128),
    "groups that no panel has": Scheme(4, 20, 20, "float16", zero=8),
    "fp8 in blocks": Scheme(8, 128, 128, "float32", "e4m3"),
    "fp8 in rows": Scheme(8, WIDTH, WIDTH, "bfloat16", "e4m3"),
}


class InMemory(Stored):
    column_order = None

    def __init__(self, codes, order=None, name=None):
        self._codes, self.scheme, self.column_order, self.name = codes, codes.scheme, order, name
        self.num_rows, self.columns = codes.codes.shape
        self.row_bytes = self.scheme.row_bytes(self.columns)

    def read(self, rows):
        return self._codes.take(rows)


def random_codes(scheme, rows, columns, seed=0):
    random, top = np.random.default_rng(seed), 2**scheme.bits
    groups, spans = (rows, -(-columns // scheme.group)), (rows, -(-columns // scheme.span))
    codes = random.integers(0, top, (rows, columns), np.uint8)
    if scheme.levels == "e4m3":
        codes[codes & 127 == 127] = 1  # they are NaN
    low, high = (0, 16) if scheme.bits == 2 else (-128, 128)
    size = 1 / (1 + np.nanmax(scheme.table)) / (high / 2 if scheme.has_factors else 1) / 4
    signs = 1 if scheme.scale_type == "float8_e8m0fnu" else random.choice([-1, 1], spans)
    scales, offsets = (random.uniform(0.2, 1, (2, *spans)) * signs * size).astype(scheme.scale_type)
    return Codes(
        scheme,
        codes,
        scales,
        random.integers(low, high, groups, np.int8) if scheme.has_factors else None,
        offsets if scheme.has_offsets else None,
        random.integers(0, high - low, groups, np.uint8) if scheme.has_factors and scheme.has_offsets else None,
        random.integers(0, top, groups, np.uint8) if scheme.has_zeros else None,
    )


def as_weight(codes, order=None, name=None):
    return Weight.whole(InMemory(codes, order, name), len(codes.codes))


def random_weight(name, rows, columns, seed=0, ordered=False):
    if name == "float16":
        return Weight.of((normal(rows, columns) / 8).astype(np.float16))
    order = np.random.default_rng(seed).permutation(columns) if ordered else None
    return as_weight(random_codes(SCHEMES[name], rows, columns, seed), order)


def products(isa, inputs, weights):
    """A function from tokens to the products of their inputs with each matrix."""
    model = bare_model(isa)
    x = model.embed(add_matrix(model, inputs))
    y = model.join([model.linear(x, ABSENT, pack(model, None, weight, "linear"), ABSENT, -1) for weight in weights])
    width = sum(weight.shape[0] for weight in weights)
    model.head(model.select(y), ABSENT, add_matrix(model, np.eye(width)))
    return lambda tokens: read_rows(model, tokens, width)


def test_a_row_that_is_looked_up_has_the_bits_of_the_file(isa):
    for at, name in enumerate(SCHEMES):
        weight, model = random_weight(name, 37, WIDTH, ordered=at % 3 == 0), bare_model(isa, threads=1)
        rows = model.select(model.embed(pack(model, None, weight, "embedding")))
        model.head(rows, ABSENT, add_matrix(model, np.eye(WIDTH)))
        np.testing.assert_array_equal(read_rows(model, [13, 36], WIDTH), weight.values[[13, 36]], name)


def test_products_are_as_close_as_with_inputs_of_8_bits_in_groups_of_32_and_equal_in_any_batch(isa):
    inputs = normal(70, WIDTH) * np.float32([1e-6, 1, 1, 1e6, 1] * 14)[:, None]
    inputs[1::2, 70] *= 100
    grouped = np.pad(inputs, ((0, 0), (0, -WIDTH % 32))).reshape(len(inputs), -1, 32)
    steps = np.abs(grouped).max(axis=2, keepdims=True) / 127
    rounded = ((grouped / steps).round() * steps).reshape(len(inputs), -1)[:, :WIDTH]
    weights = [random_weight(name, 9, WIDTH) for name in SCHEMES]
    multiply = products(isa, inputs, weights)
    got, sizes = multiply(range(len(inputs))), np.linalg.norm(inputs, axis=1, keepdims=True)
    for name, weight, own in zip(SCHEMES, weights, np.split(got, len(weights), axis=1), strict=True):
        exact = inputs.astype(float) @ weight.values.T
        allowed = 1e-3 if "fp8" in name else 1.1
        assert np.linalg.norm((own - exact) / sizes) < allowed * np.linalg.norm(
            (rounded @ weight.values.T - exact) / sizes
        ), name
    for tokens in ([5], [68], [3, 4], [0, 1, 2], range(9, 16)):
        np.testing.assert_array_equal(multiply(tokens), got[list(tokens)])


def test_few_rows_have_the_same_bits_through_any_number_of_panels(isa):
    multiply = products(isa, normal(3, 64), [random_weight("Q4_K", rows, 64) for rows in (1, 70, 290)])
    for tokens in ([1], [0, 2]):
        np.testing.assert_array_equal(multiply(tokens), multiply(range(3))[tokens])


def test_the_largest_codes_and_inputs_neither_saturate_nor_wrap(isa):
    patterns = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0]])
    signs = np.tile(np.concatenate([patterns, -patterns]), 16)
    weights = []
    for scheme in SCHEMES.values():
        codes = random_codes(scheme, *signs.shape)
        codes.codes[:] = np.where(signs > 0, np.nanargmax(scheme.table), np.nanargmin(scheme.table))
        weights.append(as_weight(codes))
    got, values = products(isa, signs, weights)(range(len(signs))), Weight.join(weights).values
    assert (np.abs(got - signs @ values.T) <= 0.01 * np.abs(signs) @ np.abs(values.T) + 1e-6).all()


def test_a_row_of_zeros_gives_zeros_and_a_nan_or_infinity_is_not_lost(isa):
    inputs = np.zeros((3, 96), np.float32)
    inputs[1:, 70] = np.nan, np.inf
    for name in ("Q4_0", "Q8_0", "Q4_K"):
        got = products(isa, inputs, [random_weight(name, 8, 96)])(range(3))
        assert not got[0].any()
        assert not np.isfinite(got[1:]).any()


def joined(names, rows, columns, seed=0):
    """A name that ends in * has a column order."""
    parts = zip(names, np.array_split(range(rows), len(names)), strict=True)
    return Weight.join(
        [
            random_weight(name.rstrip("*"), len(own), columns, seed + at, name.endswith("*"))
            for at, (name, own) in enumerate(parts)
        ]
    )


RUNS = [["Q4_K"], ["fp8 in blocks*"], ["Q4_0", "Q6_K"], ["awq*", "float16", "Q8_0*"]]


def check(isa, program, inputs):
    together = Recorded(isa, program, inputs, inputs.shape[1], threads=3).run(range(len(inputs)))
    expected = defined(program, inputs)
    assert np.linalg.norm(together - expected) < 0.03 * np.linalg.norm(expected)
    alone = Recorded(isa, program, inputs, inputs.shape[1], threads=1)
    np.testing.assert_array_equal(np.concatenate([alone.run([row]) for row in (0, 4)]), together[[0, 4]])


@pytest.mark.parametrize("names", RUNS, ids=" ".join)
def test_an_mlp_may_have_any_runs_of_schemes_and_column_orders(isa, names):
    def program(ops, operands, x):
        gate_up = Linear(operands.pack(joined(names, 100, 72), "swiglu"), operands.vector(100))
        down = Linear(operands.pack(joined(names, 72, 50), "linear"), operands.vector(72), 2.0)
        return ops.mlp(ops.norm(x, operands.vector(72)), Mlp(MlpSpec(50, ()), gate_up, down), x)

    check(isa, program, normal(5, 72))


@pytest.mark.parametrize(
    "schemes", [[["Q4_K"]] * 3, [["Q4_0"], ["Q5_0"], ["Q4_0"]], RUNS[1:]], ids=["alike", "unlike", "parts"]
)
def test_each_expert_may_have_its_own_schemes_and_column_orders(isa, schemes):
    def stacked(rows, columns):
        return Weight.join([joined(own, rows, columns, 9 * at) for at, own in enumerate(schemes)]).regroup(3, rows)

    def program(ops, operands, x):
        experts = Experts(
            ExpertsSpec(count=3, top_k=2, size=40, renormalize=True, spellings=()),
            Linear(operands.pack(random_weight("Q8_0", 3, 72), "exact")),
            Linear(operands.pack(stacked(80, 72), "swiglu"), operands.vector(3, 80)),
            Linear(operands.pack(stacked(72, 40), "linear")),
        )
        normed = ops.norm(x, operands.vector(72))
        return ops.experts(normed, normed, experts, None)

    check(isa, program, normal(5, 72))


def test_slices_add_up_to_the_whole_matrix(monkeypatch):
    def program(ops, operands, x):
        gate_up = Linear(operands.pack(random_weight("Q5_K", 200, 72), "swiglu"))
        return ops.mlp(
            x, Mlp(MlpSpec(100, ()), gate_up, Linear(operands.pack(random_weight("MXFP4", 72, 100), "linear"))), None
        )

    def run():
        return Recorded(_native.supported_isas()[0], program, normal(3, 72), 72).run(range(3))

    whole = run()
    monkeypatch.setattr("kvtide.models.checkpoints.weight._SLICE_WEIGHTS", 1)
    np.testing.assert_array_equal(run(), whole)


@pytest.mark.parametrize("name", GGUF)
def test_panels_are_at_most_4_percent_larger_than_the_file(name):
    model, kind, weight = bare_model(_native.supported_isas()[0]), ggml.BY_NAME[name], random_weight(name, 32, 512)
    pack(model, None, weight, "linear")
    assert model.weight_bytes() <= min(1.04 * 32 * 512 / kind.block * kind.block_bytes, packed_bytes(weight, "linear"))


def test_an_fp8_weight_that_is_nan_is_refused():
    codes = random_codes(SCHEMES["fp8 in blocks"], 4, 40)
    codes.codes[2, 33] = 255
    with pytest.raises(KvtideError, match="weights that are NaN"):
        pack(bare_model(), None, as_weight(codes), "linear")


def test_bad_codes_are_refused():
    model, none = bare_model(), np.empty(0, np.int32)
    q4, q2 = (native_scheme(panel_scheme(GGUF[name], 512)) for name in ("Q4_0", "Q2_K"))
    waiting, plain = model.add_codes(q4, 32, 32, False, none), add_matrix(model, np.ones((2, 32)))
    gated, narrow = add_matrix(model, np.ones((2, 32)), gated=True), add_matrix(model, np.ones((2, 8)))

    def add(at, value, scheme=q4):
        return lambda: model.add_codes((*scheme[:at], value, *scheme[at + 1 :]), 32, 32, False, none)

    def pack_row(scheme, sizes, target=32 * 18):
        arrays = tuple(np.full(size, 16, np.uint8) for size in sizes)
        return lambda: model.pack_codes(scheme, 32, False, arrays, np.empty(target, np.uint8))

    for message, call in [
        ("from 2 to 6 bits", add(0, 7)),
        ("power of two", add(1, 48)),
        ("power of two", add(1, 512)),
        ("no such levels", add(2, 4)),
        ("no such levels or scales", add(3, -1)),
        ("do not fit the bits", add(2, 3)),
        ("only integers", add(2, 1)),
        ("one of the codes", add(4, 16)),
        ("form pairs", add(8, True)),
        ("empty or too large", lambda: model.add_codes(q4, 0, 32, False, none)),
        ("each input once", lambda: model.add_codes(q4, 1, 2, False, np.int32([0, 0]))),
        ("each input once", lambda: model.add_codes(q4, 1, 2, False, np.int32([0, 2]))),
        ("each input once", lambda: model.add_codes(q4, 1, 2, False, np.int32([0]))),
        ("do not fit their scheme", pack_row(q4, (32, 1, 0, 0, 0, 0))),
        ("do not fit their scheme", pack_row(q2, (32, 2, 2, 2, 1, 0))),
        ("from 0 to 15", pack_row(q2, (32, 2, 2, 2, 2, 0))),
        ("do not fit their target", pack_row(q4, (32, 2, 0, 0, 0, 0), 18)),
        ("not been placed", lambda: model.embed(waiting)),
        ("not been placed", lambda: model.embed(model.join_matrices([plain, waiting], False))),
        ("do not fit the matrix", lambda: model.place_codes(waiting, np.zeros(18, np.uint8))),
        ("only a matrix of codes", lambda: model.place_codes(plain, np.zeros(18, np.uint8))),
        ("nothing to join", lambda: model.join_matrices([], False)),
        ("no such matrix", lambda: model.join_matrices([99], False)),
        ("plain matrices", lambda: model.join_matrices([plain, gated], False)),
        ("of the same inputs", lambda: model.join_matrices([plain, narrow], False)),
        ("or have parts", lambda: model.embed(model.join_matrices([plain, plain], False))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
