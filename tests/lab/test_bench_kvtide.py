"""Bench against a real kvtide server, which it starts."""

import asyncio
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import uvloop

from kvtide.lab.bench.launch import describe_server, interrupt
from kvtide.lab.bench.results import read_result
from kvtide.lab.bench.workloads.closed_loop import WORKLOADS


@pytest.fixture
def serving(tiny_model):
    before = set(psutil.Process().children())
    yield lambda flags="": ("--vocab-size", 500, "--serve", f"{shlex.quote(str(tiny_model))} --threads 1 {flags}")
    assert set(psutil.Process().children()) <= before


def test_every_workload_runs_and_finds_its_prefixes_cached(bench, serving):
    done = bench(*WORKLOADS, "--scale", 1 / 16, *serving())
    assert done.status == 0, done.out + done.err
    cached = {name: run["figures"]["cached_share"] for name, run in done.runs.items()}
    assert [cached[name] for name in ("solo", "prefill", "crowd", "document")] == [0] * 4
    assert (cached["deep"], cached["return"], cached["shared"]) == (128 / 129, 64 / 70, 256 / 257)
    assert done.runs["crowd"]["headline"]["value"] == done.runs["crowd"]["figures"]["output_tokens_per_s"] > 0


def test_a_sweep_that_is_stopped_keeps_its_finished_runs_and_leaves_no_server(serving, tmp_path):
    saved = tmp_path / "sweep.json"
    sweep = "--rate", "50,100,0.0001", "--limit", 4, "--input-length", 100, "--output-length", 3, "--json", saved
    command = [sys.executable, "-m", "kvtide", "bench", *map(str, (*sweep, *serving()))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            while not (saved.exists() and '"100/s"' in saved.read_text()):
                assert process.poll() is None
                time.sleep(0.05)
            [server] = psutil.Process(process.pid).children()
            process.terminate()
            assert "100/s" in process.communicate(timeout=90)[0]
        finally:
            process.kill()
    assert process.returncode != 0
    assert not server.is_running()
    assert [(run.completed, run.figures.cached_share) for run in read_result(saved).runs] == [(4, 0), (4, 0)]


def test_a_signal_that_arrives_while_a_reply_is_read_stops_the_run():
    class Signalled(asyncio.Protocol):
        def data_received(self, data):
            interrupt(signal.SIGTERM, None)

    async def run():
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.send(b"a token")
            transport, _ = await asyncio.get_running_loop().create_connection(Signalled, sock=ours)
            with closing(transport):
                await asyncio.sleep(10)

    with pytest.raises(KeyboardInterrupt):
        uvloop.run(run())


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--max-num-seqs 0", "did not start (exit status 1); its last line was: --max-num-seqs"), ("--port=1", "--port")],
)
def test_a_server_that_cannot_start_says_why(bench, serving, flags, words):
    done = bench(*serving(flags))
    assert (done.status, done.result) == (1, None)
    assert words in done.err


def test_a_password_in_the_flags_is_not_recorded():
    assert describe_server("m --kv-tier redis://:p@ss@cache/0") == "kvtide serve m --kv-tier redis://cache/0"
