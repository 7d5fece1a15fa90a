"""No Python input can crash the native module."""

import contextlib
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.recorder import ABSENT
from tests.backends.harness import make_draws, make_step
from tests.native.rig import FLOAT32, INT8, add_matrix, bare_model, load_cpu, product_model, random_tokens, run

INTEGERS = st.sampled_from([-(2**31), -1, 0, 1, 2, 31, 32, 257, 514, 515, 1535, 1536, 2**31 - 1])


def good_step():
    draws = make_draws([3, 302], num_edits=1, num_logprobs=2, temperature=1, top_k=9, top_p=0.5)
    return make_step([random_tokens(300), random_tokens(3)], draws=draws, edits=[(4, 1, 0), (5, 1, 0)])


@pytest.fixture(scope="module")
def backend(tiny_model):
    return load_cpu(tiny_model, threads=2)


@pytest.mark.parametrize(
    ("array", "field", "value", "cause"),
    [
        ("tokens", None, 515, "token is outside the vocabulary"),
        ("tokens", None, -1, "token is outside the vocabulary"),
        ("slots", None, 48 * 32, "slot is outside the pool"),
        ("block_tables", None, 48, "block is outside the pool"),
        ("token_counts", None, 299, "do not add up to the tokens"),
        ("row_counts", None, 299, "a row for each token"),
        ("row_counts", None, 400, "block tables do not match"),
        ("draws", "token_index", 303, "outside the step"),
        ("draws", "forced", 515, "forced token"),
        ("draws", "num_logprobs", 516, "more logprobs"),
        ("draws", "num_edits", 2, "edit counts"),
        ("edits", "token", -1, "edited token"),
    ],
)
def test_a_step_that_does_not_fit_is_refused_by_cause(backend, array, field, value, cause):
    step = good_step()
    (getattr(step, array)[field] if field else getattr(step, array))[0] = value
    with pytest.raises(ValueError, match=cause):
        backend.run(step)


@settings(max_examples=300, deadline=None)
@given(st.data())
def test_any_damaged_step_is_refused_or_gives_real_tokens(backend, data):
    arrays = list(good_step()[:8])
    for _ in range(data.draw(st.integers(1, 3))):
        index = data.draw(st.integers(0, len(arrays) - 1))
        if data.draw(st.integers(0, 5)) == 0:
            arrays[index] = arrays[index][1:]
        elif len(words := arrays[index].view(np.int32)):  # as floats, these include NaN and subnormals
            words[data.draw(st.integers(0, len(words) - 1))] = data.draw(INTEGERS)
    with contextlib.suppress(ValueError):
        assert all(0 <= token < 515 for token in backend.run(type(good_step())(*arrays)).tokens)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("target", [FLOAT32, INT8])
def test_logits_that_are_not_numbers_still_give_real_tokens(isa, poison, target):
    weights = np.ones((37, 1))
    for count in (5, 37):
        weights[:count] = poison
        draws = make_draws([0] * 3, temperature=[0, 1, 1], top_p=[1, 1, 0.5], num_logprobs=37, uniform=0.99)
        result = run(product_model(isa, np.ones((1, 1)), weights, target), make_step([[0]], draws=draws))
        assert {*result.tokens, *result.top_tokens.flat} <= set(range(37))


