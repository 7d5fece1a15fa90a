"""The torch backend behind the engine: on the CPU, and on a stand-in for a GPU."""

import logging
import sys
import tempfile
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from kvtide.backends.torch import sizing
from kvtide.backends.torch.backend import TorchBackend
from kvtide.backends.torch.devices import opening, probe
from kvtide.backends.torch.devices.monitor import GpuMonitor
from kvtide.backends.torch.model import choose_dtype
from kvtide.engine.request import Request
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.table import CacheOptions
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.runtime import load
from kvtide.sampling_params import SamplingParams
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from tests.backends.harness import load_backend, score
from tests.gpu.late import LateDevice, LateStream
from tests.kv.rig import ManualWorkers
from tests.tiny import VOCAB_SIZE, make_checkpoint

BLOCK_BYTES = 8192  # of the tiny model
MIB = 2**20


class SharedLateStream(LateStream):
    """Late, for the engine's thread and the tiers' at once. Both streams of a device share the lock."""

    def __init__(self, lock):
        super().__init__(is_late=True)
        self._lock = lock

    def submit(self, work):
        with self._lock:
            super().submit(work)

    def advance(self):
        with self._lock:
            if self.queue:
                super().advance()


@pytest.fixture
def gpu(monkeypatch):
    """Makes `auto` find a device of 600 MiB, whose copies are made only when something waits for them."""
    device = LateDevice(late=(), total_bytes=600 * MIB)
    device.copies = SharedLateStream(threading.RLock())
    monkeypatch.setattr(probe, "count_gpus", lambda: 1)
    monkeypatch.setattr(opening, "find_obstacle", lambda name: None)
    monkeypatch.setattr(opening, "open_device", lambda name: device)
    monkeypatch.setattr(GpuMonitor, "start", lambda device, uuid: None)
    return device


def start(model, **settings):
    return closing(load(Settings(model=model, **settings)))


def on_gpu(model, num_blocks=64, **settings):
    defaults = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 128}
    return start(
        model, kv_cache_memory_bytes=num_blocks * ModelConfig.read(model).cache.block_bytes, **defaults | settings
    )


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(3, VOCAB_SIZE, size=length).tolist()


