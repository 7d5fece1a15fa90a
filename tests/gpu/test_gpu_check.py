"""`make gpu-check`, at a tiny size on the CPU; and a start without a GPU."""

import os
import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.gpu.check import __main__ as gpu_check
from tests.gpu.check import checking, suite

pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]


def not_on_a_bare_machine():
    """Every module here but those that come with the packages that docs/guides/gpu.md asks for."""
    present, wanted = {"kvtide"}, ["torch", "triton", "numpy", "nvidia-cuda-nvcc"]
    while wanted:
        present.add(canonicalize_name(name := wanted.pop()))
        needs = map(Requirement, requires(name) or [])
        wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    owners = packages_distributions().items()
    absent = [module for module, names in owners if present.isdisjoint(map(canonicalize_name, names))]
    return ["kvtide.backends.cpu._native", *(module for module in absent if module not in sys.stdlib_module_names)]


def make(arguments, **variables):
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_it_runs_with_only_torch_and_numpy_and_says_what_it_skips(tmp_path):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({not_on_a_bare_machine()}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    done = make("--device cpu --size tiny", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        "This is not a GPU",
        "ok       attention, int4, 8B heads",
        "ok       the delta rule in bfloat16, published size",
        "ok       a model with a latent, k8v4",
        "ok       packed experts in bfloat16",
        "ok       the order of copies and computations",
        "skipped  the conformance suite in tests/backends, for want of pytest, transformers",
        "measured decode attention, k8v4, 2 x 300 rows",
        "measured the same with 4 pages read",
        "measured experts, a batch of 3",
        "measured one stream on Q4_K weights",
        "measured restoring 128 tokens",
        "measured kvtide, 3 requests of 20 + 16 tokens",
        "skipped  the comparison with transformers",
        "Nothing failed",
    ):
        assert line in done.stdout


def test_with_transformers_it_also_runs_the_suite_and_a_failed_check_fails_it(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(checking, "run_checks", lambda device: [("a kernel", "its traceback")])
    monkeypatch.setattr(suite, "FILES", suite.FILES[:1])
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert gpu_check.main(["--device", "cpu", "--size", "tiny", "-k", "tied"]) == 1
    output = capsys.readouterr().out
    assert "ok       the conformance suite: 1 passed" in output
    assert "measured transformers' generate" in output
    assert "FAILED   a kernel\nits traceback" in output and "1 failed: a kernel, in" in output


def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match="--device cuda:99 needs"):
        gpu_check.main(["--device", "cuda:99"])


def test_auto_imports_no_torch_where_there_is_no_gpu(tiny_model):
    script = (
        f"import sys, kvtide; kvtide.LLM({str(tiny_model)!r}); print(sorted({{'torch', 'triton'}} & {{*sys.modules}}))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "[]"), done.stderr
