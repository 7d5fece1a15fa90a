# kvtide with a Redis tier, Prometheus and Grafana. docs/guides/deploying.md says how to start it.
name: kvtide

services:
  kvtide:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    environment:
      KVTIDE_MODEL: ${KVTIDE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      KVTIDE_API_KEY: ${KVTIDE_API_KEY:?choose a key for the server}
      KVTIDE_KV_TIER: redis://redis:6379/0?size=2GiB
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    networks: [default, tier]
    volumes: [models:/models, cache:/cache]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 30m  # the first start downloads the model
    stop_grace_period: 35s  # requests get 20 s, and the tiers 8 s
    restart: unless-stopped
    depends_on: [redis]  # so that it is still there for the last blocks at a stop

  redis:
    image: redis:7
    # Its allocator rounds blocks up by as much as a quarter, so maxmemory is well above the tier's size.
    command: [redis-server, --maxmemory, 3gb, --save, "300", "1"]
    networks: [tier]
    volumes: [redis:/data]
    stop_grace_period: 60s  # to save
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus-rules.yml:/etc/prometheus-rules.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/kvtide.yml:ro
      - ./grafana-provider.yml:/etc/grafana/provisioning/dashboards/kvtide.yml:ro
      - ../grafana-dashboard.json:/etc/grafana/dashboards/kvtide.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

networks:
  tier: {internal: true}  # whoever can write to a tier can change answers, so only kvtide reaches it

volumes: {models: {}, cache: {}, redis: {}, prometheus: {}, grafana: {}}
