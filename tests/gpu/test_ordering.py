"""Copies, events and the reuse of blocks, with transfers and computations that finish late."""

from functools import partial

import numpy as np
import pytest

from kvtide.backends.torch import portable
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.contract.step import NO_BLOCK
from tests.gpu.check import budgets, hybrids, steps
from tests.gpu.check.rig import TINY, make_step
from tests.gpu.check.steps import Pair, random_tokens
from tests.gpu.late import LateDevice, LateStream

LAGS = {"copies": ["copies"], "compute": ["compute"], "both": ["compute", "copies"]}
SCENARIOS = {
    "decoding": steps.check_decoding,
    "decoding from the overflow": partial(steps.check_decoding, overflow_blocks=5),
    "discarding": steps.check_discarding,
    "restoring": partial(steps.check_restoring, bits=None),
    "restoring squeezed": partial(steps.check_restoring, bits=8),
    "overflow": steps.check_overflow,
    "exchange": partial(steps.check_exchange, page_format="float16"),
    "order": steps.check_order,
    "decoding with state": partial(hybrids.check_model, config=hybrids.EVERYTHING),
    "restoring a hybrid": partial(hybrids.check_restoring, bits=8),
    "a hybrid's overflow": hybrids.check_overflow,
    "a read budget": budgets.check_graphs,
    "stale sketches": budgets.check_staleness,
    "a read budget over the overflow": partial(budgets.check_overflow, config=TINY),
}


@pytest.mark.parametrize("lag", LAGS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_results_do_not_depend_on_which_stream_lags(scenario, lag):
    SCENARIOS[scenario](LateDevice(LAGS[lag]))


@pytest.mark.parametrize("seed", range(1, 9))
def test_nor_on_how_the_streams_interleave(seed):
    device, random = LateDevice(), np.random.default_rng(seed)

    def advance():
        for stream, most in ((device.compute, 1 + seed % 4), (device.copies, 9 - seed)):
            for _ in range(random.integers(most + 1)):
                if stream.queue:
                    stream.advance()

    steps.check_order(device, seed, advance)


@pytest.mark.parametrize(
    ("scenario", "lag"),
    [
        ("order", "copies"),
        ("order", "compute"),
        ("restoring", "copies"),
        ("overflow", "copies"),
        ("discarding", "compute"),
        ("restoring a hybrid", "copies"),
        ("restoring a hybrid", "compute"),
    ],
)
def test_without_events_these_scenarios_go_wrong(scenario, lag, monkeypatch):
    monkeypatch.setattr(LateStream, "wait", lambda stream, event: None)
    with pytest.raises(AssertionError, match=r"ot equal"):
        SCENARIOS[scenario](LateDevice(LAGS[lag]))


@pytest.fixture
def log(monkeypatch):
    """The names of the kernels, in the order in which they really run."""
    names = []
    for name in ("attend", "copy"):
        kernel = getattr(portable, name)
        monkeypatch.setattr(
            portable, name, lambda *given, name=name, kernel=kernel: names.append(name) or kernel(*given)
        )
    return names


def restored_backend(log):
    device = LateDevice(["copies"])
    backend, tokens = Pair(device, graph_tokens=1).backend, random_tokens(65)
    backend.submit(make_step([tokens[:64]], [0], [[0, 1]])).result()
    buffer = BlockBuffer(device, backend.layout, 2)
    saved = [backend.blocks.save_block(buffer, block, 0) for block in (0, 1)]
    backend.blocks.drain()
    for block, copy in zip((4, 5), saved, strict=True):
        copy.restore(block)
    log.clear()
    return backend, tokens


def test_the_first_layers_compute_before_the_later_ones_have_arrived(log):
    backend, tokens = restored_backend(log)
    backend.submit(make_step([tokens], [64], [[4, 5, 6]])).result()
    assert log == ["copy", "attend"] * TINY.num_layers  # and one copy brings a layer of all blocks


def test_a_step_does_not_wait_for_blocks_that_it_does_not_use(log):
    backend, tokens = restored_backend(log)
    backend.submit(make_step([tokens], [64], [[0, 1, 2]])).result()
    assert log == ["attend"] * TINY.num_layers


def test_the_overflow_is_fetched_a_layer_at_a_time(log):
    backend, tokens = Pair(LateDevice(["copies"]), num_blocks=2, overflow_blocks=2).backend, random_tokens(65)
    backend.submit(make_step([tokens[:64]], [0], [[3, 2]])).result()
    log.clear()
    backend.submit(make_step([tokens], [64], [[3, 2, 0]])).result()
    assert log == ["copy", "attend"] * TINY.num_layers


def test_submit_returns_before_the_step_has_run_and_a_result_waits_for_its_own_step_only(log):
    pair = Pair(LateDevice(), graph_tokens=1)
    first = pair.submit([[1, 2]], [0], [[0]])
    second = pair.submit([[1, 2, 0]], [2], [[0]], drawn=[0])
    assert pair.backend.overlaps and log == []
    first.result()
    assert log == ["attend"] * TINY.num_layers
    second.result()
    assert log == ["attend"] * 2 * TINY.num_layers


def test_a_token_of_a_draw_that_the_last_step_lacks_is_refused():
    pair = Pair(LateDevice())
    for _ in range(2):
        with pytest.raises(ValueError, match="no such draw"):
            pair.submit([[0]], [0], [[0]], drawn=[1])
        pair.run([[1]], [0], [[0]])


@pytest.mark.parametrize(
    ("block", "message"), [(NO_BLOCK, "a block that it lacks"), (hybrids.NUM_BLOCKS, "only the first")]
)
@pytest.mark.parametrize("part", ["window", "state"])
def test_a_step_that_would_reach_outside_the_pool_is_refused(part, block, message):
    twins = hybrids.Twins(LateDevice(), hybrids.EVERYTHING, overflow_blocks=1)
    step = twins.step({twins.driver.start(): [1, 2]})
    (step.states.blocks if part == "state" else step.further_rows[0].block_tables)[0] = block
    with pytest.raises(ValueError, match=message):
        twins.backend.submit(step)


def test_blocks_behind_a_window_make_a_step_wait_for_nothing(log):
    twins = hybrids.Twins(LateDevice(["copies"]), hybrids.MODELS["windows"])
    pool, sequence = twins.backend.blocks, twins.driver.start()
    twins.run({sequence: random_tokens(70)})
    step = twins.step({sequence: [1]})
    assert NO_BLOCK in step.further_rows[0].block_tables
    twins.spoil([pool.num_blocks - 1])  # which is where an index of -1 would look
    log.clear()
    twins.backend.submit(step).result()
    assert set(log) == {"attend"}
