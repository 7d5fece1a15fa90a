"""A real `kvtide serve` on loopback, and a client that does next to nothing while replies stream."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec

from tests.gpu.check import ABSENT
from tests.gpu.check.serving.engine import Reply

NEEDS = (
    *("aiohttp", "fastapi", "httptools", "huggingface_hub", "jinja2", "llguidance", "prometheus_client", "psutil"),
    *("pydantic", "rich", "threadpoolctl", "tokenizers", "typer", "uvicorn", "uvloop", "yaml"),
)


def missing():
    return [*ABSENT, *(name for name in NEEDS if name not in ABSENT and not find_spec(name))]


@contextmanager
def serving(device, model, home, *flags):
    """It must stop cleanly when it is told to. Its log goes to this process's output."""
    command = [sys.executable, "-m", "kvtide", "serve", str(model), "--host", "127.0.0.1", "--port", "0"]
    command += ["--backend", "torch", "--device", str(device.place), *flags]
    command += [] if device.is_gpu else ["--threads", "1"]
    unset = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VLLM_API_KEY"
    environment = {name: value for name, value in os.environ.items() if name not in unset and "KVTIDE" not in name}
    environment["KVTIDE_HOME"] = str(home)
    home.mkdir(exist_ok=True)
    start, log = time.perf_counter(), home / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        while not (ready := re.search(r"Ready at (http\S+)\s", log.read_text())):  # the check's own limit ends this
            assert process.poll() is None, f"the server ended with code {process.returncode} before it was ready"
            time.sleep(0.05)
        yield HttpClient(ready[1], time.perf_counter() - start)
        process.terminate()
        assert process.wait(30) == 0, f"the server ended with code {process.returncode}"
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])


class HttpClient:
    route = "over HTTP"

    def __init__(self, url, start_seconds):
        self._url, self.start_seconds = url, start_seconds
        self.busy_share = 0  # of a core, during the last batch. Near 1, the client would be what is measured

    def complete(self, bodies):
        """All at once, each on a connection of its own. Bodies are encoded before, and replies parsed after."""
        common = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        encoded = [json.dumps(common | body).encode() for body in bodies]
        return [_parse(*each) for each in asyncio.run(self._post("/v1/completions", encoded))]

    def forget(self):
        asyncio.run(self._post("/reset_prefix_cache", [b""]))

    async def _post(self, path, bodies):
        import aiohttp

        async def post(body):
            async with session.post(self._url + path, data=body, headers={"Content-Type": "application/json"}) as reply:
                assert reply.status == 200, await reply.text()
                head = await reply.content.readany()
                first = time.perf_counter() - start
                return head + await reply.content.read(), first, time.perf_counter() - start

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            start, used = time.perf_counter(), time.process_time()
            replies = await asyncio.gather(*map(post, bodies))
            self.busy_share = (time.process_time() - used) / (time.perf_counter() - start)
            return replies


def _parse(stream, first, last):
    *events, usage, done = (line[6:] for line in stream.splitlines() if line.startswith(b"data: "))
    assert done == b"[DONE]" and b'"usage"' in usage, stream[-1000:]
    usage = json.loads(usage)["usage"]
    reply = Reply(first, last, usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"])
    for event in events:
        if b"token_logprobs" in event:
            logprobs = json.loads(event)["choices"][0]["logprobs"]
            reply.tokens += logprobs["tokens"]
            reply.logprobs += logprobs["token_logprobs"]
    return reply