def generate(runtime, *prompts, max_tokens=4, **params):
    """Each sample's tokens with its prompt, its logprobs, and how many tokens were cached. Waits for the tiers."""
    engine, outputs = runtime.engine, {}
    for tokens in prompts:
        sampling = SamplingParams(**{"max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True, "seed": 1} | params)
        engine.add(Request(tokens, sampling))
    deadline = time.monotonic() + 240
    while engine.has_work or any(writer.num_queued for writer in getattr(engine.cache.blocks.tiers, "writers", ())):
        assert time.monotonic() < deadline
        deltas = engine.step() if engine.has_work else []
        for delta in deltas:
            empty = [list(delta.request.prompt), [], delta.cached_tokens]
            tokens, logprobs, _ = outputs.setdefault((delta.request, delta.index), empty)
            tokens += delta.tokens
            logprobs += [entry.logprob for entry in delta.logprobs]
        time.sleep(0 if deltas else 0.001)
    engine.check()
    return list(outputs.values())


def assert_true_to(model, outputs, tolerance=0.02):
    reference = load_backend("reference", model, 64)
    for tokens, logprobs, _ in outputs:
        np.testing.assert_allclose(logprobs, score(reference, tokens)[-len(logprobs) :], atol=tolerance)


def test_it_serves_on_a_cpu(tiny_model):
    with start(tiny_model, backend="torch", device="cpu", threads=1) as runtime:
        assert (runtime.plan.isa, runtime.plan.threads) == ("PyTorch, float32", 1)
        assert_true_to(tiny_model, generate(runtime, prompt(70), prompt(5), n=2))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int4"])
@pytest.mark.parametrize(("writer", "reader"), [("cpu", "torch"), ("torch", "cpu")])
def test_a_tier_that_one_backend_wrote_serves_the_other(tiny_model, tmp_path, patient, writer, reader, kv_cache_dtype):
    results = []
    for backend in (writer, reader):
        settings = {"backend": backend, "threads": 1, "kv_tier": [tmp_path], "kv_cache_dtype": kv_cache_dtype}
        with start(tiny_model, kv_warming=False, **settings) as runtime:
            results += generate(runtime, prompt(97), max_tokens=1, temperature=0)
    assert [cached for _, _, cached in results] == [0, 96]
    np.testing.assert_allclose(results[0][1], results[1][1], atol=0.01 if kv_cache_dtype == "auto" else 0.2)


@pytest.fixture
def ahead(monkeypatch):
    """The steps that were submitted before their tokens were drawn."""
    steps, submit = [], TorchBackend.submit

    def note(backend, step):
        steps.extend([step] * (step.drawn is not None))
        return submit(backend, step)

    monkeypatch.setattr(TorchBackend, "submit", note)
    return steps


@pytest.mark.parametrize("penalty", [1, 1.3])
def test_auto_takes_a_gpu_and_decodes_forks_a_step_ahead(tiny_model, gpu, ahead, penalty):
    with on_gpu(tiny_model) as runtime:
        outputs = generate(runtime, prompt(50), prompt(20), n=2, max_tokens=40, repetition_penalty=penalty, top_p=0.9)
    assert len(ahead) >= 30 and runtime.settings.speculate
    assert_true_to(tiny_model, outputs)


def converse(engine, jobs):
    """Two requests at a time, which stop at any token, or are aborted. The next one finds its prompt in the tier."""
    prompts, running, answers = [prompt(70 + 8 * (turn % 4)) for turn in range(12)], {}, {}
    while prompts or engine.has_work:
        while prompts and len(running) < 2:
            stops = range(0, VOCAB_SIZE, 8)
            params = SamplingParams(
                max_tokens=14,
                logprobs=0,
                seed=len(prompts),
                stop_token_ids=list(stops),
                presence_penalty=len(prompts) % 3,
            )
            running[request := Request(prompts.pop(), params)] = answers[len(prompts)] = []
            engine.add(request)
        for delta in engine.step():
            answer = running[delta.request]
            answer += [(token, entry.logprob) for token, entry in zip(delta.tokens, delta.logprobs, strict=True)]
            if delta.finish_reason or len(answer) == 11:
                engine.abort(delta.request)
                del running[delta.request]
        while jobs:
            jobs.pop(0)[1]()
    engine.check()
    return np.concatenate([answers[turn] for turn in sorted(answers)])


@pytest.mark.parametrize("lag", [["compute"], ["copies"], ["compute", "copies"]], ids="+".join)
def test_steps_that_overlap_give_the_answers_of_steps_that_do_not(tiny_model, gpu, ahead, patient, monkeypatch, lag):
    jobs, answers = [], []
    monkeypatch.setitem(Offloader.__init__.__kwdefaults__, "start_workers", lambda name, _: ManualWorkers(name, jobs))
    for late in ([], lag):
        gpu.compute, gpu.copies = LateStream("compute" in late), LateStream("copies" in late)
        with on_gpu(tiny_model, num_blocks=7, kv_tier=["memory://?size=1MiB"], kv_warming=False) as runtime:
            runtime.engine.backend.overlaps = bool(late)
            answers.append(converse(runtime.engine, jobs))
            assert runtime.engine.cache.blocks.tiers.connectors[0].counts["loaded"] >= 8
        assert len(ahead) >= 20 if late else not ahead
    np.testing.assert_allclose(*answers, atol=5e-3, equal_nan=False)


@pytest.mark.parametrize("speculate", [0, 3])
def test_a_gpu_serves_through_preemption(tiny_model, gpu, speculate):
    with on_gpu(tiny_model, num_blocks=5, speculate=speculate) as runtime:
        outputs = generate(runtime, prompt(30), prompt(10) * 3, prompt(28), max_tokens=45, temperature=0)
        assert runtime.engine.stats.preemptions
    assert_true_to(tiny_model, outputs)


@pytest.mark.parametrize("settings", [{"speculate": 0}, {"num_blocks": 5, "kv_overflow": tempfile.gettempdir()}])
def test_a_read_budget_gives_what_it_gives_on_the_reference_backend(tiny_model, gpu, ahead, settings):
    reply = {"max_tokens": 6, "logit_bias": {7: 100}}
    with start(tiny_model, backend="reference", kv_read_budget=128) as runtime:
        ((_, expected, _),) = generate(runtime, prompt(222), **reply)
    with on_gpu(tiny_model, kv_read_budget=128, **settings) as runtime:
        outputs = generate(runtime, prompt(222), **reply)
        assert runtime.settings.kv_overflow or (ahead and runtime.engine.backend.steps["graph"] >= 5)
    np.testing.assert_allclose(outputs[0][1], expected, atol=0.02)
    with pytest.raises(AssertionError):
        assert_true_to(tiny_model, outputs)


def test_a_request_can_bring_a_read_budget_only_where_there_is_room_for_sketches(tiny_model, gpu):
    request = Request(prompt(200), SamplingParams(), kv_cache=CacheOptions(read_budget=128))
    with on_gpu(tiny_model) as runtime, pytest.raises(KvtideError, match="start with --kv-read-budget"):
        runtime.engine.add(request)
    with on_gpu(tiny_model, kv_read_budget=2048) as runtime:
        runtime.engine.add(request)
        held = runtime.plan.pool_bytes + runtime.engine.backend.blocks.sketches.words.nbytes
        assert 63 * BLOCK_BYTES < held <= 64 * BLOCK_BYTES


def test_dropping_rows_gives_what_it_gives_on_the_native_backend(tiny_model, gpu):
    results = []
    for backend in ({"backend": "cpu", "dtype": "auto"}, {}):
        with on_gpu(tiny_model, kv_retention="window", kv_budget=64, **backend) as runtime:
            results += generate(runtime, prompt(150), max_tokens=70, logit_bias={7: 100})
    np.testing.assert_allclose(results[0][1], results[1][1], atol=0.02)


@pytest.mark.parametrize(
    ("url", "slot_bytes", "tolerance"),
    [
        ("memory://?", 8192, 0.02),
        ("memory://?device=cuda&codec=int8&", 4608, 0.2),
        ("memory://?device=CUDA&codec=int4&", 2560, 1.5),
    ],
)
def test_blocks_come_back_from_a_memory_tier_that_the_backend_keeps(
    tiny_model, gpu, patient, url, slot_bytes, tolerance
):
    with on_gpu(tiny_model, num_blocks=6, kv_tier=[url + "size=1MiB"], kv_warming=False) as runtime:
        outputs = [generate(runtime, prompt(130, seed))[0] for seed in (0, 1, 2, 0, 1)]
        assert runtime.engine.cache.blocks.tiers.connectors[0].tier.usage() == (12, 12 * slot_bytes)
    assert [cached for _, _, cached in outputs] == [0, 0, 0, 128, 128]
    assert_true_to(tiny_model, outputs, tolerance)


def test_a_full_memory_tier_reuses_its_slots(tiny_model, gpu, patient):
    with on_gpu(tiny_model, num_blocks=5, kv_tier=[f"memory://?size={8 * BLOCK_BYTES}"], kv_warming=False) as runtime:
        outputs = [generate(runtime, prompt(130, seed))[0] for seed in (*range(12), 10)]
        counts = runtime.engine.cache.blocks.tiers.connectors[0].counts
    assert counts["stored"] >= 48 and not counts["dropped"] and counts["loaded"]
    assert_true_to(tiny_model, outputs[-1:])


def test_a_sequence_outgrows_the_pool_into_host_memory_or_a_file(tiny_model, gpu, tmp_path, caplog):
    outputs = []
    for place in ("memory", str(tmp_path)):
        with on_gpu(tiny_model, num_blocks=4, kv_overflow=place) as runtime:
            outputs.append(generate(runtime, prompt(300), prompt(10), max_tokens=24))
            assert bool(runtime.engine.backend.blocks.file) == (place != "memory")
    assert outputs[0] == outputs[1] and not caplog.records
    assert_true_to(tiny_model, outputs[1])


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma4_text"])
def hybrid(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.mark.parametrize(("codec", "tolerance"), [("", 0.02), ("&device=cuda&codec=int8", 0.3)])
def test_a_hybrid_decodes_from_graphs_and_resumes_from_a_tier_that_the_backend_keeps(
    hybrid, gpu, ahead, patient, codec, tolerance
):
    with on_gpu(hybrid, kv_tier=["memory://?size=1MiB" + codec], kv_warming=False) as runtime:
        outputs = generate(runtime, prompt(90), max_tokens=12)
        runtime.engine.reset_cache("", tiers=False)
        outputs += generate(runtime, prompt(90), n=2)
        assert len(ahead) >= 8 and runtime.engine.backend.steps["graph"] >= 12
    assert [cached for _, _, cached in outputs] == [0, 64, 64]
    assert_true_to(hybrid, outputs, tolerance)


def test_a_hybrid_outgrows_the_pool_but_needs_room_for_its_windows_and_state(hybrid, gpu):
    with on_gpu(hybrid, num_blocks=14, kv_overflow="memory", max_num_batched_tokens=64) as runtime:
        assert_true_to(hybrid, generate(runtime, prompt(480)))
    with pytest.raises(KvtideError, match=r"one sequence's .* needs"):
        on_gpu(hybrid, num_blocks=1)


def test_a_hybrid_is_quantized_at_load_and_decodes_from_graphs(hybrid, gpu):
    with on_gpu(hybrid, quantization="int8") as runtime:
        assert_true_to(hybrid, generate(runtime, prompt(20)), 0.2)
        assert runtime.engine.backend.steps["graph"] >= 3
        assert runtime.plan.weight_bytes < 2 * Checkpoint(hybrid).num_values


def test_auto_keeps_only_float16_weights_as_they_are(tmp_path, gpu):
    for stored, chosen in (("float16", torch.float16), ("float32", torch.bfloat16)):
        save_file({"any": np.zeros(9, stored), "name": np.zeros(2, np.float32)}, tmp_path / "model.safetensors")
        assert choose_dtype("auto", Checkpoint(tmp_path), gpu) == chosen


def test_the_pool_takes_the_share_of_the_gpu_that_a_step_and_the_tiers_leave(tiny_model, gpu):
    sizes = []
    for settings in ({}, {"gpu_memory_utilization": 0.95}, {"kv_tier": ["memory://?device=cuda&size=8MiB"]}):
        short = {"max_num_batched_tokens": 16} if settings else {}  # each start runs its largest step
        with start(tiny_model, max_num_seqs=1, dtype="float32", **settings | short) as runtime:
            sizes.append(runtime.plan.pool_bytes / MIB)
            assert runtime.settings.max_num_batched_tokens == (16 if short else 2048)
    usual = 540 - sizing.RESERVED_BYTES / MIB - 1
    assert sizes == pytest.approx([usual, usual + 30, usual - 8], abs=0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"gpu_memory_utilization": 0.5},
            r"needs 512.* for the weights, 512.0 MiB for a step.* has 300.0 MiB.* is 0.5",
        ),
        ({"kv_cache_memory_bytes": "1GiB"}, r"1.0 GiB for --kv-cache-memory-bytes.* of its 600.0 MiB are free"),
        ({"kv_cache_memory_bytes": 100}, "one block of 32 tokens takes"),
        ({"kv_tier": ["memory://?device=cuda"]}, r"GiB for tiers"),
        ({"kv_tier": ["memory://?size=100"]}, "less than one block"),
        ({"kv_tier": ["memory://?device=cuda&codec=svd"]}, "codec must be raw, int8 or int4"),
        ({"kv_tier": ["memory://?device=tpu"]}, "device must be cpu or cuda"),
        ({"kv_tier": ["memory://?device=cuda&codec=int4"], "kv_cache_dtype": "int8"}, "needs a 16-bit pool"),
        ({"threads": 2}, "on a GPU has no --threads"),
        ({"kv_overflow": "memory", "kv_retention": "window", "kv_budget": 64}, "beside --kv-overflow"),
        ({"kv_overflow": "/no/such/folder"}, "give a folder that you can write"),
        ({"backend": "cpu", "device": "cuda"}, "the cpu backend has no --device cuda"),
        ({"device": "cpu", "kv_tier": ["memory://?device=cuda"]}, "needs a model on the GPU"),
    ],
)
def test_what_does_not_fit_or_does_not_apply_is_refused_by_name(tiny_model, gpu, settings, message):
    with pytest.raises(KvtideError, match=message):
        start(tiny_model, **settings)


