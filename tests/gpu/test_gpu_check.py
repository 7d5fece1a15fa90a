"""`make gpu-check`, at a tiny size on the CPU; and a start without a GPU."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.gpu.check import __main__ as gpu_check
from tests.gpu.check import checking, suite, timings
from tests.gpu.check.measure import SIZES
from tests.gpu.check.rig import open_any_device
from tests.gpu.check.running.plan import Task, choose
from tests.gpu.check.running.processes import Ending, run_all
from tests.gpu.check.running.report import Figure, Report, Target
from tests.gpu.check.serving.checkpoint import Folders, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

ROOT = Path(__file__).parents[2]
CPU = open_any_device("cpu")
CHECKS = {name: check for part, name, check in checking.find_checks(CPU) if part not in ("suite", "equality")}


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


def test_it_runs_with_only_torch_and_numpy_and_says_what_it_skips(tmp_path):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({not_on_a_bare_machine()}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    arguments = f"--device cpu --size tiny --layers 1 --output {tmp_path}/all.json"
    arguments += " 'equality read budget' 'suite sampling' serve timings"
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        "Not a GPU",
        "ok       equality: equal logprobs, under a read budget",
        "skipped  suite: sampling, for want of pytest, transformers",
        "skipped  serve: kvtide serve over HTTP, with two layers, for want of ml_dtypes",
        "(target 210; through the engine)",
    ):
        assert line in done.stdout
    report = json.loads((tmp_path / "all.json").read_text())
    assert (report["version"], report["is_finished"], report["card"]) == (1, True, None)
    assert report["versions"].keys() >= {"kvtide", "torch", "triton"}
    with_targets = {figure["key"] for figure in report["figures"] if figure["target"]}
    assert timings.TARGETS.keys() - with_targets == {"restore.disk.long"}  # a disk tier needs more packages
    assert [len(profile["kernels"]) for profile in report["profiles"]] == [10] * 3


@pytest.mark.parametrize("name", CHECKS)
def test_the_checks_pass_on_a_cpu(name):
    CHECKS[name]()


def test_with_the_servers_packages_it_times_a_real_server(tmp_path):
    write_checkpoint(SIZES["tiny"].config, tmp_path / "model")
    figures = {figure.key: figure for figure in timings.serve(CPU, SIZES["tiny"], Folders(tmp_path, tmp_path))}
    assert figures["start"].value > 0 and figures["streams"].note.endswith("of a core; over HTTP")


@pytest.mark.usefixtures("tiny_model")  # so that transformers is imported only once
def test_with_transformers_it_runs_the_conformance_suite():
    ((_, ending),) = run_all(["torch and tied"], lambda words: suite.check(CPU, "conformance", words) or (), 1, 200)
    assert ending.status == "ok", ending.detail


def misbehave(job):
    yield subprocess.Popen(["sleep", "100"]).pid
    print("its last words")
    if job == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(100 * (job == "hang"))
    assert job != "fail", "the wrong sum"


def test_a_crash_or_a_hang_hides_no_other_check_and_leaves_no_process():
    results = [*run_all(["crash", "fail", "pass"], misbehave, 2, 100), *run_all(["hang"], misbehave, 1, 1)]
    endings = {job: result for job, result in results if isinstance(result, Ending)}
    assert (endings["pass"].status, endings["pass"].detail) == ("ok", "")
    for job, cause in {"crash": "ended with SIGKILL", "fail": "the wrong sum", "hang": "did not end in 1 s"}.items():
        assert endings[job].status == "failed" and cause in endings[job].detail
    assert "its last words" in endings["crash"].detail
    children, deadline = {result for _, result in results if isinstance(result, int)}, time.monotonic() + 30
    assert len(children) >= 3
    while any(each.pid in children and each.info["status"] != "zombie" for each in psutil.process_iter(["status"])):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_at_the_deadline_running_and_waiting_checks_are_unfinished():
    results = dict(run_all(["hang", "pass"], misbehave, 1, 100, time.monotonic() + 0.3))
    assert [ending.status for ending in results.values()] == ["unfinished"] * 2


def test_the_file_has_each_result_as_it_comes_and_only_a_check_can_fail_the_run(tmp_path):
    tasks, path = [Task("kernels", "one"), Task("timings", "other")], tmp_path / "new" / "all.json"
    report = Report(path, {}, tasks, {"rate": Target(10), "time": Target(10, is_ceiling=True)}, is_judged=True)
    report.add(tasks[0], Ending("ok"))
    for key in ("rate", "time", "neither"):
        report.add(tasks[1], Figure(key, key, 9, "units"))
    so_far = json.loads(path.read_text())
    assert [check["status"] for check in so_far["checks"]] == ["ok", "unfinished"] and not so_far["is_finished"]
    assert [figure["is_met"] for figure in so_far["figures"]] == [False, True, None]
    for status, has_passed in {"unfinished": False, "failed": False, "skipped": True, "ok": True}.items():
        report.add(tasks[1], Ending(status))
        assert report.finish() == has_passed


def test_words_choose_checks_in_their_order_and_a_timing_brings_its_warm_up():
    short, long, other = Task("kernels", "moves"), Task("kernels", "attention, int4"), Task("steps", "int4 blocks")
    warm_up, timing = Task("warm-up", "pages"), Task("timings", "attention", ("pages",))
    tasks = [short, long, other, warm_up, timing]
    assert choose(tasks, ["Steps", "kernels"], []) == ([other, long, short], [])
    assert choose(tasks, ["attention"], ["int4 kernels"]) == ([warm_up], [timing])
    with pytest.raises(LookupError, match="no check has the words 'int'; the parts are kernels, steps"):
        choose(tasks, ["int"], [])
    with pytest.raises(LookupError, match="nothing to run"):
        choose(tasks, ["moves"], ["kernels"])


def test_without_a_gpu_it_says_so_but_still_lists_the_checks(tmp_path, capsys):
    assert gpu_check.run(gpu_check.parse(["--device", "cuda:99", "--list", "startup"]), Folders(tmp_path, tmp_path))
    assert {line.partition(":")[0] for line in capsys.readouterr().out.splitlines()} == {"startup"}
    with pytest.raises(SystemExit, match="--device cuda:99 needs"):
        gpu_check.run(gpu_check.parse(["--device", "cuda:99"]), None)


def test_auto_imports_no_torch_where_there_is_no_gpu(tiny_model):
    script = (
        f"import sys, kvtide; kvtide.LLM({str(tiny_model)!r}); print(sorted({{'torch', 'triton'}} & {{*sys.modules}}))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "[]"), done.stderr
