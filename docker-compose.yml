# docker compose --profile cpu up --build
# docker compose --profile cuda up --build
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
  # Nothing asks for a password, so the ports are published on loopback only.
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  volumes:
    - models:/models
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/v2/health/ready"]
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

services:
  cpu:
    <<: *server
    profiles: [cpu]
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

volumes:
  models:
