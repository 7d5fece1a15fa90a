"""`kvtide serve --replicas` as a user runs it: a process of its own, with the Ray that it starts on loopback."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import psutil

PATIENCE = 240  # seconds; Ray starts a dozen processes, and only a failing test waits so long
KEY = "cluster-key"
# Python imports this in each process. A tiny model on a busy machine would rightly recompute, rather than load.
_WAIT_FOR_EVERY_LOAD = """
import sys
if "default_worker" in " ".join(sys.orig_argv):
    from kvtide.kv.offload.transfers import cost_model
    cost_model._INSTANT = cost_model._MIN_PATIENCE = cost_model.STALL_SECONDS = 600
"""


def wait_for(find):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        self.url = wait_for(self._find_url)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def _find_url(self):
        assert self.process.poll() is None, self.log
        return next(iter(re.findall(r"Ready at (\S+)\n", self.log)), None)

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def command_lines(self):
        lines = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return lines

    @property
    def ray_address(self):
        return re.search(r"--gcs-address=(\S+)", " ".join(self.command_lines()))[1]

    def process_of(self, rank):
        """The log also names the replicas of commands that have joined and left."""

        def find():
            named = map(int, re.findall(rf"Replica {rank} is process (\d+)", self.log))
            return [*filter(psutil.pid_exists, named)]

        return psutil.Process(wait_for(find)[0])

    def open(self, path, body=None, key=KEY):
        """The response, unread. Closing it hangs up."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
        return connection.getresponse()

    def fetch(self, path, body=None, key=KEY):
        with closing(self.open(path, body, key)) as response:
            response.data = response.read()
            return response

    def metric(self, name):
        """Its value on each replica that answers, by rank."""
        text = self.fetch("/metrics").data.decode()
        return {
            int(rank): float(value) for rank, value in re.findall(rf'(?m)^{name}{{.*replica="(\d+)".*}} (\S+)', text)
        }


@contextmanager
def running(folder, model, *flags, **variables):
    (folder / "sitecustomize.py").write_text(_WAIT_FOR_EVERY_LOAD)
    paths = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m", "kvtide", "serve", model, "--port", "0", "--api-key", KEY, *flags]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables | {"PYTHONPATH": paths})
    try:
        yield Cluster(process, folder / "log")
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.wait()
