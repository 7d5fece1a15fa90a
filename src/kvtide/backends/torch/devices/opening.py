"""From a device's name to a device, or to what is missing for it. Importing this imports no torch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from kvtide.backends.torch.devices import probe
from kvtide.support.errors import KvtideError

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
    from kvtide.backends.torch.devices.cuda import CudaDevice

    return CudaDevice(_index(name))


def find_obstacle(name: str) -> str | None:
    """What the device needs and lacks, as the end of a sentence."""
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
    if (index := _index(name)) >= count:
        return f"needs a GPU of that number, but there {'is only cuda:0' if count == 1 else f'are only {count}'}"
    if (capability := torch.cuda.get_device_capability(index)) < LEAST_CAPABILITY:
        return (
            f"needs compute capability {LEAST_CAPABILITY[0]}.0 (Ampere) or newer, "
            f"but {torch.cuda.get_device_name(index)} has {capability[0]}.{capability[1]}"
        )
    from kvtide.backends.torch import assembler

    if not (tool := assembler.find_assembler()):
        return assembler.MISSING
    # A driver loads the machine code of any release with its own major number, or a lower one.
    if (driver := probe.driver_release())[0] < (major := assembler.release_of(tool)[0]):
        return (
            f"needs a driver for CUDA {major} to load what ptxas {tool.version} builds, "
            f"but this one is for CUDA {driver[0]}.{driver[1]}; upgrade NVIDIA's driver"
        )
    return None


def _index(name: str) -> int:
    return int(name.partition(":")[2] or 0)
