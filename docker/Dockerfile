# From the repository's root:
#   docker build -f docker/Dockerfile --target api .
#   docker build -f docker/Dockerfile --target worker .
#   docker build -f docker/Dockerfile --target worker --build-arg TORCH=cu130 .
FROM python:3.15-slim AS build
# PyTorch's CUDA wheels carry their own libraries, so one base image serves both.
ARG TORCH=cpu
RUN python -m venv /opt/fedforget
ENV PATH=/opt/fedforget/bin:$PATH
# The floors are pyproject.toml's. An index that is behind them fails here; otherwise the next step
# would quietly replace its build with PyPI's.
RUN pip install --no-cache-dir "torch>=2.10" "torchvision>=0.25" \
    --index-url "https://download.pytorch.org/whl/$TORCH"
COPY . /source
RUN pip install --no-cache-dir /source

FROM python:3.15-slim AS base
RUN useradd --uid 10001 --create-home fedforget && install -d -o fedforget /data
COPY --from=build /opt/fedforget /opt/fedforget
ENV PATH=/opt/fedforget/bin:$PATH FEDFORGET_HOME=/data
USER 10001
ENTRYPOINT ["fedforget"]

FROM base AS worker
CMD ["worker"]

FROM base AS api
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/readyz').raise_for_status()"]
CMD ["serve", "--host", "0.0.0.0"]
