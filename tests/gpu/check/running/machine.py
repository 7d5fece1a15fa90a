"""What a run ran on."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

import kvtide
from kvtide.support.host import usable_threads


def describe(device):
    versions = {"kvtide": kvtide.__version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    for package in ("torch", "triton", "numpy"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    card = None
    if device.is_gpu:
        from triton import knobs

        properties = torch.cuda.get_device_properties(device.place)
        versions["ptxas"] = knobs.nvidia.ptxas.version
        card = {
            "name": properties.name,
            "capability": f"{properties.major}.{properties.minor}",
            "memory_bytes": properties.total_memory,
            "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        }
    commit = _output("git", "rev-parse", "HEAD")
    has_changes = commit and bool(_output("git", "status", "--porcelain"))
    cores = min(os.cpu_count(), 2 * usable_threads())  # compiling gains from both threads of a core
    return {"card": card, "cores": cores, "versions": versions, "commit": commit, "has_changes": has_changes}


def _output(*command):
    """Its first line, or None."""
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=20, check=True
        )
        return done.stdout.partition("\n")[0] or None
    return None
