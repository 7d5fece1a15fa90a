"""The start on a GPU, without one: what it compiles, what its check accepts, and how it fails."""

import logging
import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompilationError
from triton.runtime import driver
from triton.runtime.errors import OutOfResources, PTXASError

from kvtide.backends.torch import assembler, portable
from kvtide.backends.torch.backend import Options
from kvtide.backends.torch.batch import PART
from kvtide.backends.torch.devices import opening, probe
from kvtide.backends.torch.devices.monitor import GpuMonitor
from kvtide.backends.torch.startup import selfcheck
from kvtide.backends.torch.startup.comparison import find_difference
from kvtide.backends.torch.startup.compiler import precompile
from kvtide.backends.torch.startup.verdicts import Verdicts
from kvtide.backends.torch.startup.warmup import Workload, warmup_cases
from kvtide.support.errors import KvtideError
from tests.gpu import wrong
from tests.gpu.check.rig import TINY, small_model, vary
from tests.gpu.check.startup import SERVERS, serve_varied_requests, start
from tests.gpu.understudy import Uncompiled, understudy

WORKLOAD = Workload(options=Options(), max_tokens=64, max_sequences=2)


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path))
    return understudy(monkeypatch)


@pytest.mark.parametrize("server", SERVERS)
def test_no_request_launches_a_variant_that_the_start_has_not_compiled(
    tiny_model, device, monkeypatch, patient, server
):
    compiler = Uncompiled()
    monkeypatch.setattr(selfcheck, "Compiler", lambda: compiler)
    monkeypatch.setattr(Verdicts, "has_passed", lambda *_: True)
    monkeypatch.setattr("kvtide.backends.torch.tuning.tune", lambda *_: None)
    monkeypatch.setattr(opening, "open_device", lambda name: device)
    monkeypatch.setattr(probe, "driver_version", str)
    monkeypatch.setattr(GpuMonitor, "start", lambda *_: None)
    with start(tiny_model, "cuda", SERVERS[server]) as runtime:
        serve_varied_requests(runtime)
    late = device.launched - set(compiler.binaries)
    assert not late, [(each.name, dict(zip(each.kernel.arg_names, each.specialization, strict=True))) for each in late]
    assert len(device.launched) > len(compiler.binaries) / 2


@pytest.mark.parametrize("window", [None, 16, 128, 4096])
@pytest.mark.parametrize("page_format", ["float16", "int4"])
def test_the_warm_up_has_each_tile_both_whole_and_split(device, page_format, window):
    """A binary's verdict holds for both, though a call takes only one of its branches."""
    device.num_programs, seen = 1056, set()
    model = small_model(vary(TINY, windows=(window,) * TINY.num_layers), device, page_format=page_format)

    def attend(qkv, rope, batch, *others):
        for name in ("short", "long"):
            parts = getattr(batch.groups[0].parts, name).numpy().view(PART)
            seen.update((name, bool(slot >= 0)) for slot in parts["slot"])
        return right(qkv, rope, batch, *others)

    right, device.kernels.attend = device.kernels.attend, attend
    for _, work in warmup_cases(model, WORKLOAD, 0):
        work()
    assert seen == {(name, is_split) for name in ("short", "long") for is_split in (False, True)}


@pytest.fixture
def prepare(device, monkeypatch):
    """Starts with a warm-up of one copy, which is wrong when `spoils` says so. Returns how often it was checked."""
    model = small_model(TINY, device)

    def cases(model, workload, seed):
        source, rows = torch.full((1, 64), seed + 1, dtype=torch.uint8), torch.zeros(1, dtype=torch.int64)
        yield "a copy", partial(model.device.kernels.copy, source, rows, torch.zeros_like(source), rows)

    def prepare(spoils=lambda number: False, card="H200", driver="580", compiler=Uncompiled):
        def copy(source, sources, target, targets):
            wrong.copy_too_little(source, sources, target, targets)
            portable.copy(source, sources, target, targets)
            calls.append(target)
            target[0, -1] += spoils(len(calls) - 1)

        calls, device.kernels.copy = [], copy
        selfcheck.prepare_kernels(model, WORKLOAD, Verdicts(card, driver), compiler())
        return len(calls) - 1

    monkeypatch.setattr(selfcheck, "warmup_cases", cases)
    return prepare


def test_a_wrong_kernel_stops_every_start_by_name_and_a_fluke_stops_none(prepare):
    for spoils in (lambda number: True, lambda number: number % 3 > 0):
        with pytest.raises(
            KvtideError, match=r"^the GPU kernel _copy_too_little is wrong on this Late GPU: in copy,.*$"
        ):
            prepare(spoils)
    assert prepare(lambda number: number == 1) == 3


def test_a_kernel_that_crashes_is_named(prepare):
    def crash(number):
        if number:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging consider...")
        return False

    with pytest.raises(KvtideError, match=r"^the GPU kernel _copy_too_little is wrong.*illegal memory access.*$"):
        prepare(crash)


