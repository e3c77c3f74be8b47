# docker compose up                        Jaeger: UI on 16686, OTLP on 4317 (gRPC) and 4318 (HTTP)
# docker compose --profile mlflow up       adds an MLflow server on 5000
# docker compose --profile collector up    adds a Collector on 14317 and 14318, as the gateway for many hosts
#
# Nothing here asks for a password, so ports are open to this machine only. BIND=0.0.0.0 opens them to the network.
name: otel-rollout

services:
  jaeger:
    # Its built-in configuration keeps the latest 100,000 traces in memory.
    # Badger would outlive a restart, but it silently drops any span with an attribute over 65 kB.
    image: jaegertracing/jaeger:2.20.0
    restart: unless-stopped
    ports:
      - ${BIND:-127.0.0.1}:16686:16686
      - ${BIND:-127.0.0.1}:4317:4317
      - ${BIND:-127.0.0.1}:4318:4318
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]
      interval: 10s

  mlflow:
    profiles: [mlflow]
    image: ghcr.io/mlflow/mlflow:v3.18.2
    restart: unless-stopped
    command: mlflow server --host 0.0.0.0 --port 5000 --backend-store-uri sqlite:////data/mlflow.db --artifacts-destination /data/artifacts
    environment:
      # MLflow answers 403 to any other name in the Host header, and to its own page at any address but localhost.
      # With BIND set, other hosts come under names that are not known here.
      MLFLOW_SERVER_ALLOWED_HOSTS: ${MLFLOW_SERVER_ALLOWED_HOSTS:-localhost:*,127.0.0.1:*,mlflow:*${BIND:+,*}}
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: ${MLFLOW_SERVER_CORS_ALLOWED_ORIGINS:-${BIND:+http://*:5000}}
    ports:
      - ${BIND:-127.0.0.1}:5000:5000
    volumes:
      - mlflow:/data
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5000/health')"]
      interval: 10s
      start_period: 60s

  # No health check: this image has no shell and no other program to run one.
  collector:
    profiles: [collector]
    image: otel/opentelemetry-collector-contrib:0.159.0
    restart: unless-stopped
    depends_on:
      collector-volume:
        condition: service_completed_successfully
    ports:
      - ${BIND:-127.0.0.1}:14317:4317
      - ${BIND:-127.0.0.1}:14318:4318
    volumes:
      - ./deploy/collector.yaml:/etc/otelcol-contrib/config.yaml:ro
      - collector-queue:/queue

  # A new volume belongs to root, and the Collector runs as user 10001.
  collector-volume:
    profiles: [collector]
    image: busybox:1.37.0
    command: chown 10001:10001 /queue
    volumes:
      - collector-queue:/queue

volumes:
  mlflow:
  collector-queue:
