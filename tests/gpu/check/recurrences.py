"""The kernels that keep a state, against NumPy."""

from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends.torch.batch import make_batch, pack, pad_batch, unpack
from kvtide.backends.torch.operands import ScanVectors, Strips
from kvtide.contract.state import STRIP_CHANNELS, StateArray, StateLayout
from kvtide.contract.step import States
from kvtide.models.operands import Scan
from tests.gpu.check.rig import make_step, make_tiling

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
CONVOLUTIONS = {"4 taps": (4, 88, "silu"), "2 taps": (2, 20, "identity"), "published size": (4, 6144, "silu")}
# Key heads and their size, then heads and theirs. No odd size is a power of two, or a whole number of strips.
SCANS = {"odd": (2, 12, 4, 20), "published size": (2, 128, 4, 128), "long keys": (1, 256, 2, 64)}
NUM_STATES = 7
# Each sequence's source and its tokens' targets: from zeros with snapshots, in place with a rejected draft, two that
# share a snapshot, and one that keeps nothing.
SEQUENCES = [(-1, [-1, 0, *[-1] * 7, 1]), (2, [2, -1]), (3, [4]), (3, [5, 6]), (-1, [-1])]


def checks(device):
    for dtype in TOLERANCES:
        name = str(dtype).removeprefix("torch.")
        for size, shape in CONVOLUTIONS.items():
            yield f"a convolution in {name}, {size}", partial(check, device, dtype, partial(convolution, *shape))
        for size, shape in SCANS.items():
            for kind, is_delta in {"the delta rule": True, "Mamba-2": False}.items():
                yield f"{kind} in {name}, {size}", partial(check, device, dtype, partial(scan, is_delta, *shape))


def convolution(taps, channels, squash, random, send):
    """The state's array, the width of a token's input, a step in NumPy, and a call of the kernel."""
    weights, bias = random.standard_normal((taps, channels), np.float32), random.standard_normal(channels, np.float32)
    bias = bias if squash == "silu" else None

    def advance(state, x):
        inputs = np.vstack([state[0], x])
        y = (inputs * weights).sum(axis=0)
        return inputs[None, 1:], y if bias is None else (y + bias) / (1 + np.exp(-y - bias))

    def run(kernels, x, *states):
        return kernels.convolve(x, send(weights), send(bias), squash, *states)

    return StateArray(1, taps - 1, channels), channels, advance, run


def scan(is_delta, key_heads, key_dim, heads, value_dim, random, send):
    decay, step_bias, skip = -random.random((3, heads), np.float32)
    step_bias[0], skip, limits = -8, None if is_delta else skip, (0, np.inf) if is_delta else (0.1, 0.9)
    spec = Scan(0, is_delta, key_heads, key_dim, heads, value_dim, decay, step_bias, skip, limits)
    ends = np.cumsum([key_heads * key_dim] * 2 + [heads * value_dim] + [heads] * (1 + is_delta))

    def advance(state, x):
        q, k, v, a, b = np.split(x, ends[:4])
        (q, k), v = np.reshape([q, k], (2, key_heads, -1)).repeat(heads // key_heads, axis=1), v.reshape(heads, -1)
        step = np.logaddexp(0, a + step_bias).clip(*limits)[:, None]
        state, news = state * np.exp(step * decay[:, None])[..., None], step * v
        if is_delta:
            q, k = (each / np.sqrt((each * each).sum(axis=1, keepdims=True) + 1e-6) for each in (q, k))
            q, news = q / key_dim**0.5, (v - np.einsum("hk,hkv->hv", k, state)) / (1 + np.exp(-b[:, None]))
        state = state + k[..., None] * news[:, None]
        return state, (np.einsum("hk,hkv->hv", q, state) + (0 if is_delta else skip[:, None] * v)).ravel()

    def run(kernels, x, *states):
        vectors = ScanVectors(*map(send, (decay, step_bias, skip)))
        return kernels.scan(x[:, : ends[2]], x[:, ends[2] :], spec, vectors, *states)

    return StateArray(heads, key_dim, value_dim), ends[-1], advance, run


def check(device, dtype, make):
    """Then the first sequence goes on from its snapshot, which must give the same bits."""
    random = np.random.default_rng(0)

    def send(array):
        return None if array is None else torch.tensor(array, device=device.place)

    array, width, advance, run = make(random, send)
    layout = StateLayout((StateArray(1, 1, 16), array), 3 * array.strip_bytes + 32)
    blocks = random.permutation(NUM_STATES * layout.num_blocks).reshape(NUM_STATES, -1).astype(np.int32)
    expected = np.full((blocks.size, layout.block_bytes // 4), np.nan, np.float32)

    def write(number, state):
        padded = np.pad(state, [(0, 0), (0, 0), (0, -array.channels % STRIP_CHANNELS)])
        strips = [strip for head in padded for strip in np.split(head, array.strips_per_head, axis=1)]
        for (block, start), strip in zip(layout.places[1], strips, strict=True):
            expected[blocks[number, block], start : start + strip.size] = strip.ravel()

    def submit(x, sequences):
        sources, targets = zip(*sequences, strict=True)
        states = States(blocks, np.array(sources, np.int32), np.concatenate(targets).astype(np.int32))
        step, tilings = make_step(targets, [0] * len(targets), [[0]] * len(targets)), [make_tiling(1)]
        batch = pad_batch(make_batch(step._replace(states=states), tilings), len(x), tilings)
        strips = Strips(pool.view(torch.uint8), layout.block_bytes, send(layout.places[1]))
        return run(device.kernels, x, unpack(send(pack(batch)), batch), strips)[: len(step.tokens)].float().cpu()

    sources = {-1: np.zeros(array), 2: random.standard_normal(array), 3: random.standard_normal(array)}
    for number in (2, 3):
        write(number, sources[number])
    pool, outputs = send(expected), []
    x = send(random.standard_normal((18, width + 3))).to(dtype)[:, 3:]  # some columns of a wider result
    for source, targets in SEQUENCES:
        state = sources[source]
        for target in targets:
            state, y = advance(state, x[len(outputs)].double().cpu().numpy())
            outputs.append(y)
            if target >= 0:
                write(target, state)
    together, tolerance = submit(x, SEQUENCES), TOLERANCES[dtype]
    assert_allclose(together, outputs, rtol=tolerance, atol=tolerance * np.std(outputs), equal_nan=False)
    written = pool.cpu().numpy().copy()
    assert_allclose(written, expected, rtol=1e-4, atol=1e-5)  # and all else is still NaN

    # A CPU's vector units round some functions by an element's place.
    exact = partial(assert_allclose, rtol=tolerance, atol=tolerance) if device.name == "PyTorch" else assert_array_equal
    exact(submit(x[2:10], [(0, [*[-1] * 7, 1])]), together[2:10])
    exact(pool.cpu(), written)
