"""The GPU's own gauges."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from kvtide.backends.torch.devices.monitor import GpuMonitor


def gpu_metrics(monitor: GpuMonitor | None) -> Iterator[Metric]:
    if monitor is None:
        return
    reading = monitor.reading
    for name, text, value in (
        ("kvtide_gpu_memory_used_bytes", "The GPU's memory in use, by all processes.", reading.used_bytes),
        ("kvtide_gpu_memory_total_bytes", "The GPU's memory.", reading.total_bytes),
        ("kvtide_gpu_utilization", "Share of the time in which a kernel ran, 0 to 1.", reading.utilization),
        ("kvtide_gpu_temperature_celsius", "The GPU's temperature.", reading.celsius),
        ("kvtide_gpu_throttled", "1 while heat or the power supply slows the GPU's clocks.", reading.is_throttled),
    ):
        if value is not None:
            family = GaugeMetricFamily(name, text, labels=["device"])
            family.add_metric([monitor.device], float(value))
            yield family
