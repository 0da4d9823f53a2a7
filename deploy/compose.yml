# MODEL=$PWD/models/mnist NAME=mnist docker compose -f deploy/compose.yml up --scale worker=2
name: tensorq

x-tensorq: &tensorq
  build: { context: .., dockerfile: deploy/Dockerfile }
  restart: unless-stopped
  stop_grace_period: 30s # Above --grace.
  depends_on:
    redis: { condition: service_healthy }
  environment:
    REDIS_URL: redis://redis:6379
    TENSORQ_MODELS: ${NAME:-model}=/model

services:
  redis:
    image: redis:8
    command: >-
      redis-server --appendonly yes --appendfsync always
      --maxmemory 1gb --maxmemory-policy noeviction
    restart: unless-stopped
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s

  worker:
    <<: *tensorq
    volumes: ["${MODEL:?set MODEL to a SavedModel's folder}:/model:ro"]

  bulk:
    <<: *tensorq
    command: ["bulk", "worker"]

  gateway:
    <<: *tensorq
    # The ports are published on the host's loopback only. Set the token before widening that.
    command: ["gateway", "--host", "0.0.0.0", "--no-auth"]
    environment:
      REDIS_URL: redis://redis:6379
      TENSORQ_GATEWAY_TOKEN: ${TENSORQ_GATEWAY_TOKEN:-}
    ports: ["127.0.0.1:8501:8501", "127.0.0.1:8500:8500"]

volumes:
  redis:
