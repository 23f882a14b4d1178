# docker/make-secrets.sh && docker compose -f docker/compose.yaml up
# Add `--profile gpu` for a CUDA worker, with WORKER_QUEUE=cpu to keep training off the other one.
name: fedforget

x-service: &service
  restart: unless-stopped
  environment:
    FEDFORGET_DATABASE_URL: postgresql://fedforget:${POSTGRES_PASSWORD:?run docker/make-secrets.sh}@postgres/fedforget
    FEDFORGET_BROKER_URL: redis://:${REDIS_PASSWORD:?run docker/make-secrets.sh}@redis/0
    FEDFORGET_STORE_URL: http://fedforget:${STORE_PASSWORD:?run docker/make-secrets.sh}@store:9000/fedforget
    FEDFORGET_ADMIN_TOKEN: ${FEDFORGET_ADMIN_TOKEN:?run docker/make-secrets.sh}
    FEDFORGET_KEY_PASSPHRASE: ${FEDFORGET_KEY_PASSPHRASE:?run docker/make-secrets.sh}
    FEDFORGET_ARCHITECTURES: ${FEDFORGET_ARCHITECTURES:-}
    FEDFORGET_QUEUE: ${WORKER_QUEUE:-}
    # Whose X-Forwarded-Proto to believe. A proxy on the host arrives from the network's gateway.
    FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-127.0.0.1}
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }
    store: { condition: service_healthy }

services:
  api:
    <<: *service
    build: { context: .., dockerfile: docker/Dockerfile, target: api }
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *service
    build: { context: .., dockerfile: docker/Dockerfile, target: worker }

  gpu-worker:
    <<: *service
    profiles: [gpu]
    build: { context: .., dockerfile: docker/Dockerfile, target: worker, args: { TORCH: cu130 } }
    command: [worker, --queue, gpu]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: fedforget
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fedforget]
      interval: 5s

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  store:
    # MinIO publishes no images any more. This is a maintained fork; any S3 store serves.
    image: ${STORE_IMAGE:-pgsty/silo}
    restart: unless-stopped
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: fedforget
      MINIO_ROOT_PASSWORD: ${STORE_PASSWORD}
      MINIO_UPDATE: "off"
    volumes: ["store:/data"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/ready"]
      interval: 5s

volumes:
  postgres:
  store:
