"""Checks the torch backend, and then times it. Fails if a check does; a missed target is only marked."""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from inspect import isgenerator
from pathlib import Path

from kvtide.backends.torch.devices.opening import find_obstacle
from tests.gpu.check.running.plan import Task, choose
from tests.gpu.check.running.processes import Ending, run_all
from tests.gpu.check.running.report import Compiled, Report

PROCESS_BYTES = 4 * 2**30  # of the card, that a check may take
CHECKS_SECONDS, TIMINGS_SECONDS = 350, 120  # with the start and the end, 8 minutes


def parse(arguments):
    parser = argparse.ArgumentParser(
        prog="gpu-check", usage="make gpu-check ARGS='[WORDS ...] [options]'", description=__doc__
    )
    add = parser.add_argument
    add("wanted", nargs="*", metavar="WORDS", help="run what has all these words in its part or name; repeats")
    add("--skip", action="append", default=[], metavar="WORDS", help="leave out what has them; repeats")
    add("--list", action="store_true", help="only name what would run")
    add("--device", default="cuda", help="cuda, cuda:N or cpu")
    add("--size", default="8B", choices=["8B", "tiny"], help="the shape of the model that is timed")
    add("--layers", type=_positive, help="fewer of its layers, for a smaller card")
    add("--processes", type=_positive, help="checks at a time; by default one for each core and 4 GiB of the card")
    add("--limit", type=_positive, default=240, metavar="SECONDS", help="for each check")
    add("--checks-for", type=_positive, default=CHECKS_SECONDS, metavar="SECONDS", help="then go on to the timings")
    add("--output", type=Path, default=Path("build/gpu-check.json"), metavar="FILE")
    options = parser.parse_intermixed_args(arguments)
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", options.device):
        parser.error("--device must be cpu, cuda or cuda:N")
    return options


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def import_for_all():
    """Once here, and not in each process."""
    from tests.gpu.check.checking import MODULES

    for name in MODULES:
        with suppress(Exception):  # `find_checks` reports it
            import_module(f"{__package__}.{name}")


def load_compiler():
    """Likewise. Triton hashes its own files, some hundred megabytes, for the keys of its cache."""
    from triton.runtime.cache import triton_key

    import_module("kvtide.backends.torch.devices.cuda")
    triton_key()


def open_tasks(options, folders):
    """The device, and each task's function."""
    from tests.gpu.check.checking import find_checks
    from tests.gpu.check.measure import size_of
    from tests.gpu.check.rig import open_any_device
    from tests.gpu.check.timings import tasks

    device = open_any_device("cpu" if options.list else options.device)
    if options.list and options.device != "cpu":  # all that a table of checks asks of a card
        device.is_gpu, device.kernels = True, None
    found = {Task(part, name): check for part, name, check in find_checks(device)}
    return device, found | dict(tasks(device, size_of(options.size, options.layers), folders))


def survey(options, folders, _):
    from tests.gpu.check.running.machine import describe

    if not options.list and (obstacle := find_obstacle(options.device)):
        yield f"--device {options.device} {obstacle}. Without a GPU, give ARGS='--device cpu --size tiny'"
        return
    device, found = open_tasks(options, folders)
    yield None if options.list else describe(device), list(found)


def perform(options, folders, task):
    """Its figures, and then the kernels that it compiled."""
    tempfile.tempdir = os.environ["TMPDIR"] = str(folders.disk)  # which is removed even if this process is killed
    device, found = open_tasks(options, folders)
    compiled = []

    def note(*, metadata, times, cache_hit, **_):
        if not cache_hit:
            compiled.append(Compiled(metadata["name"], metadata["hash"][:8], round(times.total / 1e6, 1)))

    if device.is_gpu:
        import_module("triton").knobs.compilation.listener = note
    try:
        if isgenerator(results := found[task]()):
            yield from results
        device.compute.record().synchronize()  # a kernel's fault may show only now
    finally:
        yield from compiled


def run(options, folders):
    from tests.gpu.check.timings import TARGETS

    deadline = time.monotonic() + options.checks_for
    (_, found), *_ = run_all([None], partial(survey, options, folders), 1, options.limit)
    if isinstance(found, str | Ending):
        sys.exit(getattr(found, "detail", found))
    machine, tasks = found
    try:
        checks, timings = choose(tasks, options.wanted, options.skip)
    except LookupError as error:
        sys.exit(str(error))
    if options.list:
        print(*checks, *timings, sep="\n")
        return True
    card = machine["card"]
    count = options.processes or max(1, min(machine["cores"], card["memory_bytes"] // PROCESS_BYTES if card else 2))
    header = {"started": datetime.now(UTC).isoformat(timespec="seconds"), **machine, "targets_for": "NVIDIA H200"}
    header["options"] = {name: value for name, value in vars(options).items() if name not in ("list", "output")}
    header["options"]["processes"] = count
    is_judged = bool(card) and options.size == "8B" and not options.layers
    try:
        report = Report(options.output, header, [*checks, *timings], TARGETS, is_judged)
    except OSError as error:
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        sys.exit(f"cannot write {options.output}: {cause}; give another --output")
    versions = ", ".join(f"{name} {release}" for name, release in machine["versions"].items() if release)
    print(f"{card['name'] if card else 'Not a GPU, so the figures only show that the timings run'}; {versions}")
    print("The targets are an H200's, for an 8B Llama's shape in bfloat16.", flush=True)
    if card:
        load_compiler()
    work = partial(perform, options, folders)
    end = deadline + max(0, CHECKS_SECONDS - options.checks_for) + TIMINGS_SECONDS
    for stage, processes, until in ((checks, count, deadline), (timings, 1, end)):
        with closing(run_all(stage, work, processes, options.limit, until)) as results:
            for task, result in results:
                report.add(task, result)
    return report.finish()


def main(arguments=None):
    options = parse(arguments)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")  # each process has one core
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # and clean up
    if obstacle := find_obstacle("cpu"):
        sys.exit(f"{sys.executable} {obstacle}, or name another Python: make gpu-check PYTHON=...")
    from tests.gpu.check.measure import size_of
    from tests.gpu.check.serving.checkpoint import scratch_folders

    import_for_all()
    with scratch_folders(size_of(options.size, options.layers).config) as folders:
        return 0 if run(options, folders) else 1


if __name__ == "__main__":
    sys.exit(main())
