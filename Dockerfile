FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/kernmill \
    && /opt/kernmill/bin/pip install --no-cache-dir -c requirements.lock .

FROM python:3.11-slim
RUN useradd --create-home --uid 10001 kernmill \
    && install -d -o kernmill -g kernmill /data /cache
COPY --from=build /opt/kernmill /opt/kernmill
# The solver is compiled for the processor it runs on, so that happens at first start, into /cache.
ENV PATH=/opt/kernmill/bin:$PATH \
    KERNMILL_DATA_DIR=/data \
    XDG_CACHE_HOME=/cache \
    PYTHONUNBUFFERED=1
VOLUME /data
USER 10001
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["kernmill"]
CMD ["serve", "--host", "0.0.0.0"]
