"""Checks the torch backend, and then measures it. Fails if a check does; a missed target is only reported."""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

from kvtide.backends.torch.devices.opening import find_obstacle
from tests.gpu.check import ABSENT

SUITE_SECONDS = 600
BANDWIDTH_SHARE, THROUGHPUT_FACTOR, RESTORE_FACTOR = 0.7, 3, 10  # the targets

say = partial(print, flush=True)


class Run:
    def __init__(self, device_name, size_name):
        import torch

        from tests.gpu.check.measure import SIZES
        from tests.gpu.check.rig import open_any_device

        self.name, self.device, self.size = device_name, open_any_device(device_name), SIZES[size_name]
        self.failures = []
        say(f"{self.device.name}, torch {torch.__version__}, random weights of shape {size_name}")
        if not self.device.is_gpu:
            say("This is not a GPU: the figures below only show that the measurements run.")

    @contextmanager
    def part(self, name):
        """One part's failure leaves the others to run, with its memory."""
        import torch

        try:
            yield
        except torch.OutOfMemoryError:
            self.failures.append(name)
            say(f"FAILED   {name}: out of memory; an 8B model needs a free card of 24 GiB")
        except Exception:
            self.failures.append(name)
            say(f"FAILED   {name}\n{traceback.format_exc()}")
        gc.collect()
        torch.cuda.empty_cache()

    def check(self, selection):
        from tests.gpu.check import checking, suite

        with tempfile.TemporaryFile("w+") as log:
            deadline, missing = time.monotonic() + SUITE_SECONDS, suite.missing()
            process = None if missing else suite.start(self.name, log, selection)
            for name, failure in checking.run_checks(self.name):
                say(f"FAILED   {name}\n{failure}" if failure else f"ok       {name}")
                self.failures += [name] * bool(failure)
            if process is None:
                say(f"skipped  the conformance suite in tests/backends, for want of {', '.join(missing)}")
                return
            try:
                process.wait(max(1, deadline - time.monotonic()) if self.device.is_gpu else None)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            log.seek(0)
            output = log.read().strip()
        if process.returncode:
            self.failures.append("the conformance suite")
            ending = f" did not end in {SUITE_SECONDS} s" if process.returncode < 0 else ""
            say(f"FAILED   the conformance suite{ending}\n{output[-6000:]}")
        else:
            say(f"ok       the conformance suite: {output.splitlines()[-1]}")

    def measure_kernels(self):
        from kvtide.contract.layout import blocks_for
        from kvtide.contract.sketches import LEAST_PAGES
        from tests.gpu.check.measure import attention_rate, bandwidths, experts_rate, one_stream
        from tests.gpu.check.packed import SCHEMES
        from tests.gpu.check.rig import FORMATS

        rated, copied = bandwidths(self.device, self.size)
        say(f"memory   {copied / 1e9:,.0f} GB/s in a copy" + (f", {rated / 1e9:,.0f} GB/s rated" if rated else ""))

        def report(what, rate):
            share = rate / (rated or copied)
            figures = f"{rate / 1e9:,.0f} GB/s, {share:.0%} of {'rated' if rated else 'a copy'}"
            self.report(what, figures, share >= BANDWIDTH_SHARE, f"{BANDWIDTH_SHARE:.0%}")

        for page_format in FORMATS:
            for num_sequences, num_rows in self.size.attention:
                rate = attention_rate(self.device, self.size, page_format, num_sequences, num_rows)
                report(f"decode attention, {page_format}, {num_sequences} x {num_rows:,} rows", rate)
                if page_format == "float16":
                    budget = max(LEAST_PAGES, blocks_for(num_rows) // 8)
                    gain = attention_rate(self.device, self.size, page_format, num_sequences, num_rows, budget) / rate
                    self.report(f"the same with {budget} pages read", f"{gain:.1f}x as fast", gain >= 2.5, "2.5x")
        for num_tokens in (1, self.size.batch):
            report(f"experts, a batch of {num_tokens}", experts_rate(self.device, self.size, num_tokens))
        for name in ("Q8_0", "Q4_K"):
            tokens, num_bytes = one_stream(self.device, self.size, SCHEMES[name])
            report(f"one stream on {name} weights, {tokens:,.0f} tokens/s", tokens * num_bytes)

    def measure_engine(self):
        """Returns the throughput."""
        from tests.gpu.check.measure import dtype_for, our_throughput, restoring
        from tests.gpu.check.rig import large_model

        size = self.size
        model = large_model(size.config, self.device, dtype_for(self.device))
        for num_tokens in size.restored_tokens:
            with self.part(f"restoring {num_tokens:,} tokens"):
                computed, restored, num_loaded = restoring(model, size, num_tokens)
                figures = f"{1000 * restored:,.1f} ms with {num_loaded:,} loaded, against {1000 * computed:,.1f} ms"
                figures += f" to compute: {computed / restored:.1f}x"
                is_met = computed / restored >= RESTORE_FACTOR
                self.report(f"restoring {num_tokens:,} tokens", figures, is_met, f"{RESTORE_FACTOR}x")
        rate, steps = our_throughput(model, size)
        work = f"{size.batch} requests of {size.prompt_tokens} + {size.new_tokens} tokens"
        say(f"measured kvtide, {work}: {rate:,.0f} new tokens/s; steps by kind: {dict(steps)}")
        return rate

    def measure_transformers(self, ours):
        from tests.gpu.check.measure import transformers_throughput

        if "safetensors" in ABSENT or not find_spec("transformers"):
            say("skipped  the comparison with transformers, which is not installed")
            return
        rate = transformers_throughput(self.device, self.size)
        figures = f"{rate:,.0f} new tokens/s, so kvtide has {ours / rate:.1f}x"
        self.report("transformers' generate", figures, ours / rate >= THROUGHPUT_FACTOR, f"{THROUGHPUT_FACTOR}x")

    def report(self, what, figures, is_met, target):
        verdict = ("met" if is_met else "MISSED") if self.device.is_gpu else "measured"
        say(f"{verdict:8} {what}: {figures} (target {target})")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--size", default="8B", choices=["8B", "tiny"], help="the model's shape")
    parser.add_argument("-k", default="", metavar="WORDS", help="select within the conformance suite, as in pytest")
    options, start = parser.parse_args(arguments), time.monotonic()
    if options.device != "cpu" and not (options.device == "cuda" or options.device.removeprefix("cuda:").isdecimal()):
        parser.error("--device must be cpu, cuda or cuda:N")
    if obstacle := find_obstacle(options.device):
        sys.exit(f"--device {options.device} {obstacle}")
    run, rate = Run(options.device, options.size), None
    with run.part("the checks"):
        run.check(f"torch and ({options.k})" if options.k else "torch")
    with run.part("the kernels' bandwidth"):
        run.measure_kernels()
    with run.part("the engine's throughput"):
        rate = run.measure_engine()
    if rate:
        with run.part("transformers' throughput"):
            run.measure_transformers(rate)
    outcome = f"{len(run.failures)} failed: {'; '.join(run.failures)}" if run.failures else "Nothing failed"
    say(f"{outcome}, in {time.monotonic() - start:.0f} s.")
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
