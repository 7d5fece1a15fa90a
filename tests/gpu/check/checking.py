"""Runs the checks. On a GPU their time goes to compiling kernels, so several processes share them."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch

from tests.gpu.check import budgets, experts, hybrids, kernels, packed, recurrences, steps
from tests.gpu.check.rig import open_any_device

_MAX_PROCESSES = 8  # each takes about 1 GiB of the GPU


def run_checks(device_name):
    """Each check's name, and its traceback if it failed."""
    names = list(_checks(device_name))
    if not device_name.startswith("cuda"):
        yield from ((name, run_check(device_name, name)) for name in names)
        return
    count = max(1, min(_MAX_PROCESSES, len(os.sched_getaffinity(0)) // 2))
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        futures = [pool.submit(run_check, device_name, name) for name in names]
        for name, future in zip(names, futures, strict=True):
            yield name, repr(error) if (error := future.exception()) else future.result()


@cache
def _checks(device_name):
    device = open_any_device(device_name)
    modules = kernels, experts, packed, recurrences, steps, hybrids, budgets
    return dict(each for module in modules for each in module.checks(device))


def run_check(device_name, name):
    try:
        _checks(device_name)[name]()
    except Exception:
        return traceback.format_exc()
    return None
