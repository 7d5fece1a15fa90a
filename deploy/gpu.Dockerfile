# kvtide for NVIDIA GPUs. From the root of the checkout: docker build --file deploy/gpu.Dockerfile --tag kvtide:gpu .
# torch's wheels bring CUDA's libraries, and the container runtime brings the driver, so no CUDA base image is needed.
FROM debian:bookworm-slim AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/kvtide && /opt/kvtide/bin/pip install --no-cache-dir '/source[events,redis,s3,torch]'

FROM debian:bookworm-slim
# Triton compiles its launchers when the server starts, with gcc and Python's headers.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3 python3-dev \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home --home-dir /cache kvtide \
 && install --directory --owner kvtide --group kvtide /models /cache
COPY --from=build /opt/kvtide /opt/kvtide
ENV PATH=/opt/kvtide/bin:$PATH HF_HOME=/models KVTIDE_HOME=/cache/kvtide KVTIDE_HOST=0.0.0.0
ENV TRITON_CACHE_DIR=/cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Without a card the start fails, where `auto` would serve slowly on the CPU.
ENV KVTIDE_DEVICE=cuda
USER 10001:10001
WORKDIR /models
VOLUME /models /cache
EXPOSE 8000
ENTRYPOINT ["kvtide", "serve"]
