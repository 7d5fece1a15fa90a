"""The Triton kernels without a GPU: run by Triton's interpreter, and compiled ahead of time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kvtide.backends.torch.batch import PART, SPAN_ROWS, empty_batch, make_batch, pack, pad_batch
from kvtide.contract.step import NO_BLOCK
from tests.gpu.check.dense import ACTIVATIONS
from tests.gpu.check.experts import ROUTERS
from tests.gpu.check.packed import SCHEMES
from tests.gpu.check.rig import FORMATS, make_step, make_tiling

pytest.importorskip("triton")
pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]
INTERPRETED = [
    *(f"{kernel}, {each}, odd heads" for kernel in ("attention", "row moves") for each in FORMATS),
    *(f"the range, {each}, odd heads" for each in ("float16", "int4")),
    "the range, k8v4, 8B heads",
    "attention in any batch, float16, odd heads",
    "attention in any batch, int4, 8B heads",
    "attention in any batch, k8v4, odd latent heads",
    "attention, int4, 8B heads",
    "attention, float16, 512-wide heads",
    "row moves, int4, 8B heads",
    *(f"attention, {each}, odd latent heads" for each in ("float16", "k8v4")),
    *(f"attention's options, {each}, odd heads" for each in ("float16", "int4")),
    *(f"a dense product with {kind}" for kind in ACTIVATIONS),
    "dense products by head in float32",
    *(f"a dense product in any tile and batch, in {dtype}" for dtype in ("bfloat16", "float16", "float32")),
    "norms, sums and gates in float16",
    "RoPE's tables",
    "experts in float32, renormalized",
    "experts in float16, not renormalized",
    "experts in bfloat16, with GELU",
    "experts in float32, clamped, with biases",
    "experts in float32, without a gate, with biases",
    "experts in any batch, from a graph",
    "experts for damaged logits",
    *(f"packed rows, {name}" for name in SCHEMES),
    "runs of several schemes and orders in float16",
    "packed experts in float16",
    *(f"a packed product with an activation, {names}" for names in ("Q8_0", "Q8_0 and Q4_0")),
    "a packed product in any batch, from a graph",
    *(f"routing, {kind}" for kind in ROUTERS),
    *(f"a convolution in float32, {taps} taps" for taps in (2, 4)),
    *(f"{kind} in float32, odd" for kind in ("the delta rule", "Mamba-2")),
    *(f"squeezing to {bits} bits, odd heads" for bits in (8, 4)),
    *(f"sampling {kind}" for kind in ("with every option", "from extreme logits", "in any batch")),
    "copies to and from host memory",
    "a sequence out of range, in graphs and a step ahead",
    "a read budget, int4, odd latent heads",
    "a read budget, int8, odd heads",
    "a read budget in graphs, a step ahead",
    "a read budget over one layer's overflow",
    "a read budget over one layer's file",
    "a model with state, float16",
    "a model with windows, int8",
]
# The kernels for both architectures, each width of codes for one, and the heads that take the most shared memory.
# `python -m tests.gpu.compiling --all` has the whole matrix, and the spills.
COMPILED = [
    "sm_80,hybrid,float16",
    "sm_90,hybrid,float16",
    "sm_80,narrow,k8v4,_store,_repack",
    "sm_90,narrow,int4,_store,_attend,_observe,_repack,_sketch,_score_pages",
    "sm_90,512,int8,_attend",
    "sm_90,latent,float16,_attend",
    "sm_90,Q4_K,bfloat16",
    "sm_80,Q6_K,bfloat16,_multiply_packed",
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
    """What these tests read is decided before ptxas optimizes, which would take much of their time."""
    quick = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    return run_python(tmp_path_factory.mktemp("triton"), "-m", "tests.gpu.compiling", "--quick", *COMPILED, **quick)


@pytest.mark.parametrize("name", INTERPRETED)
def test_the_interpreted_kernels_match_the_reference(failures, name):
    assert failures[name] is None, failures[name]


@pytest.mark.parametrize("case", COMPILED)
def test_every_kernel_compiles_within_shared_memory_and_products_use_tensor_cores(compiled, case):
    kernels = [each for each in compiled if each["case"] == case and case.startswith(each["target"])]
    assert kernels and {each["name"] for each in kernels} >= set(case.split(",")[3:])
    for kernel in kernels:
        assert kernel["binary_bytes"] > 1000 and not kernel["misses"], kernel


def test_attention_gives_the_tensor_cores_its_numbers_in_one_order(compiled):
    """Triton deals each thread runs of `kWidth`, by the loads behind a product. The interpreter cannot see that.

    Rows must come in pairs, but in fours for just the products that `multiply_rows` reorders.
    """
    kernels = [each for each in compiled if each["name"] == "_attend"]
    assert {bool(each["reordered"]) for each in kernels} == {False, True}
    for each in kernels:
        assert [width for width in each["operand_widths"] if width != 2] == [4] * each["reordered"], each


def test_the_warm_up_reaches_every_kernel(compiled):
    from tests.gpu.compiling import kernels_in_source

    assert {each["name"] for each in compiled} == kernels_in_source()


def test_all_tiles_of_a_product_deal_its_columns_to_the_tensor_cores_alike(compiled):
    """Triton chooses how by the loads behind each operand, and that decides the order of the sums."""
    for name in ("_multiply_dense", "_multiply_packed"):
        own = [{*each["operand_widths"]} for each in compiled if (each["name"], each["target"]) == (name, "sm_80")]
        assert len(own) > 1 and len(own[0]) == 1 and all(each == own[0] for each in own)


def test_no_masked_load_of_narrow_numbers_has_a_filler_but_zero(compiled):
    """Triton sign-extends the filler to a word, which is then wrong for the numbers packed beside it."""
    assert {float(filler) for kernel in compiled for filler in kernel["narrow_fillers"]} == {0}
    in_moves = {filler for kernel in compiled if kernel["name"] == "_repack" for filler in kernel["load_fillers"]}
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
def test_any_batch_fits_its_graph_and_its_parts_cover_each_tile_once_in_slots_of_their_own(seed):
    random, tiling = np.random.default_rng(seed), make_tiling([4, 7, 45][seed % 3])
    counts = random.choice([1, 1, 1, 5, 33, 70], random.integers(1, 9))
    lengths = counts + np.exp(random.uniform(0, 14, len(counts))).astype(int)
    step = make_step([np.zeros(n) for n in lengths], lengths - counts, [np.arange(2**16)] * len(counts))
    batch = pad_batch(make_batch(step, [tiling]), counts.sum(), [tiling], has_prompts=True)
    assert len(pack(batch)) - len(batch.tables) == len(
        pack(pad_batch(empty_batch([tiling]), counts.sum(), [tiling], has_prompts=True))
    )
    slots, num_queries = [], 0
    for own, tile in zip(batch.groups[0].parts[:2], tiling.tiles, strict=True):
        parts = np.sort(own.view(PART)[: own.view(PART)["count"][0]])
        for sequence, first in set(parts[["sequence", "first"]].tolist()):
            its = parts[(parts["sequence"] == sequence) & (parts["first"] == first)]
            size = min(tile.queries, counts[sequence] * tiling.gqa_size - first)
            last_row = lengths[sequence] - counts[sequence] + (first + size - 1) // tiling.gqa_size
            assert its["start"].tolist() == [0, *its["end"][:-1]] and 0 < its["end"][-1] - last_row <= SPAN_ROWS
            assert (np.diff(its["end"]) == SPAN_ROWS).all()
            assert (its["slot"] >= 0).all() == (len(its) > 1)
            slots += [slot + member for slot in its["slot"] if slot >= 0 for member in range(size)]
            num_queries += size
    assert num_queries == counts.sum() * tiling.gqa_size and len(set(slots)) == len(slots)
    assert max(slots, default=0) < num_queries + tiling.short.split_slots + tiling.long.split_slots * (
        counts.max() > 32
    )


@pytest.mark.parametrize(
    ("lengths", "count", "longest"),
    [([32_768], 1, 512), ([500_000, *[300] * 60], 1, 4096), ([32_768], 64, 4096), ([2048], 2048, 2048)],
)
def test_rows_are_split_until_they_keep_the_card_busy(lengths, count, longest):
    step = make_step([np.zeros(n) for n in lengths], np.subtract(lengths, count), [np.arange(2**15)] * len(lengths))
    short, long, merges = make_batch(step, [make_tiling(4)]).groups[0].parts
    parts = np.concatenate([short, long]).view(PART)
    assert (parts["end"] - parts["start"]).max() == longest and bool(len(merges)) == (longest < max(lengths))


def test_a_window_costs_its_own_blocks_and_parts_however_long_the_context():
    step = make_step([np.zeros(32_001)], [32_000], [[NO_BLOCK] * 980 + [*range(21)]])
    batch = make_batch(step, [make_tiling(4, window=513)])
    assert batch.tables.tolist() == [*range(4, 21)]
    assert len(batch.groups[0].parts.short.view(PART)) == 2
