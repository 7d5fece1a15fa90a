"""The sampler against the reference one."""

from functools import partial
from unittest.mock import patch

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends import reference_sampling
from kvtide.backends.torch import sampling
from kvtide.contract.step import DRAW, EDIT, Masks, Step
from tests.gpu.check.rig import LLAMA_8B

VOCABULARY = 9001  # several tiles, of which the last is not full
OPTIONS = {
    "forced": [-1] * 7 + [7],
    "num_logprobs": [-1, 0, 2, 5],
    "num_edits": [0, 1, 3],
    "top_k": [0, 0, 1, 40, 3000, 2**31 - 1],
    "top_p": [1, 0.9, 0.3, 0],
    "min_p": [0, 0, 0.05],
    "temperature": [0, 0.7, 0.7, 1.5],
}


def checks(device):
    count = 200 if device.is_gpu else 12
    yield "sampling with every option", partial(check_options, device, count, VOCABULARY)
    yield "sampling from extreme logits", partial(check_extremes, device)
    yield "sampling in any batch", partial(check_any_batch, device, count // 4, VOCABULARY)
    if device.is_gpu:
        yield "sampling from a large vocabulary", partial(check_options, device, count, LLAMA_8B.vocab_size)
        yield (
            "sampling from a large vocabulary in any batch",
            partial(check_any_batch, device, 300, LLAMA_8B.vocab_size),
        )


def step_of(draws, edits=(), masks=None):
    return Step(*[None] * 6, draws, np.array(list(edits), EDIT), masks=masks)


def random_case(count, vocabulary, seed=0):
    """Every other row has many ties. Each edits its likeliest tokens, and every third has a mask."""
    random = np.random.default_rng(seed)
    logits, draws = 3 * random.standard_normal((count, vocabulary), np.float32), np.zeros(count, DRAW)
    logits[::2] = np.round(2 * logits[::2]) / 2
    for name, choices in OPTIONS.items():
        draws[name] = random.permutation(np.resize(choices, count))
    draws["uniform"] = random.random(count, np.float32)
    edits = [
        (token, 2, random.choice([0, 3, -np.inf]))
        for row, num_edits in zip(logits, draws["num_edits"], strict=True)
        for token in np.argpartition(-row, 3)[:num_edits]
    ]
    masked = np.arange(0, count, 3, np.int32)
    allowed = random.integers(-(2**31), 2**31, (len(masked), -(-vocabulary // 32)), np.int32)
    return logits, step_of(draws, edits, Masks(masked, allowed))


def sample(device, logits, step, rows_at_once=512):
    outputs = []

    def work():
        drawn = sampling.sample(device.compute.upload(logits), range(logits.shape[1]), step, device)
        outputs.extend(map(device.download, drawn[:2]))

    chunks = patch.object(sampling, "CHUNK_LOGITS", rows_at_once * logits.shape[1])
    with chunks, patch.object(device, "logits", lambda hidden, head: hidden.clone()), np.errstate(all="ignore"):
        device.compute.submit(work)
        device.compute.record().synchronize()
    return [each.numpy() for each in outputs]


def compare(device, logits, step):
    """A random number within rounding of the border between two tokens may choose either."""
    (tokens, logprobs), draws = sample(device, logits, step), step.draws
    asked, ends = np.arange(tokens.shape[1]) <= draws["num_logprobs"][:, None], []
    for nudge in (-1e-6, 1e-6):
        nudged = draws.copy()
        nudged["uniform"] = (draws["uniform"] + nudge).clip(0, 1 - 2**-24)
        ends.append(reference_sampling.sample(logits, nudged, step.edits, step.masks).tokens)
    assert_array_equal(tokens[:, 0], tokens[:, 0].clip(*ends))
    reported = draws.copy()
    reported["forced"] = tokens[:, 0]
    expected = reference_sampling.sample(logits, reported, step.edits, step.masks)
    assert_array_equal(tokens[:, 1:], expected.top_tokens)
    assert_allclose(logprobs[asked], np.column_stack([expected.logprobs, expected.top_logprobs])[asked], 1e-6, 1e-5)


def check_options(device, count, vocabulary):
    compare(device, *random_case(count, vocabulary))


def check_extremes(device):
    def row(likeliest, rest=-np.inf):
        logits = np.full(VOCABULARY, rest, np.float32)
        logits[list(likeliest)] = list(likeliest.values())
        return logits

    last, beside_one = VOCABULARY - 1, np.nextafter(np.float32(1), 2)
    cases = [
        (row({}, 0), {"top_k": 3, "top_p": 0.1, "min_p": 1}),
        (row({}), {"top_p": 0.5}),
        (row({9: -0.0, 4105: 0, last: 0}, -1), {"top_k": 2, "num_logprobs": 5}),  # two of them share a lane
        (row({5: 1, 6: beside_one, 7: 1}, -9), {"top_k": 1, "uniform": 0}),
        (row({5: 1e38, 6: -1e38, 7: 1e38}), {"top_k": 5, "top_p": 0.9}),
        (row({5: 100, 8000: 100.5}, 99), {"temperature": 1e-45, "top_p": 0.9}),
        (row({5: 100}, -200), {"temperature": 1e6, "top_p": 0.99}),
        (row({5: 2, 8000: 1}, 0), {"top_k": 2, "uniform": 1 - 2**-24}),
        (row({5: 2, 8000: 1}, 0), {"num_edits": 2, "top_p": 0.5}),
    ]
    draws = np.zeros(len(cases), DRAW)
    for at, (_, fields) in enumerate(cases):
        for name, value in ({"forced": -1, "top_p": 1, "temperature": 1, "uniform": 0.7} | fields).items():
            draws[name][at] = value
    logits, step = np.stack([row for row, _ in cases]), step_of(draws, [(5, 1e-45, -np.inf), (8000, 1e-45, 0)])
    with np.errstate(all="ignore"):
        compare(device, logits, step)
    tokens, _ = sample(device, np.full_like(logits[:3], np.nan), step_of(draws[:3]))
    assert tokens.min() >= 0 and tokens.max() < VOCABULARY


def check_any_batch(device, count, vocabulary):
    logits, step = random_case(count, vocabulary, seed=1)
    for together, alone in zip(sample(device, logits, step), sample(device, logits, step, 1), strict=True):
        assert_array_equal(together.view(np.int32), alone.view(np.int32))
