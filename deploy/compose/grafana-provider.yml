apiVersion: 1
providers:
  - {name: kvtide, type: file, options: {path: /etc/grafana/dashboards}}