def test_a_gpu_that_others_have_filled_is_not_blamed_on_a_setting(tiny_model, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "free_and_total_bytes", lambda: (400 * MIB, 600 * MIB))
    with pytest.raises(KvtideError, match=r"is too full: only 400.0 MiB of its 600.0 MiB are free; stop what else"):
        start(tiny_model, gpu_memory_utilization=0.5)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError(), "ran out of memory at start, with 600.0 MiB of 600.0 MiB free"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "ran out of memory"),
        (RuntimeError("CUDA error: ECC error\nFor debugging..."), r"failed at start \(CUDA error: ECC error\); check"),
    ],
)
def test_a_failure_of_the_gpu_at_start_is_one_line(tiny_model, gpu, monkeypatch, error, message):
    def fail(num_bytes):
        raise error

    monkeypatch.setattr(gpu, "memory", fail)
    with pytest.raises(KvtideError, match=message):
        start(tiny_model)


@pytest.mark.parametrize(
    ("cuda", "count", "capability", "device", "message"),
    [
        (None, 0, None, "cuda", "needs a CUDA build of torch"),
        ("13.0", 0, None, "cuda", "needs an NVIDIA GPU and a driver for CUDA 13.0"),
        ("13.0", 2, None, "cuda:2", "--device cuda:2 needs a GPU of that number, but there are only 2"),
        ("13.0", 1, (7, 5), "cuda", r"8.0 \(Ampere\) or newer, but Tesla T4 has 7.5"),
        ("13.0", 1, (7, 5), None, "the GPU is too old: .*; use a newer one or --backend cpu"),
        ("12.6", 1, (9, 0), "cuda", "needs a driver for CUDA 13 to load .* this one is for CUDA 12.8; upgrade"),
    ],
)
def test_a_missing_gpu_is_named(tiny_model, monkeypatch, cuda, count, capability, device, message):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(probe, "driver_release", lambda: (12, 8))
    monkeypatch.setattr(probe, "count_gpus", lambda: count)
    answers = {"is_available": count > 0, "device_count": count, "get_device_capability": capability}
    for name, answer in (answers | {"get_device_name": "Tesla T4"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(KvtideError, match=message):
        start(tiny_model, device=device)


def test_a_gpu_too_full_for_a_context_is_named(tiny_model, monkeypatch):
    def refuse(index):
        raise torch.AcceleratorError("CUDA error: out of memory\nFor debugging...")

    monkeypatch.setattr(opening, "find_obstacle", lambda name: None)
    monkeypatch.setattr(probe, "driver_release", lambda: (13, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(KvtideError, match=r"cannot be opened \(CUDA error: out of memory\); .* stop what else uses it"):
        start(tiny_model, device="cuda")


def test_a_gpu_is_refused_where_the_only_assembler_miscompiles(tiny_model, monkeypatch):
    from kvtide.backends.torch import assembler

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, answer in {"is_available": True, "device_count": 1, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(assembler, "distributions", lambda name: [])
    monkeypatch.setitem(vars(assembler.knobs.nvidia), "ptxas", None)  # Triton's own, whatever was selected before
    for use in (lambda: start(tiny_model, device="cuda"), assembler.select_assembler):
        with pytest.raises(
            KvtideError, match=r"needs ptxas 13\.3 or newer, .* pip install 'nvidia-cuda-nvcc>=13\.3,<14'"
        ):
            use()


def test_without_torch_a_gpu_is_refused_if_asked_for_and_passed_over_if_not(tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(probe, "count_gpus", lambda: 1)
    with pytest.raises(KvtideError, match=r"--device cuda needs the package torch; run: pip install 'kvtide\[torch\]'"):
        start(tiny_model, device="cuda")
    with pytest.raises(KvtideError, match="a tier with device=cuda needs the GPU, which needs the package torch"):
        start(tiny_model, kv_tier=["memory://?device=cuda"])
    with caplog.at_level(logging.WARNING), start(tiny_model) as runtime:
        assert runtime.plan.threads
    assert "running on the CPU: the GPU needs the package torch" in caplog.text
