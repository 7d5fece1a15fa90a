"""The Triton kernels without a GPU: run by Triton's interpreter, and compiled ahead of time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kvtide.backends.torch.batch import PART, Tiling, make_batch, pad_batch
from tests.gpu.check.rig import FORMATS, make_step

pytest.importorskip("triton")
pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]
INTERPRETED = [
    *(f"{kernel}, {each}, odd heads" for kernel in ("attention", "the range", "row moves") for each in FORMATS),
    *(f"{kernel}, {each}, 8B heads" for kernel in ("attention", "row moves") for each in ("float16", "int4")),
    *(f"attention's options, {each}, odd heads" for each in ("float16", "int4")),
    "experts in float32, renormalized",
    "experts in float16, not renormalized",
    "experts in any batch, from a graph",
    "experts for damaged logits",
    "the range, k8v4, 8B heads",
    "squeezing to 8 bits, odd heads",
    "squeezing to 4 bits, odd heads",
    "copies to and from host memory",
    "decoding from graphs, a step ahead",
    "a sequence out of range, in graphs and a step ahead",
]
INTERPRET = """
import json, sys
from tests.gpu.check.checking import run_check
print(json.dumps({name: run_check("interpreter", name) for name in sys.argv[1:]}))
"""
SELECT = """
import json
from triton.backends.nvidia.compiler import get_ptxas
from kvtide.backends.torch.assembler import select_assembler
select_assembler()
print(json.dumps([get_ptxas(capability).path for capability in (80, 90, 100, 120)]))
"""
LEAST_SHARED_BYTES = 99 * 1024  # that a program may have on any card from Ampere on


def run_python(folder, *arguments, **variables):
    """In a process of its own, since Triton chooses how to run a kernel when it is imported."""
    variables = {"TRITON_INTERPRET": "0", "TRITON_HOME": str(folder), "TRITON_CACHE_DIR": str(folder)} | variables
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_python(tmp_path_factory.mktemp("triton"), "-c", INTERPRET, *INTERPRETED, TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return run_python(tmp_path_factory.mktemp("triton"), "-m", "tests.gpu.compiling", "sm_80", "sm_90")


@pytest.mark.parametrize("name", INTERPRETED)
def test_the_interpreted_kernels_match_the_reference(failures, name):
    assert failures[name] is None, failures[name]


@pytest.mark.parametrize("page_format", FORMATS)
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_kernel_compiles_ahead_of_time(compiled, target, page_format):
    kernels = [each for each in compiled if (each["target"], each["format"]) == (target, page_format)]
    expected = {"_store", "_attend", "_merge", "_observe", "_move"}
    expected |= (
        {"_copy", "_convert", "_route", "_group", "_multiply", "_combine"} if page_format == "float16" else set()
    )
    assert {each["name"] for each in kernels} >= expected
    for kernel in kernels:
        assert kernel["binary_bytes"] > 1000 and kernel["shared_bytes"] <= LEAST_SHARED_BYTES, kernel
        assert kernel["has_tensor_cores"] == (kernel["name"] in ("_attend", "_observe", "_multiply")), kernel
        assert kernel["has_wide_loads"] or kernel["name"] not in ("_attend", "_copy", "_multiply"), kernel


def test_no_masked_load_of_narrow_numbers_has_a_filler_but_zero(compiled):
    """Triton sign-extends the filler to a word, which is then wrong for the numbers packed beside it."""
    assert {float(filler) for kernel in compiled for filler in kernel["narrow_fillers"]} == {0}
    in_moves = {filler for kernel in compiled if kernel["name"] == "_move" for filler in kernel["load_fillers"]}
    assert in_moves == {"0x0"}


def test_no_kernel_is_built_by_an_assembler_that_miscompiles(compiled):
    for kernel in compiled:
        (release,) = set(kernel["assemblers"])
        assert tuple(map(int, release.split("."))) >= (13, 3), kernel


@pytest.mark.parametrize(("named", "is_taken"), [("12.9", False), ("13.2", False), ("13.3", True), ("13.10", True)])
def test_an_assembler_that_the_environment_names_is_taken_only_if_it_is_new_enough(tmp_path, named, is_taken):
    (ptxas := tmp_path / "ptxas").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {named}, V{named}.1'\n")
    ptxas.chmod(0o755)
    variables = dict.fromkeys(("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"), str(ptxas))
    (path,) = set(run_python(tmp_path, "-c", SELECT, **variables))
    assert (path == str(ptxas)) if is_taken else path.endswith("nvidia/cu13/bin/ptxas")


@pytest.mark.parametrize("seed", range(20))
def test_any_decoding_batch_fits_its_graph_and_no_part_is_much_longer_than_its_share(seed):
    random, tiling = np.random.default_rng(seed), Tiling(short_tokens=4, long_tokens=32, parts_wanted=132)
    lengths = np.exp(random.uniform(0, 11, random.integers(1, 65))).astype(int)
    step = make_step([np.zeros(length) for length in lengths], lengths - 1, [range(2000)] * len(lengths))
    parts = pad_batch(make_batch(step, tiling), len(lengths), tiling).short_parts.view(PART)
    parts = parts[parts["num_parts"] > 0]
    assert np.bincount(parts["sequence"]).tolist() == parts["num_parts"][parts["index"] == 0].tolist()
    assert (lengths[parts["sequence"]] / parts["num_parts"]).max() <= 2 * max(256, lengths.sum() / 132) + 2
