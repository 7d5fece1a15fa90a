"""Whether there is a GPU, found out without importing torch, which takes seconds."""

import ctypes

_DRIVER = "libcuda.so.1"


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
