"""--kv-overflow with a real file and the real backends. `kv/test_overflow.py` has the cache's decisions."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest

from kvtide import LLM, SamplingParams
from kvtide.backends.overflow_file import OverflowFile
from kvtide.contract.step import ReadBudgets
from kvtide.models.config import ModelConfig
from kvtide.support.errors import DiskFullError, KvtideError
from tests.backends.harness import logits_of, make_step
from tests.native.rig import load_cpu, random_tokens
from tests.server.harness import COMPLETIONS, MODEL, serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the overflow needs Linux")

SAMPLING = SamplingParams(max_tokens=70, n=2, seed=1, logprobs=2, ignore_eos=True)
PROMPT = random_tokens(500) * 2


@pytest.fixture
def small_pool(tiny_model, tmp_path):
    block_bytes = ModelConfig.read(tiny_model).cache.block_bytes
    return {"kv_cache_memory_bytes": 7 * block_bytes, "kv_overflow": tmp_path, "threads": 2}


def open_files(folder, process="self"):
    """The sizes of the files in `folder` that the process has open."""
    sizes = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().is_relative_to(folder):
                sizes.append(link.stat().st_size)
    return sizes


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"speculate": 4},
        {"kv_read_budget": 192},
        {"kv_read_budget": 128, "speculate": 4, "kv_cache_dtype": "int4"},
        *({"kv_cache_dtype": name} for name in ("int8", "k8v4", "int4")),
        {"backend": "reference", "threads": None},
    ],
    ids=str,
)
def test_a_context_of_four_pools_gives_a_large_pools_logprobs(tiny_model, small_pool, tmp_path, settings):
    with LLM(tiny_model, **{"threads": 1} | settings) as llm:
        [expected] = llm.generate(PROMPT, SAMPLING)
    layout = ModelConfig.read(tiny_model).cache.in_format(settings.get("kv_cache_dtype", "float16"))
    small_pool["kv_cache_memory_bytes"] = 7 * layout.block_bytes
    with LLM(tiny_model, **small_pool | settings) as llm:
        [cold], [cached] = llm.generate(PROMPT, SAMPLING), llm.generate(PROMPT, SAMPLING)
        assert open_files(tmp_path)[0] > 3 * small_pool["kv_cache_memory_bytes"]
    if "backend" in settings:  # NumPy's rounding depends on the batch
        first = [output.outputs[0].logprobs[0] for output in (cold, cached, expected)]
        best = [max(entry.logprob for entry in logprobs.values()) for logprobs in first]
        assert best[:2] == pytest.approx([best[2]] * 2, abs=1e-2)
    else:
        assert cold.outputs == cached.outputs == expected.outputs
    assert cached.num_cached_tokens >= 992
    assert not any(open_files(tmp_path))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("retention", ["window", "snapkv"])
def test_a_compacted_request_starts_from_overflow_blocks_and_leaves_them_alone(tiny_model, small_pool, retention):
    answers = []
    for settings in ({}, small_pool):
        with LLM(tiny_model, **settings) as llm:
            llm.generate(PROMPT, SamplingParams(max_tokens=1))
            [compacted] = llm.generate(PROMPT, SAMPLING, kv_cache={"retention": retention, "budget": 192})
            [dense] = llm.generate(PROMPT, SAMPLING)
        assert compacted.num_cached_tokens >= 128
        answers.append((compacted.outputs, dense.outputs))
    assert answers[0] == answers[1]


@pytest.mark.usefixtures("patient")
def test_a_long_context_comes_back_from_a_tier_after_a_restart(tiny_model, small_pool, tmp_path):
    results = []
    for _ in range(2):
        with LLM(tiny_model, kv_tier=tmp_path / "tier", **small_pool) as llm:
            results += llm.generate(PROMPT, SAMPLING)
    assert results[0].outputs == results[1].outputs
    assert results[1].num_cached_tokens >= 992


def test_blocks_that_have_left_the_page_cache_come_back_the_same(tiny_model, tmp_path):
    file = OverflowFile(tmp_path, 40, ModelConfig.read(tiny_model).cache.block_bytes)
    backend = load_cpu(tiny_model, 3, overflow=file)
    tables = [[*range(3, 34), 0]]
    file.resize(30)
    with pytest.raises(ValueError, match="outside the pool"):
        backend.run(make_step([PROMPT], tables=tables))
    file.resize(31)
    expected = logits_of(backend, make_step([PROMPT], tables=tables))
    for _ in range(3):
        file.drop_page_cache()
        assert np.array_equal(logits_of(backend, make_step([PROMPT], [999], tables)), expected)


def test_chosen_pages_are_cached_in_spare_blocks_until_either_is_written(tiny_model, tmp_path):
    file = OverflowFile(tmp_path, 31, ModelConfig.read(tiny_model).cache.block_bytes)
    backend, plain = load_cpu(tiny_model, 9, overflow=file), load_cpu(tiny_model, 40)
    file.resize(31)
    tables, spare = [[*range(9, 40), 0]], range(1, 9)
    pages = np.prod(backend.layout.block.shape[:2]) * 7  # the eighth is in the pool

    def prefill(prompt):
        for one in (backend, plain):
            one.run(make_step([prompt], tables=tables)._replace(read_budgets=budgets([0] * len(prompt))))
        assert backend.sketch_bytes

    def budgets(pages):
        return ReadBudgets(np.int32(pages), np.int32([0]))

    def misses(spare):
        step = make_step([PROMPT], [999], tables)._replace(read_budgets=budgets([8]), wants_logits=True)
        result = backend.run(step._replace(spare_blocks=spare))
        assert np.array_equal(result.logits, plain.run(step).logits)
        hits, misses, num_bytes = result.overflow_reads
        assert hits + misses == pages
        assert num_bytes >= misses * backend.layout.block.page_bytes
        return misses

    backend.run(make_step([PROMPT], tables=tables))
    assert backend.sketch_bytes == 0
    prefill(PROMPT)
    file.drop_page_cache()
    assert [misses(()), misses(spare), misses(spare)] == [pages, pages, 0]
    backend.write_block(1, np.full_like(backend.pool[0], np.nan))
    assert [misses(spare) > 0, misses(spare)] == [True, 0]
    backend.pool[1:3] = np.nan  # as by a step in which they are not spare
    assert [misses(spare[2:]) > 0, misses(spare) > 0, misses(spare)] == [True, True, 0]
    for one in (backend, plain):
        one.copy_blocks([(block + 1, block) for block in range(9, 39)])
    assert misses(spare) > pages / 2
    prefill(PROMPT[::-1])
    assert misses(spare) == pages


def test_a_file_that_cannot_grow_fails_that_request_alone(tiny_model, small_pool, tmp_path, monkeypatch):
    allocate = os.posix_fallocate

    def run_out_halfway(descriptor, start, length):
        allocate(descriptor, start, length // 2)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with LLM(tiny_model, **small_pool) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(os, "posix_fallocate", run_out_halfway)
            short = llm.generate_stream(PROMPT[:50], SAMPLING)
            first = next(short)
            with pytest.raises(DiskFullError, match=r"1,000 tokens outgrow the pool.*--kv-overflow"):
                llm.generate(PROMPT, SAMPLING)
            assert sum(len(part.outputs[0].token_ids) for part in (first, *short)) == 140
            assert open_files(tmp_path) == [0]
        assert len(llm.generate(PROMPT, SAMPLING)[0].outputs[1].token_ids) == 70


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_a_server_answers_a_full_disk_with_an_error_and_goes_on(tiny_model, small_pool, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with serving(tiny_model, **small_pool) as server:
        with monkeypatch.context() as patch:
            patch.setattr(os, "posix_fallocate", refuse)
            error = server.refusal(COMPLETIONS, {"model": MODEL, "prompt": PROMPT}, 507)
            assert "No space left on device" in error["message"]
            with pytest.raises(openai.APIError, match="outgrow the pool"):
                list(server.complete(PROMPT[:200], max_tokens=100, stream=True))
        assert server.complete(PROMPT).usage.completion_tokens == 8


def test_more_than_the_disk_has_is_refused_without_filling_it(tmp_path, monkeypatch):
    if not os.statvfs(tmp_path).f_blocks:
        pytest.skip("this file system does not tell its size")
    monkeypatch.delattr(os, "posix_fallocate")
    file = OverflowFile(tmp_path, 2**20, 2**40)
    with pytest.raises(OSError, match="No space left"):
        file.resize(2**20)
    assert file.num_reserved == os.fstat(file.descriptor).st_size == 0


def test_a_killed_process_leaves_nothing_behind(tmp_path):
    script = """
