"""Compiles the kernels of the warm-up, and checks each binary that this card has not yet run against `portable/`.

The warm-up runs on a copy of the model whose `kernels` are a stand-in. A first pass launches nothing, and notes the
variants that each call asks for. Later passes run, and compare the calls that have a new binary. So the check needs no
list of kernels, and sees the very binaries, weights and shapes that will serve.
"""

import copy
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from kvtide.backends.torch import portable
from kvtide.backends.torch.model import Model
from kvtide.backends.torch.startup.comparison import find_difference
from kvtide.backends.torch.startup.compiler import Compiler, Variant, ZeroedMemory
from kvtide.backends.torch.startup.verdicts import Verdicts
from kvtide.backends.torch.startup.warmup import Workload, warmup_cases
from kvtide.support.errors import KvtideError, first_line

# Rounding may decide a near tie, between two tokens, experts, pages or codes. That is a fluke of the data, and a fault
# is not. So a call is tried on new data until it has passed more often than failed, or failed this many times more.
_FAILURES = 3

logger = logging.getLogger(__name__)


class Call(NamedTuple):
    """The same in every pass."""

    case: str
    function: str
    ordinal: int


Handler = Callable[[Call, Callable[..., Any], Any, Any], Any]


class _MismatchError(Exception):
    """Ends a pass, since all that follows would build on a wrong result."""


def prepare_kernels(model: Model, workload: Workload, verdicts: Verdicts, compiler: Compiler | None = None) -> None:
    """Raises KvtideError, with its name, for a kernel that does not compile or is wrong."""
    with closing(compiler or Compiler()) as compiler:
        calls = collect_calls(model, workload, compiler)
        compiler.wait("the GPU's kernels")
        digests = {variant: compiler.digest(variant) for variant in compiler.binaries}
    if not (new := {variant for variant, digest in digests.items() if not verdicts.has_passed(digest)}):
        return
    logger.warning("Checking %d kernels against the reference, this once", len(new))
    _check(model, workload, {call: variants & new for call, variants in calls.items() if variants & new})
    verdicts.record(digests[variant] for variant in new)


def collect_calls(model: Model, workload: Workload, compiler: Compiler) -> dict[Call, frozenset[Variant]]:
    """The calls to check, among those of a case that launch the same variants.

    They are the first, so that no kernel is given a wrong one's output, and the last, which is in another layer.
    """
    alike, launched = defaultdict[Any, list[Call]](list), list[Variant]()

    def note(call: Call, function: Callable[..., Any], args: Any, options: Any) -> Any:
        launched.clear()
        result = function(*args, **options)
        alike[call.case, call.function, frozenset(launched)].append(call)
        return result

    with compiler.collecting(launched.append):
        _warm_up(model, workload, 0, note)
    calls, seen = dict[Call, frozenset[Variant]](), set[frozenset[Variant]]()
    for (_, _, variants), own in alike.items():
        calls |= dict.fromkeys([own[0]] if variants in seen else [own[0], own[-1]], variants)
        seen.add(variants)
    return calls


def _check(model: Model, workload: Workload, calls: dict[Call, frozenset[Variant]]) -> None:
    owed, device = Counter(calls.keys()), model.device  # how many more times each must pass

    def refusal(call: Call, fault: str) -> KvtideError:
        names = " or ".join(sorted({variant.name for variant in calls[call]}))
        return KvtideError(
            f"the GPU kernel {names} is wrong on this {device.name}: in {call.function}, for {call.case}, {fault}; "
            "try another release of Triton, of nvidia-cuda-nvcc or of NVIDIA's driver, or use --backend cpu"
        )

    def compare(call: Call, function: Callable[..., Any], args: Any, options: Any) -> Any:
        if not owed[call]:
            return function(*args, **options)

        def finished(*args: Any, **options: Any) -> Any:
            try:
                result = function(*args, **options)
                device.synchronize()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise refusal(call, f"it ends in {first_line(error)}") from error
            return result

        device.synchronize()
        result, difference = find_difference(finished, getattr(portable, call.function), args, options)
        owed[call] += 1 if difference else -1
        if owed[call] > _FAILURES:
            raise refusal(call, difference)
        if difference:
            raise _MismatchError(f"{call}: {difference}")
        return result

    for seed in count():
        before = owed.copy()
        try:
            with ZeroedMemory():
                _warm_up(model, workload, seed, compare)
        except _MismatchError as mismatch:
            logger.info("trying again on other data, after %s", mismatch)
        if not owed.total():
            return
        assert owed != before, f"the warm-up no longer makes {[*+owed]}"


def _warm_up(model: Model, workload: Workload, seed: int, handler: Handler) -> None:
    case, ordinals, kernels = "capturing", Counter[tuple[str, str]](), model.device.kernels

    def handle(name: str, *args: Any, **options: Any) -> Any:
        ordinals[case, name] += 1
        return handler(Call(case, name, ordinals[case, name]), getattr(kernels, name), args, options)

    scratch = copy.copy(model)
    device: Any = copy.copy(model.device)
    device.kernels = SimpleNamespace(**{name: partial(handle, name) for name in kernels.__all__})
    device.capture = list  # a graph's work then runs call by call
    scratch.device = device
    for case, work in warmup_cases(scratch, workload, seed):  # noqa: B007 - `handle` reads it
        work()
