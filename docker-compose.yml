# Put a unique project name and two secrets in .env, then start it:
#   printf '%s=%s\n' KERNMILL_COMPOSE_PROJECT kernmill-$(openssl rand -hex 4) POSTGRES_PASSWORD $(openssl rand -hex 24) KERNMILL_ADMIN_KEY $(openssl rand -hex 24) > .env
#   docker compose up --build --scale worker=2

# Volumes belong to the project name. With a fixed name, or Compose's default of the directory's
# name, `docker compose down -v` in one clone could delete the database of another.
name: >-
  ${KERNMILL_COMPOSE_PROJECT:?Set it in .env. To keep the data of a deployment from release 0.4.0
  or earlier, set KERNMILL_COMPOSE_PROJECT=kernmill in that directory only. For a new deployment,
  choose a name that no other Compose project on this host has.}

x-kernmill: &kernmill
  build: .
  init: true
  restart: unless-stopped
  volumes:
    - compiled:/cache
    - data:/data
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

x-stores: &stores
  # The password travels apart from the URL, so that it may hold any character.
  KERNMILL_DATABASE_URL: postgresql://kernmill@postgres/kernmill
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
  KERNMILL_REDIS_URL: redis://redis

services:
  api:
    <<: *kernmill
    command: [serve, --host, 0.0.0.0, --workers, "0"]
    environment:
      <<: *stores
      KERNMILL_ADMIN_KEY: ${KERNMILL_ADMIN_KEY:?Set KERNMILL_ADMIN_KEY in .env}
      KERNMILL_API_PROCESSES: ${KERNMILL_API_PROCESSES:-1}
    ports:
      - ${KERNMILL_BIND:-127.0.0.1:8000}:8000

  worker:
    <<: *kernmill
    command: [worker]
    environment:
      <<: *stores
      KERNMILL_THREADS: ${KERNMILL_WORKER_THREADS:-}
    healthcheck:
      # Healthy while a worker on this host is registered with RQ.
      test:
        - CMD
        - python
        - -c
        - >-
          import os, socket, sys, redis, rq;
          workers = rq.Worker.all(redis.from_url(os.environ["KERNMILL_REDIS_URL"]));
          sys.exit(socket.gethostname() not in [worker.hostname for worker in workers])
      interval: 30s
      timeout: 10s
      start_period: 5m

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: kernmill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, which the temporary server of a first start does not listen on.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kernmill]
      interval: 3s
      retries: 20

  redis:
    # It holds only job ids. Any that it loses are queued again from Postgres.
    image: redis:7
    restart: unless-stopped
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 3s
      retries: 20

volumes:
  compiled:
  data:
  postgres:
  redis:
