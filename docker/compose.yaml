# Two replicas behind nginx, on one machine. docs/deploy.md shows how to create the three secrets.
name: ccformer

x-store: &store
  CCFORMER_STORE: redis://default:${VALKEY_PASSWORD:?set it in docker/.env}@valkey:6379/0

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging: {driver: local}  # It rotates; the default driver grows without limit.

x-replica: &replica
  <<: *service
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  environment:
    <<: *store
    CCFORMER_API_KEY: ${CCFORMER_API_KEY:?set it in docker/.env}
    # Passed through if set.
    CCFORMER_RANK_KEY:
    CCFORMER_WRITE_KEY:
    CCFORMER_ACTIONS:
    CCFORMER_THREADS:
    CCFORMER_WORKERS:
    CCFORMER_CACHE_MB:
    CCFORMER_RETENTION_DAYS:
  volumes: [home:/var/lib/ccformer:ro]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 30s
  init: true  # Reaps the children of a worker that crashed.
  depends_on:
    valkey: {condition: service_healthy}

services:
  ccformer-1: *replica
  ccformer-2: *replica

  # Any other command: docker compose run --rm cli models
  cli:
    profiles: [cli]
    build: {context: .., dockerfile: docker/Dockerfile, target: train}
    environment: *store
    volumes: [home:/var/lib/ccformer]
    cap_drop: [ALL]
    depends_on:
      valkey: {condition: service_healthy}

  nginx:
    <<: *service
    image: nginx:1.28-alpine
    ports: ["127.0.0.1:8000:8080"]
    volumes: [./nginx.conf:/etc/nginx/conf.d/default.conf:ro]
    depends_on:
      ccformer-1: {condition: service_healthy}
      ccformer-2: {condition: service_healthy}

  valkey:
    <<: *service
    image: valkey/valkey:8.1-alpine
    command:
      - valkey-server
      - /etc/valkey.conf
      - --requirepass
      - ${VALKEY_PASSWORD}
      - --maxmemory
      - ${VALKEY_MAXMEMORY:-2gb}
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD}
    volumes: [./valkey.conf:/etc/valkey.conf:ro, store:/data]
    healthcheck:
      test: valkey-cli ping | grep -q PONG
      interval: 5s
      start_period: 10m  # It returns LOADING while it replays its log.

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./prometheus:/etc/prometheus:ro, metrics:/prometheus]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in docker/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ccformer.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/ccformer.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/ccformer.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/ccformer.json:ro
      - grafana:/var/lib/grafana

volumes:
  home:
  store:
  metrics:
  grafana:
