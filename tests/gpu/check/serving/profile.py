"""The kernels that the engine's steps launch, sampling included, as torch's profiler sees them."""

from collections import Counter

import numpy as np
from torch.autograd import DeviceType, profiler

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.contract.layout import blocks_for
from tests.gpu.check.running.report import Profile
from tests.gpu.check.serving.engine import EngineClient

_STEPS = 4


def profiles(model, size):
    random, length = np.random.default_rng(0), size.long_prompts[0]
    most_new = 4 * _STEPS + size.streams * size.prompt_tokens // 1024  # each decodes while other prompts come in
    num_blocks = max(size.streams * blocks_for(size.prompt_tokens + most_new), 2 * blocks_for(length + 1))
    backend = TorchBackend(model, num_blocks, Options(graph_tokens=size.streams))
    client = EngineClient(backend, scheduling_policy="fcfs")  # whose steps are full
    engine = client.engine

    def prompt(length):
        return random.integers(model.config.vocab_size, size=length).tolist()

    def decoding(name, count, **sampling):
        requests = [client.add(prompt(size.prompt_tokens), max_tokens=most_new, **sampling) for _ in range(count)]
        waiting = set(requests)
        while waiting:
            waiting -= {delta.request for delta in engine.step()}
        engine.step()
        profile = _profile(name, model.device, engine.step, _STEPS)
        assert len(engine.step()) == count
        for request in requests:
            engine.abort(request)
        client.complete([])
        return profile

    def prefill():
        client.complete([{"prompt": prompt(length), "max_tokens": 1, "temperature": 0}])

    yield decoding("a decode step of one sequence", 1, temperature=0)
    prefill()
    yield _profile(f"a prefill step of {length:,}", model.device, prefill, 1)
    yield decoding(f"a decode step of {size.streams} sequences with top_p", size.streams, top_p=0.9)


def _profile(name, device, step, count):
    """On a CPU, torch's operations stand in for kernels."""
    device.compute.record().synchronize()  # a step that was submitted ahead
    place = {"use_device": "cuda", "use_cpu": False} if device.is_gpu else {}
    with profiler.profile(use_kineto=True, **place) as recorded:
        for _ in range(count):
            step()
        device.compute.record().synchronize()
    launches, milliseconds = Counter(), Counter()
    kind = DeviceType.CUDA if device.is_gpu else DeviceType.CPU
    last_end = 0
    for event in sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.device_type() == kind and not event.name().startswith(("Memcpy", "Memset")):
            launches[event.name()] += 1
            # A chained kernel starts early, and waits for the one before it. That time is not its own.
            start, last_end = max(event.start_ns(), last_end), max(event.start_ns() + event.duration_ns(), last_end)
            milliseconds[event.name()] += (last_end - start) / 1e6 / count
    assert launches, "the profiler saw no kernel"
    kernels = [
        {"name": kernel, "launches": launches[kernel] / count, "milliseconds": round(spent, 4)}
        for kernel, spent in milliseconds.most_common(10)
    ]
    return Profile(name, launches.total() / count, round(milliseconds.total(), 4), kernels)
