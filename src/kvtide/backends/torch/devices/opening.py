"""From a device's name to a device, or to what is missing for it. Importing this imports no torch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from kvtide.backends.torch.devices import probe
from kvtide.support.errors import KvtideError, first_line

if TYPE_CHECKING:
    from kvtide.backends.torch.devices.base import Device

LEAST_CAPABILITY = (8, 0)


def open_device(name: str) -> "Device":
    """`name` is cpu, cuda or cuda:N."""
    if obstacle := find_obstacle(name):
        raise KvtideError(f"--device {name} {obstacle}")
    if name == "cpu":
        from kvtide.backends.torch.devices.base import Device

        return Device()
    _require_age(_index(name))
    from kvtide.backends.torch.assembler import require_toolchain
    from kvtide.backends.torch.devices.cuda import CudaDevice

    try:
        device = CudaDevice(_index(name))
        device.memory(1)
    except RuntimeError as error:
        raise KvtideError(
            f"the GPU cannot be opened ({first_line(error)}); see with nvidia-smi whether it is full or taken, and "
            "stop what else uses it, or choose another with --device cuda:N"
        ) from error
    require_toolchain()
    return device


def find_obstacle(name: str) -> str | None:
    """What must be installed before torch can look at the device, as the end of a sentence."""
    for package in ("torch",) if name == "cpu" else ("torch", "triton"):
        if not find_spec(package):
            return f"needs the package {package}; run: pip install 'kvtide[torch]'"
    if name == "cpu":
        return None
    import torch

    if not torch.version.cuda:
        return f"needs a CUDA build of torch, but {torch.__version__} is not one; install one from pytorch.org"
    if not (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        return (
            f"needs an NVIDIA GPU and a driver for CUDA {torch.version.cuda}, but torch finds none; "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    if _index(name) >= count:
        return f"needs a GPU of that number, but there {'is only cuda:0' if count == 1 else f'are only {count}'}"
    from kvtide.backends.torch import assembler

    return None if assembler.find_assembler() else assembler.MISSING


def _require_age(index: int) -> None:
    import torch

    from kvtide.backends.torch import assembler

    if (capability := torch.cuda.get_device_capability(index)) < LEAST_CAPABILITY:
        raise KvtideError(
            f"the GPU is too old: kvtide needs compute capability {LEAST_CAPABILITY[0]}.0 (Ampere) or newer, but "
            f"{torch.cuda.get_device_name(index)} has {capability[0]}.{capability[1]}; use a newer one or --backend cpu"
        )
    tool = assembler.find_assembler()
    # A driver loads the machine code of any release with its own major number, or a lower one.
    if tool and (driver := probe.driver_release())[0] < (major := assembler.release_of(tool)[0]):
        raise KvtideError(
            f"the GPU needs a driver for CUDA {major} to load what ptxas {tool.version} builds, but this one is for "
            f"CUDA {driver[0]}.{driver[1]}; upgrade NVIDIA's driver, or use --backend cpu"
        )


def _index(name: str) -> int:
    return int(name.partition(":")[2] or 0)
