"""Which ptxas turns Triton's output into machine code.

Before CUDA 13.3 it miscompiles products on Hopper's tensor cores, into illegal accesses or wrong sums: see
triton-lang/triton issue 11366 and pull request 11781. Triton 3.7 brings 12.8 and 13.1.
"""

from importlib.metadata import distributions

from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas_version

from kvtide.support.errors import KvtideError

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
