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
from kvtide.backends.cpu.packing import ABSENT
from kvtide.contract.step import Rows, States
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
        "must be finite": lambda: model.embed(square, scale=np.nan),
        "gated activation": lambda: model.linear(x, ABSENT, add_matrix(model, np.eye(8), gated=True), ABSENT, -1),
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


@pytest.mark.parametrize(
    "change",
    [
        {"isa": "mmx"},
        {"threads": 0},
        {"pool": np.zeros((0, 128), np.uint16)},
        {"pool": np.zeros((1, 127), np.uint16)},
        {"pool": np.zeros((1, 129), np.uint16)[:, 1:]},
        {"pool": np.zeros((1, 256), np.uint16)[:, ::2]},
        {"pool": np.zeros((1, 128), np.uint8)},
    ],
)
def test_a_model_that_cannot_be_is_refused(change):
    good = {"isa": "portable", "threads": 1, "pool": np.zeros((1, 128), np.uint16), "epsilon": 0.0}
    _native.Model(**good)
    with pytest.raises((ValueError, TypeError)):
        _native.Model(**good | change)


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_group_that_does_not_fit_is_refused():
    model = _native.Model("portable", 1, np.zeros((1, 2304), np.uint16), 0.0)  # two int8 pages
    good = {"layers": 1, "heads": 2, "kv_heads": 2, "head_dim": 2, "frequencies": ones(1)}
    good |= {"coding": (8, 8, ones(1, 2, 5, 32), ones(4096, 2))}
    for cause, change in [
        ("must have layers", {"layers": 0}),
        ("multiple of the KV heads", {"heads": 3}),
        ("at most 512", {"head_dim": 514}),
        ("one KV head", {"is_latent": True}),
        ("too small", {"layers": 2}),
        ("whole pages", {"head_dim": 10, "coding": None}),
        ("a frequency for each", {"frequencies": ABSENT}),
        ("an entry for each layer", {"uses_rope": [True, False]}),
        ("profile does not fit", {"coding": (8, 8, ones(1, 1, 5, 32), ones(4096, 2))}),
        ("profile does not fit", {"coding": (8, 8, ones(1, 2, 5, 32), ones(16, 2))}),
        ("no such pool format", {"coding": (10, 6, ones(1, 2, 5, 32), ones(4096, 2))}),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.add_group(**good | change)
    assert model.add_group(**good) == 0


def test_attention_that_does_not_fit_is_refused():
    model = bare_model()
    latent = model.add_group(1, 1, 1, 2, ones(1), is_latent=True)
    x, queries = (model.embed(add_matrix(model, np.eye(width))) for width in (8, 4))
    good = {"qkv": x, "layer": 0, "window": 9, "query_gain": ABSENT, "key_gain": ABSENT}
    for cause, change in [
        ("no such group", {"group": 2}),
        ("no such layer", {"layer": 1}),
        ("window", {"window": 0}),
        ("a period", {"position_scaling": (0.1, 0)}),
        ("every token", {"qkv": model.select(x)}),
        ("queries, keys and values", {"qkv": queries}),
        ("only queries", {"has_keys": False}),
        ("no earlier layer", {"has_keys": False, "qkv": queries}),
        ("gain has the wrong size", {"key_gain": ones(3)}),
        ("needs a sink", {"sinks": ones(3)}),
        ("must be a number", {"sinks": ones(2) * np.nan}),
        ("normalizes no heads", {"group": latent, "value_norm": True}),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.attend(**good | change)
    with pytest.raises(ValueError, match="no such group"):
        model.quantize_block(np.zeros(128, np.uint16), 0, np.zeros(128, np.uint16), 2)


def test_further_rows_and_states_that_do_not_fit_are_refused():
    model = bare_model()
    model.add_group(1, 2, 1, 2, ones(1))
    table = add_matrix(model, np.eye(8))
    model.head(model.select(model.embed(table)), ABSENT, table)

    def step(rows=([32, 33], [2], [1]), states=([[2], [3]], [0], [1, 0]), groups=1):
        further_rows = [Rows(*map(np.int32, rows))] * groups
        return make_step([[0, 1]])._replace(further_rows=further_rows, states=States(*map(np.int32, states)))

    for cause, change in [
        ("rows for each group", {"groups": 0}),
        ("rows for each group", {"groups": 2}),
        ("needs a slot", {"rows": ([32], [2], [1])}),
        ("slot is outside", {"rows": ([32, 512], [2], [1])}),
        ("a row count", {"rows": ([32, 33], [2, 2], [1])}),
        ("tables do not match", {"rows": ([32, 33], [2], [1, 1])}),
        ("block is outside", {"rows": ([32, 33], [2], [-2])}),
        ("state's block is outside", {"states": ([[2], [16]], [0], [1, 0])}),
        ("state's block is outside", {"states": ([[-1], [3]], [0], [1, 0])}),
        ("a source for each", {"states": ([[2], [3]], [0, 0], [1, 0])}),
        ("a target for each", {"states": ([[2], [3]], [0], [1])}),
        ("no such state", {"states": ([[2], [3]], [2], [1, 0])}),
        ("no such state", {"states": ([[2], [3]], [0], [-2, 0])}),
        ("target of two", {"states": ([[2], [3]], [0], [1, 1])}),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(model, step(**change))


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
