"""The engine on the backend: retention in graphs, and steps that fail."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer
from unittest import SkipTest
from unittest.mock import patch

import numpy as np
import torch
from numpy.testing import assert_allclose

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.kv.retention import Policies
from kvtide.kv.retention.dms import DMS
from kvtide.kv.retention.snapkv import SnapKV
from kvtide.kv.retention.window import Window
from kvtide.kv.table import CacheOptions
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import StepMemoryError
from tests.gpu.check.rig import TINY, small_model
from tests.gpu.check.serving import server
from tests.gpu.check.serving.checkpoint import write_checkpoint
from tests.gpu.check.steps import random_tokens

POLICIES = {policy.name: policy for policy in (Window(), SnapKV(), DMS(28, "random"))}
NUM_BLOCKS, STEP_TOKENS = 32, 64
# A server in which top_k=77 runs out of memory, and top_k=78 trips an assertion in a kernel, which spoils a context.
FAULTY_SERVER = """
import torch
from kvtide.backends.torch import backend
from kvtide.cli.main import main

def sample(hidden, head, step, *others, sample=backend.sample):
    if 77 in step.draws["top_k"]:
        hidden.new_empty(2**60)
    if 78 in step.draws["top_k"]:
        hidden.index_select(0, torch.tensor([10**6], device=hidden.device))
    return sample(hidden, head, step, *others)

backend.sample = sample
main()
"""


def checks(device):
    yield "retention from graphs, a step ahead", partial(check_retention, device)
    yield "a step that runs out of memory", partial(check_exhaustion, device)
    yield "a server outlives exhausted memory, and exits once its context is spoiled", partial(check_faults, device)


def make_engine(device, graph_tokens=STEP_TOKENS, overlaps=True):
    backend = TorchBackend(small_model(TINY, device), NUM_BLOCKS, Options(graph_tokens=graph_tokens))
    layout, random = TINY.groups[0].layout, np.random.default_rng(0)
    backend.overlaps, heads = overlaps, layout.shape[:2]
    backend.load_gates(*(random.standard_normal(shape, np.float32) for shape in ((*heads, TINY.hidden_size), heads)))
    policies = Policies(layout=layout, trained_length=96, offered=POLICIES)
    config = EngineConfig(vocab_size=TINY.vocab_size, max_model_len=512, max_num_batched_tokens=STEP_TOKENS)
    return Engine(config, backend, KVCache(BlockManager(NUM_BLOCKS), backend, policies))


def ask(prompt, max_tokens=4, **kv_cache):
    params = SamplingParams(max_tokens=max_tokens, logprobs=0, seed=1, top_p=0.9, frequency_penalty=0.1)
    return Request(prompt, params, kv_cache=CacheOptions(**kv_cache))


def run(engine, *requests):
    """Each one's logprobs, or its error."""
    outcomes = {request: [] for request in requests}
    for request in requests:
        engine.add(request)
    for _ in range(1000):
        for delta in engine.step():
            outcomes[delta.request] += [delta.error] if delta.error else [entry.logprob for entry in delta.logprobs]
        engine.check()
        if not engine.has_work:
            return list(outcomes.values())
    raise AssertionError("the engine makes no progress")


def assert_same(device, got, expected):
    """A CPU's libraries round a row by its batch."""
    assert_allclose(got, expected, rtol=0, atol=0 if device.is_gpu else 0.01)


def check_retention(device):
    """All policies side by side give what each gives alone, operation by operation, and one step at a time."""
    requests = [ask(random_tokens(88 + at), 12, retention=name, budget=96) for at, name in enumerate(POLICIES)]
    requests += [ask(random_tokens(100), 2, retention=name, budget=96) for name in POLICIES]
    engine, plain = make_engine(device), make_engine(device, graph_tokens=0, overlaps=False)
    for got, request in zip(run(engine, *requests), requests, strict=True):
        assert_same(device, got, run(plain, request)[0])
    assert engine.cache.compacted.counts["compactions"] == 6
    assert not engine.backend.steps["eager"], engine.backend.steps


@contextmanager
def exhausting(device, name, nth):
    """That call of a kernel asks the real allocator for more than any machine has."""
    kernel, calls = getattr(device.kernels, name), iter(range(1, 2**31))

    def call(*args, **options):
        if next(calls) == nth:
            torch.empty(2**60, dtype=torch.uint8, device=device.place)
        return kernel(*args, **options)

    with patch.object(device.kernels, name, call):
        yield


def check_exhaustion(device):
    """In a layer of a prompt's second chunk, and in a draw that the next step is already waiting for."""
    long, short = random_tokens(150), random_tokens(9)
    expected = run(make_engine(device, 0), ask(long), ask(short))
    for name, nth in (("attend", TINY.num_layers + 2), ("sample", 2)):
        engine = make_engine(device, 0 if name == "attend" else STEP_TOKENS)
        with exhausting(device, name, nth):
            ((*_, error),) = run(engine, ask(long))
        assert isinstance(error, StepMemoryError) and engine.cache.blocks.num_free == NUM_BLOCKS
        assert NUM_BLOCKS - engine.cache.blocks.num_empty == (2 if name == "attend" else 4)
        assert_same(device, run(engine, ask(long), ask(short)), expected)


def check_faults(device):
    if lacks := server.missing():
        raise SkipTest(f"for want of {', '.join(lacks)}")
    with TemporaryDirectory() as home:
        write_checkpoint(TINY, model := Path(home, "model"))
        command = [sys.executable, "-c", FAULTY_SERVER, "serve", str(model), "--host", "127.0.0.1", "--port", "0"]
        command += ["--backend", "torch", "--device", str(device.place), "--max-model-len", "256"]
        command += ["--kv-cache-memory-bytes", "4MiB", "--max-num-batched-tokens", "16", "--kv-tier", f"{home}/tier"]
        with subprocess.Popen(
            command, env=os.environ | {"KVTIDE_HOME": home}, stderr=subprocess.PIPE, text=True
        ) as own:
            (deadline := Timer(240, own.kill)).start()
            try:
                _provoke(own, "device-side assert" if device.is_gpu else "out of")
            finally:
                deadline.cancel()
                own.kill()


def _provoke(process, cause):
    def complete(top_k):
        body = {"prompt": random_tokens(40, top_k), "max_tokens": 4, "top_k": top_k}
        with closing(HTTPConnection("127.0.0.1", int(ready[1]), timeout=60)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, json.load(reply).get("error", {}).get("code")

    log = ""
    while not (ready := re.search(r"Ready at \S+:(\d+)\s", log)):
        log += (line := process.stderr.readline())
        assert line, log
    assert [*map(complete, (77, 5, 78))] == [(503, "out_of_memory"), (200, None), (503, "service_unavailable")]
    log = process.stderr.read()
    assert process.wait() == 1 and re.search(f"^kvtide: the engine failed: .*{cause}", log, re.MULTILINE), log[-4000:]
