"""Copies, events and the reuse of blocks, with transfers and computations that finish late."""

import weakref
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvtide.backends.torch import portable
from kvtide.backends.torch.blocks import file, staging
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.backends.torch.blocks.pool import Pool
from kvtide.contract.blocks import HEADROOM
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
    "an overflow in a file": partial(steps.check_overflow, in_file=True),
    "a hybrid's overflow in a file": partial(hybrids.check_overflow, in_file=True),
    "a read budget over a file": partial(budgets.check_overflow, config=TINY, in_file=True),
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


@pytest.mark.parametrize("scenario", ["order", "exchange", "restoring squeezed", "an overflow in a file"])
def test_blocks_are_copied_and_moved_on_a_device_that_is_full(scenario, monkeypatch):
    def full(array):
        refused.append(array)
        raise torch.OutOfMemoryError

    refused, upload = [], Pool._upload
    monkeypatch.setattr(Pool, "_upload", lambda pool, _, indices: upload(pool, SimpleNamespace(upload=full), indices))
    SCENARIOS[scenario](LateDevice())
    assert refused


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


def test_a_lent_buffer_is_what_the_device_reads_and_one_copy_takes_all_such_blocks(log):
    pool = Pair(LateDevice(["copies"])).backend.blocks
    with pool.staging(3) as buffers:
        for block, buffer in enumerate(buffers):
            pool.write_block(block, np.frombuffer(buffer[HEADROOM:], np.float16))
            buffer[-1] = 7  # against the rules, to show that nothing has been copied yet
    pool.drain()
    assert (pool.storage[:4, -1].tolist(), log) == ([7, 7, 7, 0], ["copy"])


def test_borrowers_that_hang_leave_room_for_other_blocks():
    pool, ones = Pair(LateDevice(), num_blocks=4).backend.blocks, np.ones(TINY.cache.block.shape, np.float16)
    with ExitStack() as hung:
        assert [len(hung.enter_context(pool.staging(2))) for _ in range(3)] == [2, 1, 0]
        for block in range(4):
            pool.write_block(block, ones * block)
        assert [pool.read_block(block).max() for block in range(4)] == [0, 1, 2, 3]
    with pool.staging(3) as buffers:
        assert len(buffers) == 3


def test_a_discarded_pool_gives_its_memory_back_at_once():
    pool = weakref.ref(Pair(LateDevice()).backend.blocks)
    assert pool() is None


def test_threads_share_the_copies_of_a_file_that_is_not_cached(monkeypatch):
    monkeypatch.setattr(file, "_TASK_BYTES", 1)
    monkeypatch.setattr(file, "_count_disk_faults", iter(range(10**6)).__next__)
    monkeypatch.setattr(file.host, "usable_threads", lambda: 3)
    budgets.check_overflow(LateDevice(), TINY, in_file=True)


def test_a_file_is_not_pinned(monkeypatch):
    device, pinned = LateDevice(), []
    monkeypatch.setattr(staging, "STAGING_BYTES", 0)
    monkeypatch.setattr(file, "PIECE_BYTES", 0)
    monkeypatch.setattr(device, "host_memory", lambda size: pinned.append(size) or device.memory(size))
    Pair(device, overflow_blocks=100, in_file=True)
    assert sum(pinned) < 5 * TINY.cache.block_bytes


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
