# From the repository's root: docker build -f docker/Dockerfile --target cpu|gpu|train .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS source
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/ccformer
WORKDIR /source
COPY . .

FROM source AS cpu-packages
# The import fills Numba's cache, so that a server on the same CPU type starts faster.
RUN /opt/ccformer/bin/pip install '.[cpu,grpc]' \
    && /opt/ccformer/bin/python -P -c 'import ccformer.service.context'

# `gpu` brings ONNX Runtime's CUDA libraries, and `train` the PyTorch that the batched engine needs.
FROM source AS gpu-packages
RUN /opt/ccformer/bin/pip install '.[gpu,grpc,train]'

# PyPI's torch carries several GB of CUDA, so the default is PyTorch's CPU build.
FROM source AS train-packages
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN /opt/ccformer/bin/pip install --extra-index-url "${TORCH_INDEX}" '.[cpu,train]'

FROM ${PYTHON_IMAGE} AS base
RUN groupadd --gid 10001 ccformer \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home ccformer \
    && install --directory --mode 700 --owner ccformer --group ccformer /var/lib/ccformer
# On this address the server requires a key or --trust-network.
ENV PATH=/opt/ccformer/bin:${PATH} \
    PYTHONUNBUFFERED=1 \
    CCFORMER_HOME=/var/lib/ccformer \
    CCFORMER_HOST=0.0.0.0 \
    CCFORMER_PORT=8000
VOLUME /var/lib/ccformer
WORKDIR /tmp
ENTRYPOINT ["ccformer"]

FROM base AS train
COPY --from=train-packages /opt/ccformer /opt/ccformer
USER 10001:10001
CMD ["--help"]

FROM base AS server
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-ISc", "import http.client, os; server = http.client.HTTPConnection('127.0.0.1', int(os.environ['CCFORMER_PORT'])); server.request('GET', '/healthz'); raise SystemExit(server.getresponse().status != 200)"]
CMD ["serve"]

FROM server AS gpu
COPY --from=gpu-packages /opt/ccformer /opt/ccformer
RUN find /opt/ccformer -type d -path '*/nvidia/*/lib' > /etc/ld.so.conf.d/nvidia-wheels.conf \
    && ldconfig
ENV CCFORMER_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

# Last, so that it is the default target.
FROM server AS cpu
COPY --from=cpu-packages /opt/ccformer /opt/ccformer
USER 10001:10001
