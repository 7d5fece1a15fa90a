global:
  scrape_interval: 15s
rule_files: [../prometheus-rules.yml]
scrape_configs:
  - job_name: kvtide
    static_configs:
      - targets: ["kvtide:8000"]
