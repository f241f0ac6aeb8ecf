# The image that `kubernetes.pdctl_image` names: the proxy, and the files that engines get from it.
#   docker build -t REGISTRY/pdctl:TAG .
# vLLM's CPU image with NIXL, which the official one lacks and the split layout needs:
#   docker build --target engine-cpu -t REGISTRY/vllm-cpu-nixl:TAG .

# vLLM 0.32.0 fails on Arm.
FROM docker.io/vllm/vllm-openai-cpu:v0.32.0 AS vllm-cpu-amd64
FROM docker.io/vllm/vllm-openai-cpu:v0.33.0 AS vllm-cpu-arm64

FROM vllm-cpu-${TARGETARCH:-amd64} AS engine-cpu
# Without --no-deps, NIXL would ask for torch and could replace the image's CPU build.
RUN uv pip install --no-cache --no-deps nixl==1.5.0 nixl-cu13==1.5.0

FROM docker.io/library/python:3.12-slim-bookworm AS build
WORKDIR /source
COPY requirements/run.txt .
RUN python -m venv /opt/pdctl && /opt/pdctl/bin/pip install --no-cache-dir --require-hashes -r run.txt
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY pdctl pdctl
RUN /opt/pdctl/bin/pip install --no-cache-dir --no-deps --no-build-isolation .

FROM docker.io/library/python:3.12-slim-bookworm AS pdctl
COPY --from=build /opt/pdctl /opt/pdctl
ENV PATH=/opt/pdctl/bin:$PATH PYTHONUNBUFFERED=1
USER 2000:2000
EXPOSE 8000
ENTRYPOINT ["pdctl"]
CMD ["--help"]
