"""The kernels that read packed weights, against the numbers that `Codes` stand for."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends.torch.operands import Epilogue, ExpertWeights
from kvtide.backends.torch.portable.activations import activate
from kvtide.backends.torch.weights import quantizer
from kvtide.backends.torch.weights.loading import Packer
from kvtide.models.checkpoints import ggml
from kvtide.models.checkpoints.codes import MXFP4, Codes, Scheme
from kvtide.models.checkpoints.stored import Stored
from kvtide.models.checkpoints.weight import Weight
from tests.gpu.check import ABSENT, experts
from tests.gpu.check.dense import ACTIVATIONS, all_tiles, assert_same_bits, half_of, normal

COLUMNS = 600  # two parts, and no whole number of any step, group or span
SCHEMES = {
    **{name: kind.scheme for name, kind in ggml.BY_NAME.items() if kind.decode and name != "MXFP4"},
    "AWQ": Scheme(4, 128, 128, "float16", has_zeros=True),
    "groups of 24": Scheme(3, 24, 24, "float32", has_zeros=True),
    "W8A8": Scheme(8, COLUMNS, COLUMNS, "float32", zero=128),
}
if "ml_dtypes" not in ABSENT:
    SCHEMES |= {"MXFP4": MXFP4, "FP8": Scheme(8, 128, 128, "bfloat16", "e4m3"), **quantizer.SCHEMES}


def checks(device):
    for name, scheme in SCHEMES.items():
        yield f"packed rows, {name}", partial(check_rows, device, scheme)
        yield f"a packed product, {name}", partial(check_product, device, scheme)
    for dtype in experts.TOLERANCES:
        name = str(dtype).removeprefix("torch.")
        yield f"runs of several schemes and orders in {name}", partial(check_runs, device, dtype)
        yield f"packed experts in {name}", partial(check_experts, device, dtype)
    for names in (("Q8_0",), ("Q8_0", "Q4_0")):
        yield f"a packed product with an activation, {' and '.join(names)}", partial(check_activation, device, names)
    yield "a packed product in any batch, from a graph", partial(check_batches, device)


class RandomCodes(Stored):
    """Its weights spread by about one over the root of `columns`."""

    def __init__(self, scheme, num_rows, columns, seed=0):
        self.name, self.scheme, self.num_rows, self.columns = None, scheme, num_rows, columns
        self.row_bytes, random = scheme.row_bytes(columns), np.random.default_rng([seed, num_rows])
        groups, spans = ((num_rows, -(-columns // width)) for width in (scheme.group, scheme.span))
        codes = random.choice(np.flatnonzero(np.isfinite(scheme.table)), (num_rows, columns)).astype(np.uint8)
        least, most = (0, 16) if scheme.group == 16 and scheme.has_offsets else (-128, 128)
        size = 1 / (np.nanstd(scheme.table) * columns**0.5 * (most if scheme.has_factors else 1))
        scales, offsets = (random.uniform(0.5, 1, (2, *spans)) * size).astype(scheme.scale_type)
        self._codes = Codes(
            scheme,
            codes,
            scales,
            random.integers(least, most, groups, np.int8) if scheme.has_factors else None,
            offsets if scheme.has_offsets else None,
            random.integers(most - least, size=groups, dtype=np.uint8)
            if scheme.has_factors * scheme.has_offsets
            else None,
            random.integers(2**scheme.bits, size=groups, dtype=np.uint8) if scheme.has_zeros else None,
        )

    def read(self, rows):
        return self._codes.take(rows)


def random_weight(name, num_rows, columns=COLUMNS, seed=0, is_shuffled=False):
    """`name` is a scheme, its name, or a float type."""
    random = np.random.default_rng(seed)
    if name in ("float16", "float32"):
        return Weight.of((random.standard_normal((num_rows, columns)) / columns**0.5).astype(name))
    weight = Weight.whole(RandomCodes(SCHEMES.get(name, name), num_rows, columns, seed), num_rows)
    return weight.take_columns(random.permutation(columns)) if is_shuffled else weight


def check_rows(device, scheme):
    """No value is changed."""
    weight, tokens = random_weight(scheme, 70), [69, 0, 3, 3, *range(30, 44)]
    table = Packer(device.place, torch.float32)(weight, "embedding")
    found = device.kernels.look_up(table, torch.tensor(tokens, dtype=torch.int32, device=device.place))
    assert_array_equal(found.cpu(), weight.values[tokens])


def check_product(device, scheme):
    """As for the head, whose result is not rounded. So only the order of the sums can differ."""
    dtype, weight = half_of(device), random_weight(scheme, 70)
    x, head = normal(device, dtype, 3, COLUMNS), Packer(device.place, dtype)(weight, "head")
    assert_allclose(device.logits(x, head).cpu(), x.cpu().double() @ _rounded(weight, dtype).T, atol=1e-4)


def check_runs(device, dtype):
    parts = ("Q4_K", 66), ("float16", 3), ("AWQ", 17, COLUMNS, 1, True), ("AWQ", 9, COLUMNS, 2, True)
    weight = Weight.join([random_weight(*part) for part in parts])
    matrix, tolerance = Packer(device.place, dtype)(weight, "linear"), experts.TOLERANCES[dtype]
    tokens, bias = torch.arange(95, dtype=torch.int32, device=device.place), normal(device, dtype, 95)
    assert_array_equal(device.kernels.look_up(matrix, tokens).cpu().double(), _rounded(weight, dtype))
    for count in (2, 130) if device.is_gpu or dtype == torch.float16 else (2,):
        x, output = normal(device, dtype, count, 2 * COLUMNS)[:, COLUMNS:], normal(device, dtype, count, 95)
        expected = output.cpu() + 0.7 * (x.cpu().double() @ _rounded(weight, dtype).T + bias.cpu())
        device.multiply(x, matrix, output, Epilogue(bias, 0.7, True))
        assert_allclose(output.cpu().double(), expected, rtol=tolerance / 4, atol=tolerance / 4)


def check_experts(device, dtype):
    """Each gate has its own order, up has another scheme, and one expert is unlike the rest."""
    spec = replace(experts.PLAIN, expert_bias=True)
    mixture, hidden, width = experts.Mixture(device, dtype, 40, spec), experts.HIDDEN, experts.WIDTH
    gate_ups, downs = [], []
    for at in range(spec.count):
        gate_ups += random_weight("AWQ", width, hidden, at, True), random_weight("Q6_K", width, hidden, at)
        downs.append(random_weight("float32" if at == 1 else "Q4_0", hidden, width, at))
    weights = [Weight.join(parts).regroup(spec.count, -1) for parts in (gate_ups, downs)]
    packed = [Packer(device.place, dtype)(weight, "linear") for weight in weights]
    assert [len(matrix.runs) for matrix in packed] == [2, 2]
    routing, results = device.kernels.route(mixture.logits, mixture.owners, spec), []
    for matrices in (packed, [_rounded(weight, dtype).to(device.place, dtype) for weight in weights]):
        operands = ExpertWeights(*matrices, *mixture.biases, scale=experts.SCALE)
        tile = device.tiles.pick(operands, len(mixture.x), spec)
        results.append(device.kernels.experts(mixture.x, routing, spec, operands, mixture.residual.clone(), tile))
    tolerance = experts.TOLERANCES[dtype]
    assert_allclose(*(each.cpu().double() for each in results), rtol=tolerance, atol=2 * tolerance, equal_nan=False)


def check_batches(device):
    """Of which only the smaller ones are split."""
    dtype = half_of(device)
    x, head = normal(device, dtype, 130, 1100), Packer(device.place, dtype)(random_weight("Q4_K", 40, 1100), "head")
    output = torch.empty((130, 40), device=device.place)
    (replay,) = device.capture([lambda: output.copy_(device.logits(x, head))])
    x.copy_(x.flip(0))
    replay()
    for rows in (slice(129, 130), slice(60, 90)):
        alone = device.logits(x[rows], head)
        assert_same_bits(device, alone, output[rows])
    for tile in all_tiles(device, head):
        assert_same_bits(device, device.kernels.multiply(x, head, torch.empty_like(output), Epilogue(), tile), output)


def check_activation(device, names):
    """One scheme, or the gate's and up's."""
    dtype, spec = half_of(device), ACTIVATIONS["swiglu"]
    weight = Weight.join([random_weight(name, 80 // len(names)) for name in names])
    x, bias = normal(device, dtype, 130, COLUMNS), normal(device, dtype, 80)
    matrix, epilogue = Packer(device.place, dtype)(weight, "swiglu"), Epilogue(bias, activation=spec)
    whole, alone = (
        device.multiply(rows, matrix, torch.empty((len(rows), 40), device=device.place), epilogue)
        for rows in (x, x[-2:])
    )
    assert_allclose(whole.cpu(), activate(x.cpu().double() @ _rounded(weight, dtype).T + bias.cpu(), spec), atol=1e-3)
    assert_same_bits(device, alone, whole[-2:])


def _rounded(weight, dtype):
    return torch.from_numpy(weight.values).to(dtype).double()
