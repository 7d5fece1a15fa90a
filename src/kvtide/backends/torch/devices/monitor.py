"""A GPU's memory, load and heat, from NVIDIA's management library. Importing this imports no torch."""

import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

HOT_CELSIUS = 80
POLL_SECONDS = 5.0
_COOL_CELSIUS = HOT_CELSIUS - 3  # so that a card which hovers at the limit does not fill the log
_CALM_POLLS = 12  # likewise for throttling, which comes and goes
# Bits of nvmlClocksEventReasons. The software power cap is left out: a busy card in good health is always at it.
_THROTTLES = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}

logger = logging.getLogger(__name__)


class Reading(NamedTuple):
    """None where the card does not tell."""

    used_bytes: int | None
    total_bytes: int | None
    utilization: float | None  # 0 to 1
    celsius: int | None
    is_throttled: bool | None


class GpuMonitor:
    """Polls on its own thread, so that it warns without a scrape, and a stuck driver holds up no scrape."""

    def __init__(self, library: Any, device: str, uuid: str) -> None:
        library.nvmlInit()
        self.device = device
        self._library = library
        self._handle = library.nvmlDeviceGetHandleByUUID(uuid)  # CUDA and this library number the cards differently
        self._is_hot, self._calm_polls = False, _CALM_POLLS
        self._closed = threading.Event()
        self.poll()

    @classmethod
    def start(cls, device: str, uuid: str) -> Self | None:
        try:
            import pynvml
        except ImportError:
            logger.warning("no GPU metrics or heat warnings without nvidia-ml-py; run: pip install 'kvtide[torch]'")
            return None
        try:
            monitor = cls(pynvml, device, uuid)
        except pynvml.NVMLError as error:
            logger.warning("no GPU metrics or heat warnings: NVIDIA's management library says %r", str(error))
            return None
        threading.Thread(target=monitor._watch, name="kvtide-gpu-monitor", daemon=True).start()
        return monitor

    def poll(self) -> None:
        library, handle = self._library, self._handle
        memory = self._ask(lambda: library.nvmlDeviceGetMemoryInfo(handle))
        # Each of these has a newer name, which older drivers lack.
        celsius = self._ask(
            lambda: library.nvmlDeviceGetTemperatureV(handle, library.NVML_TEMPERATURE_GPU),
            lambda: library.nvmlDeviceGetTemperature(handle, library.NVML_TEMPERATURE_GPU),
        )
        reasons = self._ask(
            lambda: library.nvmlDeviceGetCurrentClocksEventReasons(handle),
            lambda: library.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        )
        causes = sorted({cause for bit, cause in _THROTTLES.items() if bit & (reasons or 0)})
        self.reading = Reading(
            used_bytes=None if memory is None else memory.used,
            total_bytes=None if memory is None else memory.total,
            utilization=self._ask(lambda: library.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
            celsius=celsius,
            is_throttled=None if reasons is None else bool(causes),
        )
        if celsius is not None:
            if celsius > HOT_CELSIUS and not self._is_hot:
                logger.warning("GPU %s is at %d °C, above %d; check its cooling", self.device, celsius, HOT_CELSIUS)
            self._is_hot = celsius > (_COOL_CELSIUS if self._is_hot else HOT_CELSIUS)
        if causes and self._calm_polls >= _CALM_POLLS:
            logger.warning("GPU %s is throttled by %s, so steps are slower", self.device, " and ".join(causes))
        self._calm_polls = 0 if causes else self._calm_polls + 1

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self.poll()

    def _ask(self, *ways: Callable[[], Any]) -> Any:
        for way in ways:
            try:
                return way()
            except (self._library.NVMLError, AttributeError):
                continue
        return None
