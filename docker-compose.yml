# docker compose --profile cpu up --build
# docker compose --profile cuda up --build
# docker compose --profile gaudi up --build
# Add --profile monitoring for Prometheus and Grafana.
name: nereid

x-server: &server
  build: .
  image: nereid
  init: true
  restart: unless-stopped
  # Triton's Python backend passes tensors through shared memory, and Docker's default is 64 MB.
  shm_size: 1gb
  # Longer than NEREID_DRAIN_SECONDS and Triton's exit together.
  stop_grace_period: 30s
  # Without NEREID_API_KEY nothing asks for a password, so these are published on loopback only.
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
    - 127.0.0.1:9000:9000
  # One name for Prometheus, whichever profile runs.
  networks:
    default:
      aliases: [nereid]
  volumes:
    - models:/models
  healthcheck: &health
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/health"]
    interval: 10s
    timeout: 5s
    # For the first download of a model.
    start_period: 15m

# A name without a value is taken from your shell, if it is set there.
x-settings: &settings
  HF_TOKEN:
  NEREID_MODEL:
  NEREID_REVISION:
  NEREID_DTYPE:
  NEREID_KV_CACHE_TOKENS:
  NEREID_API_KEY:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build:
      context: .
      dockerfile: Dockerfile.cpu
      args: [TORCH_SOURCE]
    image: nereid-cpu
    environment:
      <<: *settings
      NEREID_DEVICE: cpu

  cuda:
    <<: *server
    profiles: [cuda]
    environment:
      <<: *settings
      NEREID_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  gaudi:
    <<: *server
    profiles: [gaudi]
    build:
      context: .
      dockerfile: Dockerfile.gaudi
    image: nereid-gaudi
    runtime: habana
    ipc: host
    cap_add: [SYS_NICE]
    environment:
      <<: *settings
      NEREID_DEVICE: hpu
      NEREID_TENSOR_PARALLEL:
      NEREID_REPLICAS:
      HABANA_VISIBLE_DEVICES: ${HABANA_VISIBLE_DEVICES:-all}
      HABANA_VISIBLE_MODULES:
      OMPI_MCA_btl_vader_single_copy_mechanism: none
      PT_HPU_LAZY_MODE: ${PT_HPU_LAZY_MODE:-0}
      QUANT_CONFIG:
      BATCH_BUCKET_SIZE:
      PREFILL_BATCH_BUCKET_SIZE:
      PAD_SEQUENCE_TO_MULTIPLE_OF:
      MAX_TOTAL_TOKENS:
      ENABLE_HPU_GRAPH:
      LIMIT_HPU_GRAPH:
      WARMUP_ENABLED:
      DBG_TRACE_FILENAME:
      PROF_WAITSTEP:
      PROF_WARMUPSTEP:
      PROF_STEP:
      PROF_RANKS:
      PROF_RECORD_SHAPES:
      PROF_PATH:
    healthcheck:
      <<: *health
      # The download, and a warm-up of up to NEREID_WARMUP_SECONDS.
      start_period: 45m

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    # Anyone who reaches the port may look, and there is no admin with a default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/nereid.json
    volumes:
      - ./deploy/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/nereid.yml:ro
      - ./deploy/monitoring/provider.yml:/etc/grafana/provisioning/dashboards/nereid.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/nereid.json:ro

volumes:
  models:
  metrics:
