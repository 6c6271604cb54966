# KVSTORE_TOKEN=... docker compose -f deploy/compose.yaml up --build
name: kvstore

x-shard: &shard
  build: &build {context: .., dockerfile: deploy/Dockerfile}
  environment:
    KVSTORE_TOKEN: ${KVSTORE_TOKEN:?set it to a secret of your choice, which clients will show}
    KVSTORE_ADMIN_TOKEN: ${KVSTORE_ADMIN_TOKEN:-}
    KVSTORE_MEMORY: ${KVSTORE_MEMORY:-1GiB}
    KVSTORE_DISK: /data:${DISK_SIZE:-4GiB}
    KVSTORE_REDIS: redis://redis:6379/0
    KVSTORE_LOG_FORMAT: json
  depends_on: [redis]
  healthcheck: {test: [CMD, kvstore, status], interval: 30s, timeout: 20s}
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 30s

services:
  shard-1:
    <<: *shard
    volumes: [disk-1:/data]
    ports: ["127.0.0.1:7400:7400"]
  shard-2:
    <<: *shard
    volumes: [disk-2:/data]
  shard-3:
    <<: *shard
    volumes: [disk-3:/data]
  forecast:
    build: *build
    command: [forecast, "shard-1:7400", --metrics, "0.0.0.0:9400"]
    environment:
      KVSTORE_TOKEN: ${KVSTORE_TOKEN}
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
  redis:
    image: redis:7.2
    command: [redis-server, --save, "", --protected-mode, "no"]
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v2.53.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    configs:
      - {source: prometheus, target: /etc/prometheus/prometheus.yml}
      - {source: alerts, target: /etc/prometheus/alerts.yaml}
    volumes: [prometheus:/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped
  grafana:
    image: grafana/grafana:11.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/kvstore.json
    configs:
      - {source: datasource, target: /etc/grafana/provisioning/datasources/prometheus.yaml}
      - {source: dashboard, target: /etc/grafana/kvstore.json}
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes: {disk-1: {}, disk-2: {}, disk-3: {}, prometheus: {}}

configs:
  alerts: {file: helm/kvstore/files/alerts.yaml}
  dashboard: {file: helm/kvstore/files/dashboard.json}
  prometheus:
    content: |
      global: {scrape_interval: 2s, evaluation_interval: 15s}
      rule_files: [alerts.yaml]
      scrape_configs:
        - job_name: kvstore
          static_configs:
            - targets: ["shard-1:9400", "shard-2:9400", "shard-3:9400"]
        - job_name: kvstore-forecast
          static_configs:
            - targets: ["forecast:9400"]
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - {name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090", isDefault: true}
