"""A real server on a loopback socket, in a thread of the test's process, with a backend that a test can steer."""

import asyncio
import http.client
import json
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from types import SimpleNamespace

import openai
import uvicorn.server
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from kvtide.backends.base import Finished
from kvtide.runtime.loading import load_server
from kvtide.server.run import Listener, Server, bind, url_of
from kvtide.settings import ServerSettings

MODEL = "tiny"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE = 60  # seconds; only a failing test waits so long

# uvicorn polls ten times a second as it stops, and always once. The tests stop over a hundred servers.
uvicorn.server.asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 25)})


def sdk_options(sdk):
    """There is no TLS here, and reading the system's certificates takes as long as starting a server."""
    return {"max_retries": 0, "timeout": PATIENCE, "http_client": sdk.DefaultHttpxClient(verify=False)}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


class Puppet:
    """The real backend, whose steps can be held back and whose results can be edited."""

    def __init__(self, backend):
        self._backend = backend
        self._changed = threading.Condition()
        self._allowed = float("inf")
        self.num_steps = 0  # begun, so one that is held counts
        self.edit = None  # called with each step and its result

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def submit(self, step):
        with self._changed:
            self.num_steps += 1
            self._changed.wait_for(lambda: self.num_steps <= self._allowed)
        result = self._backend.submit(step).result()
        if self.edit:
            self.edit(step, result)
        return Finished(result)

    def is_holding(self):
        return self.num_steps > self._allowed

    def allow(self, count=float("inf")):
        """Let the step that is held and those after it run, `count` in all, and hold the next."""
        with self._changed:
            self._allowed = min(self._allowed, self.num_steps) + count
            self._changed.notify()

    def say(self, tokens):
        """Have a lone sequence draw these tokens."""
        script = iter(tokens)

        def edit(step, result):
            drawn = step.draws["forced"] < 0
            result.tokens[drawn] = [next(script, token) for token in result.tokens[drawn]]

        self.edit = edit


class Running:
    def __init__(self, server, runtime, sock, ended):
        self.server = server
        self.runtime = runtime
        self.backend = runtime.engine.backend
        self.stats = runtime.engine.stats
        self.tokenizer = runtime.tokenizer
        self.address = sock.getsockname()
        self.url = url_of(sock)
        self.ended = ended  # a future: what `run` returned or raised
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", **sdk_options(openai))

    def complete(self, prompt="The tide", **fields):
        """Through the SDK, greedy and of 8 tokens unless told otherwise."""
        return self._create(self.client.completions, {"prompt": prompt}, fields)

    def chat(self, messages=HELLO, **fields):
        return self._create(self.client.chat.completions, {"messages": messages}, fields)

    def _create(self, api, given, fields):
        stream = fields.pop("stream", False)
        body = {"temperature": 0, "max_tokens": 8, "ignore_eos": True} | fields
        return api.create(model=MODEL, **given, stream=stream, extra_body=body)

    def send(self, path, body=None, headers=()):
        """Send a request, and return its connection without waiting for the reply. `body` is bytes or a dict."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, dict(headers))
        return connection

    def fetch(self, path, body=None, headers=()):
        """The response, with its body read into `.data`."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            response.data = response.read()
            return response

    def wait_until_idle(self):
        """A reply that is cut short ends before its last step does, and that step would take the next script."""
        self.server.bridge.thread.call(lambda engine: None).result()  # all that was submitted is in the engine now
        wait_until(lambda: not self.runtime.engine.has_work and self.stats.held_blocks == 0)

    def refusal(self, path, body, status=400, headers=()):
        """The error object of a request that must fail with `status`."""
        response = self.fetch(path, body, headers)
        assert response.status == status, response.data
        error = json.loads(response.data)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error

    def metrics(self):
        """Each sample's value by its name, followed by its labels other than the model's name, if any."""
        values = {}
        for family in text_string_to_metric_families(self.fetch("/metrics").data.decode()):
            for name, labels, value, *_ in family.samples:
                assert labels.pop("model_name") == self.runtime.settings.served_model_name[0]
                values[(name, *labels.values()) if labels else name] = value
        return values

    def fail_replies(self, error):
        self.server.listener._loop.call_soon_threadsafe(self.server.bridge.fail, error)

    def signal(self):
        self.server.listener.handle_exit(signal.SIGTERM, None)


def events(data):
    """The JSON objects of a stream, which must end in [DONE]."""
    *frames, done = [frame for frame in data.decode().split("\n\n") if frame and not frame.startswith(":")]
    assert done == "data: [DONE]"
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def named_events(data):
    """The JSON objects of a Messages or Responses stream, each of which must be named by its type."""
    frames = [frame.split("\n") for frame in data.decode().split("\n\n") if frame and not frame.startswith(":")]
    found = [json.loads(line.removeprefix("data: ")) for _, line in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in found]
    return found


@contextmanager
def serving(model, **settings):
    """Yield a `Running` server. The keywords are the flags of `kvtide serve`."""
    defaults = {"model": str(model), "served_model_name": [MODEL], "kv_cache_memory_bytes": "4MiB"}
    defaults["speculate"] = 0  # the puppet counts steps and scripts draws, a token each
    settings = ServerSettings.model_validate(defaults | settings)
    made, ended = Future(), Future()

    async def run():
        server = Server(runtime, settings, await Listener.on(sock, settings))
        made.set_result(server)
        await server.run()

    def run_thread():
        try:
            ended.set_result(uvloop.run(run()))
        except Exception as error:
            (ended if made.done() else made).set_exception(error)

    with bind("127.0.0.1", 0) as sock, closing(load_server(settings)) as runtime:
        runtime.engine.backend = Puppet(runtime.engine.backend)
        thread = threading.Thread(target=run_thread, daemon=True)
        thread.start()
        running = Running(made.result(PATIENCE), runtime, sock, ended)
        try:
            yield running
        finally:
            running.client.close()
            running.backend.allow()
            if not ended.done():
                running.signal()
            thread.join(PATIENCE)
            assert not thread.is_alive(), "the server did not stop"