def test_a_verdict_holds_only_for_its_card_driver_and_binary(prepare):
    class Newer(Uncompiled):
        def job(self, *_):
            return lambda: SimpleNamespace(kernel=b"other code")

    starts = {}, {}, {"card": "A100"}, {"driver": "590"}, {"compiler": Newer}, {}
    assert [prepare(**each) for each in starts] == [1, 0, 1, 1, 1, 0]


def test_a_store_that_cannot_be_used_only_has_each_start_check_again(prepare, tmp_path, caplog):
    (tmp_path / "kernel-checks").write_bytes(b"not a folder")
    with caplog.at_level(logging.WARNING):
        assert [prepare(), prepare()] == [1, 1]
    assert "set KVTIDE_HOME to a writable folder" in caplog.text


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (CompilationError("def f():\n  x", None, "no such type"), r"failed to compile .* \(no such type\); delete "),
        (PTXASError("Internal error\n`ptxas` stderr:\nptxas fatal: bad\n\nRepro: ..."), r".*\(ptxas fatal: bad\)"),
        (
            OutOfResources(200_000, 101_376, "shared memory"),
            "needs 200,000 of shared memory, but this card has 101,376",
        ),
        (subprocess.CalledProcessError(1, ["gcc", "x.c"]), r"cannot be built \(gcc failed\); install a C compiler"),
        (PermissionError(13, "Permission denied"), ".*Permission denied.* set TRITON_CACHE_DIR"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "cannot be loaded, since the GPU's memory is full"),
    ],
)
def test_a_kernel_that_does_not_compile_stops_the_start_with_one_line(prepare, error, message):
    class Failing(Uncompiled):
        def job(self, *_):
            def fail():
                raise error

            return fail

    with pytest.raises(KvtideError, match=f"^the GPU kernel _copy_too_little {message}.*$"):
        prepare(compiler=Failing)


def test_precompiling_launches_nothing_and_leaves_later_launches_alone(device):
    source, rows = torch.ones((1, 64), dtype=torch.uint8), torch.zeros(1, dtype=torch.int64)
    launch, outputs = partial(wrong.copy_too_little, source, rows, source, rows), []
    precompile(lambda: (launch(), outputs.append(source.new_empty(99))), "a copy")
    assert not device.launched and not outputs[0].any()
    launch()
    assert len(device.launched) == 1


def test_without_a_c_compiler_the_start_says_what_to_install(monkeypatch, tmp_path):
    for name in ("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(CudaDriver, "is_active", lambda: True)
    monkeypatch.setattr(driver, "_active", None)
    with pytest.raises(KvtideError, match=r"^the GPU's kernels cannot be built \(Failed to find C compiler.* gcc .*$"):
        assembler.require_toolchain()


def twin(state, x):
    """Of a kernel with a result, and numbers that it keeps in a pool of bytes."""
    state.view(torch.float32)[:100] = x[1, :100]
    return x.bfloat16(), x.argmax(dim=1)


def _scale(tensor, where, factor):
    tensor[where] *= factor


@pytest.mark.parametrize(
    ("change", "is_wrong"),
    [
        (lambda y, ids, state: y.mul_(1 + 2**-7), False),
        (lambda y, ids, state: state.view(torch.float32).mul_(1 + 1e-5), False),
        (lambda y, ids, state: _scale(y, (0, 5), 0), True),  # the outlier
        (lambda y, ids, state: _scale(y, (0, slice(64, 128)), 0), True),  # one head beside it
        (lambda y, ids, state: _scale(y, 7, 1.2), True),
        (lambda y, ids, state: _scale(y, (3, 9), np.nan), True),
        (lambda y, ids, state: _scale(ids, 0, 2), True),
        (lambda y, ids, state: _scale(state.view(torch.float32), slice(10), -3), True),
        (lambda y, ids, state: state[400:440].fill_(255), True),  # beyond what it should write
    ],
)
def test_the_comparison_allows_rounding_and_nothing_else(change, is_wrong):
    def kernel(state, x):
        result = twin(state, x)
        change(*result, state)
        return result

    x = torch.randn((8, 2048), generator=torch.Generator().manual_seed(0))
    x[0, 5] = 5000  # as in the first token of a real model
    assert bool(find_difference(kernel, twin, (torch.zeros(4096, dtype=torch.uint8), x), {})[1]) == is_wrong


@pytest.mark.parametrize(("drift", "is_wrong"), [(2**-14, False), (2**-6, True)])
def test_a_model_that_magnifies_rounding_is_allowed_only_as_much(drift, is_wrong):
    def magnify(x):
        return x - 1000

    x = 1000 + torch.randn((8, 64), generator=torch.Generator().manual_seed(0)) / 8
    assert bool(find_difference(lambda x: magnify(x * (1 + drift)), magnify, (x,), {})[1]) == is_wrong
