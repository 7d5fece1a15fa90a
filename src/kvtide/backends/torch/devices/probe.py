"""Whether there is a GPU, found out without importing torch, which takes seconds."""

import ctypes
from contextlib import suppress

_DRIVER = "libcuda.so.1"
_MANAGEMENT = "libnvidia-ml.so.1"


def count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES leaves to this process. Without NVIDIA's driver this takes microseconds."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def driver_release() -> tuple[int, int]:
    """The newest CUDA that the driver supports. There must be a driver."""
    version = ctypes.c_int()
    ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def driver_version() -> str:
    """For the keys of what is kept about a card. There must be a driver."""
    build = ctypes.create_string_buffer(96)
    with suppress(OSError):  # a container may be given CUDA without the management library
        library = ctypes.CDLL(_MANAGEMENT)
        library.nvmlInit_v2()
        library.nvmlSystemGetDriverVersion(build, len(build))
    return "{}, CUDA {}.{}".format(build.value.decode(), *driver_release())
