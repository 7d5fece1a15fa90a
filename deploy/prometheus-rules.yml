# Alerts for kvtide. List this file under rule_files in prometheus.yml. docs/guides/operations.md has the remedies.
groups:
  - name: kvtide
    rules:
      - alert: KvtideThrashing
        expr: avg_over_time(kvtide_thrashing[10m]) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The KV cache on {{ $labels.instance }} evicts blocks and soon computes them again.
          description: Raise --kv-cache-memory-bytes, add a --kv-tier, or use a smaller --kv-cache-dtype.

      - alert: KvtideTierFailing
        # A tier that fails now and then is up at most scrapes, so its errors count too.
        expr: |
          kvtide_tier_up == 0
            or sum without (operation) (increase(kvtide_tier_errors_total[5m])) > 10
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The tier {{ $labels.tier }} is failing on {{ $labels.instance }}.
          description: Its blocks are computed instead, which is slower. The server's log names the cause.

      - alert: KvtideQueueFull
        expr: |
          vllm:num_requests_waiting >= 0.9 * kvtide_max_waiting_requests
            or sum without (outcome) (increase(kvtide_requests_total{outcome="refused"}[2m])) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The queue on {{ $labels.instance }} is full, or nearly; further requests get status 429.
          description: Add replicas, or find what slows the server. A longer queue only makes clients wait longer.

      - alert: KvtideGpuHot
        expr: kvtide_gpu_temperature_celsius > 80
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.device }} on {{ $labels.instance }} is at {{ $value }} °C.
          description: It slows down as it gets hotter. Check its cooling, or lower its power limit.
