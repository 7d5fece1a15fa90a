"""Starting, stopping and dying."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import openai
import pytest
from starlette.responses import Response

from kvtide.server import run
from kvtide.settings import ServerSettings
from kvtide.support.errors import EngineDeadError, KvtideError
from tests.server.harness import COMPLETIONS, PATIENCE, serving, wait_until


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(server.address) != 0


def test_a_busy_port_is_one_plain_error():
    with run.bind("127.0.0.1", 0) as taken, pytest.raises(KvtideError, match=r"in use.*--port"):
        run.bind("127.0.0.1", taken.getsockname()[1])


def test_a_malformed_host_is_one_plain_error():
    with pytest.raises(KvtideError, match="--host"):
        run.bind("a..b", 0)


@pytest.mark.parametrize(
    ("address", "keys", "warns"),
    [
        ("0.0.0.0", [], True),
        ("::", [], True),
        ("0.0.0.0", ["key"], False),
        ("127.0.0.1", [], False),
        ("::1", [], False),
    ],
)
def test_an_open_server_beyond_loopback_draws_a_warning(capsys, address, keys, warns):
    run.warn_if_open(address, keys)
    assert ("--api-key" in capsys.readouterr().err) == warns


def test_a_signal_lets_running_requests_finish_and_admits_no_more(tiny_model):
    with serving(tiny_model) as server:
        server.backend.allow(0)
        with server.complete(stream=True) as stream:
            server.signal()
            wait_until(lambda: refuses_connections(server))
            server.backend.allow()
            assert [*stream][-1].choices[0].finish_reason == "length"
        assert server.ended.result(PATIENCE) is None
        assert not server.server.bridge.thread._thread.is_alive()


@pytest.mark.parametrize("loads", [True, False])
def test_ready_fails_while_the_model_loads_and_other_requests_wait_for_it(loads):
    def ask(path):
        connection = HTTPConnection(*sock.getsockname(), timeout=PATIENCE)
        connection.request("GET", path)
        return closing(connection)

    async def answer(listener):
        async def app(*call):
            await Response("loaded")(*call)
            listener.handle_exit(signal.SIGINT, None)

        await listener.answer_with(app, print)

    settings = ServerSettings(model="unused", root_path="/llm")
    with run.bind("127.0.0.1", 0) as sock, ask("/v1/models") as early:
        with suppress(MemoryError), run.listening(settings, sock) as starting:
            for path in ("/ready", "/llm/ready"):
                with ask(path) as probe:
                    reply = probe.getresponse()
                    assert (reply.status, json.load(reply)["error"]["message"]) == (503, "the server is starting")
            if not loads:
                raise MemoryError
            starting.run(answer)
        assert (b"loaded" if loads else b"the server did not start") in early.getresponse().read()


def test_a_server_that_is_probed_fails_ready_before_it_stops_taking_requests(tiny_model, monkeypatch):
    monkeypatch.setattr(run, "NOTICE_SECONDS", 10 * PATIENCE)
    with serving(tiny_model, shutdown_timeout=86400) as server:
        assert server.fetch("/ready").status == 200
        server.signal()
        wait_until(lambda: server.fetch("/ready").status == 503)
        replies = server.fetch("/health"), server.fetch(COMPLETIONS, {"prompt": "a"})
        assert [(reply.status, reply.getheader("connection")) for reply in replies] == [(200, "close")] * 2


@pytest.mark.parametrize(("num_signals", "timeout"), [(2, None), (1, 0)])
def test_a_second_signal_or_the_deadline_cuts_requests_off(tiny_model, monkeypatch, num_signals, timeout):
    monkeypatch.setattr(run, "DRAIN_SECONDS", 10 * PATIENCE)
    with serving(tiny_model, shutdown_timeout=timeout) as server:
        server.backend.allow(0)
        stalled_upload = server.send(COMPLETIONS, b"{", {"Content-Length": 100})
        with closing(stalled_upload), server.complete(stream=True) as stream:
            for _ in range(num_signals):
                server.signal()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            server.backend.allow()
            assert server.ended.result(PATIENCE) is None


def test_when_the_engine_dies_every_client_is_told(tiny_model):
    with serving(tiny_model) as server:
        server.backend.allow(0)
        server.backend.edit = lambda *_: 1 / 0
        with closing(server.send(COMPLETIONS, {"prompt": "a"})) as whole:
            wait_until(server.backend.is_holding)
            with server.complete(stream=True) as stream:
                server.backend.allow()
                with pytest.raises(openai.APIError, match="the engine failed"):
                    list(stream)
            assert whole.getresponse().status == 503
        with pytest.raises(EngineDeadError):
            server.ended.result(PATIENCE)
        assert refuses_connections(server)


def test_health_fails_once_the_engine_is_gone(tiny_model):
    with serving(tiny_model) as server:
        server.server.bridge.fail(EngineDeadError("gone"))
        assert server.refusal("/health", None, 503)["message"] == "gone"
        server.refusal(COMPLETIONS, {"prompt": "a"}, 503)


@contextmanager
def process_serving(model, prelude):
    """`kvtide serve --port 0` in a process of its own, after `prelude` has run there."""
    script = f"{prelude}\nfrom kvtide.cli.main import main\nmain()"
    command = [sys.executable, "-c", script, "serve", model, "--port", "0", "--served-model-name", "tiny"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.match(r"Ready at (\S+)", line)))
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                yield process, client
        finally:
            process.kill()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_an_idle_process_stops_on_a_signal_and_closes_its_runtime(tiny_model, stop):
    prelude = "from kvtide.runtime import Runtime; Runtime.close = lambda _: print('closed')"
    with process_serving(tiny_model, prelude) as (process, client):
        assert client.completions.create(model="tiny", prompt="a", max_tokens=1).usage.completion_tokens == 1
        process.send_signal(stop)
        out, log = process.communicate(timeout=PATIENCE)
        assert (process.returncode, out) == (0, "closed\n")
        assert "Traceback" not in log


def test_the_process_fails_when_its_engine_dies(tiny_model):
    prelude = "from kvtide.engine.core import Engine; Engine.add = lambda *_: 1 / 0"
    with process_serving(tiny_model, prelude) as (process, client):
        with pytest.raises(openai.InternalServerError, match="the engine failed"):
            client.completions.create(model="tiny", prompt="a")
        assert process.wait(PATIENCE) == 1
        assert process.stderr.read().endswith("kvtide: the engine failed: division by zero\n")