import sys
from kvtide.backends.overflow_file import OverflowFile
file = OverflowFile(sys.argv[1], 8, 5000)
memory = file.map_behind(5000)
file.resize(8)
memory[:] = bytes(45_000)
print(flush=True)
input()
"""
    command = [sys.executable, "-c", script, tmp_path / "kv.bin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        sizes = open_files(tmp_path, child.pid)
        child.kill()
        assert child.wait() == -signal.SIGKILL
    assert sizes == [40_000]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "size", "cause"),
    [
        ("notes.txt", None, r"cannot use .*notes.txt \(Not a directory\)"),
        ("no/such", None, "cannot use .*No such file"),
        (".", 100, "--kv-overflow-bytes is 100 B but one block"),
        (None, "1GiB", "--kv-overflow-bytes needs --kv-overflow"),
    ],
)
def test_an_overflow_that_cannot_work_is_refused_by_cause(tiny_model, tmp_path, path, size, cause):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(KvtideError, match=cause):
        LLM(tiny_model, kv_overflow=path and tmp_path / path, kv_overflow_bytes=size)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_memory_is_not_taken_for_a_folder_that_does_not_exist(tiny_model):
    with pytest.raises(KvtideError, match="--kv-overflow memory is for a GPU"):
        LLM(tiny_model, kv_overflow="memory")
