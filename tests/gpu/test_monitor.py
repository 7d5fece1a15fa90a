"""The GPU's gauges and warnings, through nvidia-ml-py itself with a scripted card behind it."""

import pynvml
import pytest

from kvtide.backends.torch.devices.monitor import GpuMonitor
from kvtide.server.metrics.gpu import gpu_metrics


class Card:
    """Answers the calls that nvidia-ml-py makes into the driver. An old driver lacks the newer ones."""

    def __init__(self):
        self.celsius, self.reasons, self.lacks = 60, 0, set()

    def find(self, name):
        if name in self.lacks:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return lambda *arguments: self._answer(name.removeprefix("nvmlDeviceGet"), arguments[-1]._obj) or 0

    def _answer(self, name, out):
        fields = {
            "HandleByUUID": {},
            "MemoryInfo": {"used": 3000, "total": 8000},
            "UtilizationRates": {"gpu": 45},
            "Temperature": {"value": self.celsius},
            "TemperatureV": {"temperature": self.celsius},
            "CurrentClocksEventReasons": {"value": self.reasons},
            "CurrentClocksThrottleReasons": {"value": self.reasons},
        }
        for field, value in fields[name].items():
            setattr(out, field, value)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", card.find)
    return card


def gauges(monitor):
    samples = [sample for family in gpu_metrics(monitor) for sample in family.samples]
    assert all(sample.labels == {"device": "cuda:0"} for sample in samples)
    return {sample.name.removeprefix("kvtide_gpu_"): sample.value for sample in samples}


@pytest.mark.parametrize("lacks", [(), ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetCurrentClocksEventReasons")])
def test_the_gauges_are_read_from_new_and_old_drivers(card, lacks):
    card.lacks = set(lacks)
    monitor = GpuMonitor.start("cuda:0", "GPU-1")
    monitor.close()
    assert gauges(monitor) == {
        "memory_used_bytes": 3000,
        "memory_total_bytes": 8000,
        "utilization": 0.45,
        "temperature_celsius": 60,
        "throttled": 0,
    }


def test_what_a_card_does_not_tell_is_left_out(card):
    card.lacks = {"nvmlDeviceGetUtilizationRates", "nvmlDeviceGetMemoryInfo"}
    assert list(gauges(GpuMonitor(pynvml, "cuda:0", "GPU-1"))) == ["temperature_celsius", "throttled"]


def test_heat_is_logged_once_until_the_card_has_cooled(card, caplog):
    monitor = GpuMonitor(pynvml, "cuda:0", "GPU-1")
    for card.celsius in (80, 81, 85, 79, 82, 70, 83):
        monitor.poll()
    assert caplog.messages == [f"GPU cuda:0 is at {celsius} °C, above 80; check its cooling" for celsius in (81, 83)]


def test_throttling_is_logged_once_but_not_for_the_usual_power_cap(card, caplog):
    monitor, throttled = GpuMonitor(pynvml, "cuda:0", "GPU-1"), []
    heat, power_cap = pynvml.nvmlClocksEventReasonSwThermalSlowdown, pynvml.nvmlClocksEventReasonSwPowerCap
    for card.reasons in (power_cap, heat, 0, heat | power_cap):
        monitor.poll()
        throttled.append(gauges(monitor)["throttled"])
    assert throttled == [0, 1, 0, 1]
    assert caplog.messages == ["GPU cuda:0 is throttled by heat, so steps are slower"]


def test_the_server_goes_on_without_the_management_library(card, caplog):
    card.lacks = {"nvmlDeviceGetHandleByUUID"}
    assert GpuMonitor.start("cuda:0", "GPU-1") is None
    assert "no GPU metrics" in caplog.text
    assert not gauges(None)
