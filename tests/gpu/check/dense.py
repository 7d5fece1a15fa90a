"""The kernels for matrices of floats and for single rows, against torch in float64. And their bits in any batch."""

from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends.torch.operands import Epilogue, Norm
from kvtide.backends.torch.portable.activations import SQUASHES, activate
from kvtide.backends.torch.tiles import TOKEN_COUNTS, Product
from kvtide.models.layers import MlpSpec

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
ACTIVATIONS = {
    "no activation": None,
    **{kind: MlpSpec(0, (), activation=kind) for kind in ("swiglu", "geglu", "relu2")},
    "clamped_swiglu": MlpSpec(0, (), activation="clamped_swiglu", clamp=(1.702, 1.0)),
}


def checks(device):
    for kind, spec in ACTIVATIONS.items():
        yield f"a dense product with {kind}", partial(check_product, device, half_of(device), spec)
    for dtype in TOLERANCES:
        name = str(dtype).removeprefix("torch.")
        yield f"dense products by head in {name}", partial(check_heads, device, dtype)
        yield f"a dense product in any tile and batch, in {name}", partial(check_tiles, device, dtype)
        yield f"norms, sums and gates in {name}", partial(check_rows, device, dtype)
    yield "RoPE's tables", partial(check_turns, device)


def half_of(device):
    """The interpreter has no bfloat16."""
    return torch.bfloat16 if device.is_gpu else torch.float16


def normal(device, dtype, *shape):
    return torch.tensor(np.random.default_rng(shape).standard_normal(shape), dtype=dtype, device=device.place)


def assert_same_bits(device, found, expected):
    """A CPU's BLAS rounds a row by its place, so the plain operations are only close."""
    found, expected = found.cpu().double(), expected.cpu().double()
    is_plain = device.kernels.__name__.endswith("portable")
    assert_allclose(found, expected, rtol=2e-2 * is_plain, atol=1e-3 * is_plain, equal_nan=False)


def all_tiles(device, matrix, experts=None):
    """Without a GPU there is time for one, which differs most from that of a few tokens."""
    tiles = device.tiles.candidates(Product.of(matrix, TOKEN_COUNTS[-1], experts))
    return tiles if device.is_gpu else [max(tiles)]


def check_product(device, dtype, spec):
    """No size is a whole number of tiles. The second input's rows are not aligned, so TMA cannot load them."""
    matrix, bias = normal(device, dtype, 2 * 70, 328) / 18, normal(device, dtype, 2 * 70)
    for start, adds in ((8, True), (3, False)):
        x = normal(device, dtype, 13, 400)[:, start : start + 328]
        sums = x.cpu().double() @ matrix.cpu().double().T + bias.cpu()
        results = 0.7 * (activate(sums, spec) if spec else sums)
        around = normal(device, dtype, 15, 160)
        expected, own = around.cpu().double(), (slice(13), slice(results.shape[1]))
        expected[own] = results + adds * expected[own]
        tile = min(all_tiles(device, matrix), key=lambda tile: (not tile.uses_tma, tile))
        device.kernels.multiply(x, matrix, around[own], Epilogue(bias, 0.7, adds, spec), tile)
        _assert_close(around, expected)


def check_heads(device, dtype):
    x, matrices = normal(device, dtype, 5, 3 * 40), normal(device, dtype, 3, 36, 40) / 6
    expected = torch.einsum("thi,hoi->tho", x.cpu().double().view(5, 3, 40), matrices.cpu().double()).flatten(1)
    _assert_close(device.multiply(x, matrices, x.new_empty(5, 3 * 36), Epilogue()), expected)


def check_tiles(device, dtype):
    """Results stay in float32, which hides no difference. On a GPU the tokens fill more than one band of tiles."""
    count, width, columns = (2100, 272, 1104) if device.is_gpu else (20, 136, 80)
    x, matrix = normal(device, dtype, count, columns), normal(device, dtype, 2 * width, columns) / columns**0.5
    epilogue = Epilogue(normal(device, dtype, 2 * width), 0.7, False, ACTIVATIONS["swiglu"])
    output = partial(torch.full, fill_value=torch.nan, device=device.place)
    whole = device.multiply(x, matrix, output((count, width)), epilogue)
    sums = x.cpu().double() @ matrix.cpu().double().T + epilogue.bias.cpu()
    _assert_close(whole, 0.7 * activate(sums, epilogue.activation))
    for tile in all_tiles(device, matrix):
        assert_same_bits(device, device.kernels.multiply(x, matrix, output((count, width)), epilogue, tile), whole)
    unaligned = torch.cat([x[:, :1], x], dim=1)[:, 1:]
    for rows in (x[-1:], x[-17:], unaligned[-3:]):
        alone = device.multiply(rows, matrix, output((len(rows), width)), epilogue)
        assert_same_bits(device, alone, whole[-len(rows) :])


def check_rows(device, dtype):
    """Inputs are columns of wider results."""
    kernels, size = device.kernels, 1200
    both, gain = normal(device, dtype, 3, 2 * size), normal(device, dtype, size)
    weights, biases = normal(device, torch.float32, 2, size) / 35, normal(device, torch.float32, 2)
    (x, y), gains = both.cpu().double().chunk(2, dim=1), gain.cpu().double()

    def normalized(width):
        runs = x.unflatten(1, (-1, width))
        return (runs / (runs.square().mean(dim=2, keepdim=True) + 0.1).sqrt()).flatten(1) * gains

    cases = [
        (lambda x, _: kernels.normalize(x, Norm(gain, 400, 0.1)), normalized(400)),
        (lambda x, y: kernels.normalize(x, Norm(gain, size, 0.1), y, 0.7), 0.7 * (y + normalized(size))),
        (lambda x, y: kernels.add(x, y, 0.7), 0.7 * (x + y)),
        (lambda x, y: kernels.gate(x, y[:, :1], "sigmoid"), x * y[:, :1].sigmoid()),
        *((partial(kernels.gate, kind=kind), x * SQUASHES[kind](y)) for kind in ("identity", "silu", "gelu")),
        (lambda x, _: kernels.score(x, weights, biases), x @ weights.cpu().double().T + biases.cpu()),
    ]
    for run, expected in cases:
        _assert_close(whole := run(*both.chunk(2, dim=1)), expected)
        assert_same_bits(device, run(*both[2:].chunk(2, dim=1)), whole[2:])


def check_turns(device):
    """Angles are rounded to float32 only within the length that the model was trained on."""
    rope = np.stack([10_000 ** -np.linspace(0, 1, 24), np.linspace(1, 1.2, 24)]).astype(np.float32)
    positions = np.array([0, 1, 99_999, 100_000, 2**31 - 1], np.int32)
    angles = positions[:, None].astype(float) * rope[0]
    angles[:3] = angles[:3].astype(np.float32)
    turn = partial(device.kernels.turns, rope=device.compute.upload(rope), trained_positions=100_000)
    together, alone = (turn(device.compute.upload(positions)[first:]) for first in (0, 3))
    for found, own, function in zip(together, alone, (np.cos, np.sin), strict=True):
        assert_allclose(found.cpu(), function(angles) * rope[1], atol=3e-7)
        assert_array_equal(own.cpu(), found[3:].cpu())


def _assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype] / 2
    assert_allclose(found.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=False)
