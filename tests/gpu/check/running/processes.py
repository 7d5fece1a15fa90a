"""Runs each job in a process of its own, so that a crash, a hang or a spoilt CUDA context ends only that job.

They are forked from this process, which saves each the import of torch. So this one must never touch CUDA.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple
from unittest import SkipTest

_FORK = multiprocessing.get_context("fork")
_OUTPUT_BYTES = 6000


class Ending(NamedTuple):
    status: str  # ok, skipped, failed or unfinished
    detail: str = ""
    seconds: float = 0
    cpu_seconds: float = 0


def run_all(jobs, work, num_processes, limit, deadline=float("inf")):
    """Yields a job with each thing that `work(job)` yields, as it comes, and last with its Ending.

    Jobs start in their order. One fails after `limit` seconds; at `deadline`, all that remain are unfinished.
    """
    waiting, running = deque(jobs), {}
    gc.freeze()  # or each process's first collection would copy the heap
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < num_processes:
                child = _Child(waiting.popleft(), work, limit)
                running[child.pipe] = child
            ready = wait(list(running), timeout=0.2)
            for pipe, child in list(running.items()):
                if (message := child.poll(pipe in ready)) is not None:
                    if isinstance(message, Ending):
                        message = running.pop(pipe).close(message)
                    yield child.job, message
        for pipe, child in list(running.items()):
            yield child.job, running.pop(pipe).close(Ending("unfinished"))
        yield from ((job, Ending("unfinished")) for job in waiting)
    finally:
        for child in running.values():
            child.close(Ending("unfinished"))


class _Child:
    def __init__(self, job, work, limit):
        self.job, self._limit, self._start = job, limit, time.monotonic()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - until `close`
        self.pipe, theirs = _FORK.Pipe(duplex=False)
        self._process = _FORK.Process(target=_run, args=(job, work, theirs, self._output, limit))
        self._process.start()
        with suppress(OSError):  # as it does itself, whichever comes first
            os.setpgid(self._process.pid, self._process.pid)
        theirs.close()

    def poll(self, is_ready):
        """Its next message, if it has one."""
        if is_ready:
            with suppress(EOFError, OSError):
                return self.pipe.recv()
            self._process.join(5)
        if time.monotonic() - self._start > self._limit + 1:  # a second in which to show its stacks
            return Ending("failed", f"it did not end in {self._limit:g} s")
        if (code := self._process.exitcode) is None or (not is_ready and self.pipe.poll()):
            return None
        return Ending("failed", f"its process ended with {signal.Signals(-code).name if code < 0 else f'code {code}'}")

    def close(self, ending):
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any server or compiler that it started
        self._process.join(10)
        self.pipe.close()
        with self._output as output:
            output.seek(max(0, os.fstat(output.fileno()).st_size - _OUTPUT_BYTES))
            said = output.read().decode(errors="replace") * (ending.status == "failed")
        return ending._replace(detail=f"{ending.detail}\n{said}".strip(), seconds=time.monotonic() - self._start)


def _run(job, work, pipe, output, limit):
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    faulthandler.enable(2)
    faulthandler.register(signal.SIGALRM, 2)
    signal.setitimer(signal.ITIMER_REAL, limit)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        for message in work(job):
            pipe.send(message)
        ending = Ending("ok")
    except SkipTest as reason:
        ending = Ending("skipped", str(reason))
    except BaseException:
        ending = Ending("failed", traceback.format_exc())
    pipe.send(ending._replace(cpu_seconds=sum(os.times()[:4])))
    os._exit(0)  # after a fault, CUDA may hang in a destructor


def _end_with_the_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