def test_a_recording_that_does_not_fit_is_refused():
    model = bare_model()
    square, wide = add_matrix(model, np.eye(8)), add_matrix(model, np.ones((8, 9)))
    x = model.embed(square)
    three = np.ones(3, np.float32)
    mistakes = {
        "no such matrix": lambda: model.embed(2),
        "no such value": lambda: model.select(-1),
        "not as wide": lambda: model.linear(x, ABSENT, wide, ABSENT, -1),
        "wrong length": lambda: model.linear(x, three, square, ABSENT, -1),
        "residual": lambda: model.linear(x, ABSENT, square, ABSENT, model.select(x)),
        "no such layer": lambda: model.attend(x, 1, 9, ABSENT, ABSENT),
        "window": lambda: model.attend(x, 0, 0, ABSENT, ABSENT),
        "must be finite": lambda: model.embed(square, scale=np.nan),
        "no scale": lambda: model.linear(x, ABSENT, add_matrix(model, np.eye(8), gated=True), ABSENT, -1, scale=2),
        "a period": lambda: model.attend(x, 0, 9, ABSENT, ABSENT, position_scaling=(0.1, 0)),
        "every token": lambda: model.attend(model.select(x), 0, 9, ABSENT, ABSENT),
        "draws' rows": lambda: model.head(x, ABSENT, square),
        "no head": lambda: run(model, make_step([[0]])),
        "empty": lambda: add_matrix(model, np.ones((0, 4))),
        "whole, aligned": lambda: model.add_matrix(np.ones((2, 6), np.uint8), FLOAT32, False, FLOAT32, ABSENT),
        "no such format": lambda: model.add_matrix(np.ones((2, 8), np.uint8), FLOAT32, False, 9, ABSENT),
        "as many gates": lambda: model.add_matrix(np.ones((3, 8), np.uint8), FLOAT32, True, FLOAT32, ABSENT),
        "need smoothing": lambda: model.add_matrix(np.ones((2, 8), np.uint8), FLOAT32, False, INT8, ABSENT),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            mistake()


def test_experts_that_do_not_fit_are_refused():
    model = bare_model()

    def matrix(rows, inputs, target=INT8, gated=False):
        return add_matrix(model, np.ones((rows, inputs)), target, gated)

    x, gate_up, down = model.embed(matrix(8, 8)), matrix(6, 8, gated=True), matrix(8, 3)
    smoothed = model.add_matrix(np.ones((6, 32), np.uint8), FLOAT32, True, INT8, np.full(8, 2, np.float32))
    good = {"x": x, "gain": ABSENT, "router": matrix(2, 8, FLOAT32), "gate_ups": [gate_up] * 2, "downs": [down] * 2}
    good |= {"top_k": 2, "renormalize": True, "residual": x}
    model.experts(**good)
    for cause, change in [
        ("no such matrix", {"downs": [down, -1]}),
        ("not as wide", {"router": matrix(2, 9, FLOAT32)}),
        ("nor quantized", {"router": matrix(2, 8)}),
        ("needs one expert", {"gate_ups": [], "downs": []}),
        ("needs one expert", {"downs": [down]}),
        ("top_k", {"top_k": 0}),
        ("top_k", {"top_k": 3}),
        ("a gated product", {"gate_ups": [matrix(3, 8)] * 2}),
        ("a gated product", {"gate_ups": [matrix(6, 9, gated=True)] * 2}),
        ("a gated product", {"downs": [matrix(8, 4)] * 2}),
        ("one shape and format", {"downs": [down, matrix(9, 3)]}),
        ("one shape and format", {"gate_ups": [gate_up, matrix(6, 8, FLOAT32, gated=True)]}),
        ("same smoothing", {"gate_ups": [gate_up, smoothed]}),
        ("residual", {"downs": [matrix(9, 3)] * 2}),
        ("must be finite", {"scale": np.inf}),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.experts(**good | change)


CODED_POOL = np.zeros((1, 1, 2, 2, 576), np.uint16)  # of int8 pages


@pytest.mark.parametrize(
    "change",
    [
        {"isa": "mmx"},
        {"threads": 0},
        {"heads": 3},
        {"frequencies": ABSENT},
        {"uses_rope": [True, False]},
        {"coding": (8, 8, np.ones((1, 2, 5, 32), np.float32), np.ones((4096, 2), np.float32))},
        {"coding": (8, 8, np.ones((1, 1, 5, 32), np.float32), np.ones((4096, 2), np.float32)), "pool": CODED_POOL},
        {"coding": (8, 8, np.ones((1, 2, 5, 32), np.float32), np.ones((16, 2), np.float32)), "pool": CODED_POOL},
        {"coding": (10, 6, np.ones((1, 2, 5, 32), np.float32), np.ones((4096, 2), np.float32)), "pool": CODED_POOL},
        {"pool": np.zeros((0, 1, 2, 2, 64), np.uint16)},
        {"pool": np.zeros((1, 1, 2, 1, 64), np.uint16)},
        {"pool": np.zeros((1, 1, 2, 2, 32 * 258), np.uint16)},
        {"pool": np.zeros((1, 1, 2, 2, 128), np.uint16)[..., ::2]},
        {"pool": np.zeros((1, 1, 2, 2, 64), np.uint8)},
    ],
)
def test_a_model_that_cannot_be_is_refused(change):
    pool, frequencies = np.zeros((1, 1, 2, 2, 64), np.uint16), np.ones(1, np.float32)
    good = {"isa": "portable", "threads": 1, "pool": pool, "heads": 2, "epsilon": 0.0, "frequencies": frequencies}
    good |= {"rope_factor": 1.0, "share_pages": True}
    _native.Model(**good)
    with pytest.raises((ValueError, TypeError)):
        _native.Model(**good | change)


def test_threads_that_share_a_model_take_turns(backend):
    step, results = good_step(), []
    threads = [threading.Thread(target=lambda: results.append(backend.run(step).logprobs.tolist())) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [backend.run(step).logprobs.tolist()] * 8


ENDINGS = {
    "fork": """
if (child := os.fork()) == 0:
    try:
        run(model, step)
    except ValueError as error:
        del model
        sys.exit("fork" not in str(error))
    sys.exit(1)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
""",
    "daemon": """
threading.Thread(target=lambda: [run(model, step) for _ in itertools.count()], daemon=True).start()
run(model, step)
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_ends_cleanly_after_a_fork_or_with_a_step_under_way(ending, request):
    start = """
import itertools, os, sys, threading, numpy as np
from tests.native.rig import make_step, product_model, run
model, step = product_model("portable", np.ones((1, 500)), np.ones((500, 500))), make_step([[0] * 50])
"""
    subprocess.run([sys.executable, "-c", start + ENDINGS[ending]], cwd=request.config.rootpath, check=True, timeout=60)
