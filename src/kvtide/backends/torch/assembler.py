"""Triton's tools: a C compiler for its launchers, and the ptxas that turns its output into machine code.

Before CUDA 13.3, ptxas miscompiles products on Hopper's tensor cores, into illegal accesses or wrong sums.
Triton 3.6 and 3.7 use 12.8 there.
"""

from importlib.metadata import distributions
from subprocess import CalledProcessError

from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas_version
from triton.runtime import driver

from kvtide.support.errors import KvtideError, first_line

LEAST_RELEASE = (13, 3)
PACKAGE = "nvidia-cuda-nvcc"
MISSING = (
    f"needs ptxas {LEAST_RELEASE[0]}.{LEAST_RELEASE[1]} or newer, since older ones miscompile the kernels; "
    f"run: pip install '{PACKAGE}>={LEAST_RELEASE[0]}.{LEAST_RELEASE[1]},<{LEAST_RELEASE[0] + 1}'"
)


def find_assembler() -> knobs.NvidiaTool | None:
    """The first that is new enough: Triton's own choice, which follows TRITON_PTXAS_PATH, or NVIDIA's package's."""
    files = [file for package in distributions(name=PACKAGE) for file in package.files or () if file.name == "ptxas"]
    tools = [knobs.nvidia.ptxas, *(knobs.NvidiaTool.from_path(str(file.locate())) for file in files)]
    return next((tool for tool in tools if tool and release_of(tool) >= LEAST_RELEASE), None)


def select_assembler() -> None:
    """For every architecture, and the whole process: Triton has no setting for one kernel."""
    if not (tool := find_assembler()):
        raise KvtideError(f"the GPU {MISSING}")
    knobs.nvidia.ptxas = knobs.nvidia.ptxas_blackwell = tool.path
    # It is part of the key in Triton's cache, where a stale one would find what the old assembler built.
    get_ptxas_version.cache_clear()


def release_of(tool: knobs.NvidiaTool) -> tuple[int, ...]:
    return tuple(map(int, tool.version.split(".")))


def require_toolchain() -> None:
    """Triton builds a module at its first use, which would otherwise come after the weights are read."""
    try:
        driver.active.get_current_target()
    except (RuntimeError, OSError, CalledProcessError, AssertionError) as error:
        raise KvtideError(f"the GPU's kernels {explain_toolchain(error)}") from error


def explain_toolchain(error: BaseException) -> str:
    cause = f"{error.cmd[0]} failed" if isinstance(error, CalledProcessError) else first_line(error)
    return (
        f"cannot be built ({cause}); install a C compiler and Python's headers, such as gcc and python3-dev, and let "
        f"Triton write to {knobs.cache.dir} or set TRITON_CACHE_DIR"
    )
