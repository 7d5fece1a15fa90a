# kvtide for CPUs. From the root of the checkout: docker build --file deploy/Dockerfile --tag kvtide .
FROM debian:bookworm-slim AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv
COPY . /source
# The wheel has kernels for every instruction set, so the image does not depend on the builder's processor.
RUN python3 -m venv /opt/kvtide && /opt/kvtide/bin/pip install --no-cache-dir '/source[events,redis,s3]'

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home --home-dir /cache kvtide \
 && install --directory --owner kvtide --group kvtide /models /cache
COPY --from=build /opt/kvtide /opt/kvtide
ENV PATH=/opt/kvtide/bin:$PATH HF_HOME=/models KVTIDE_HOME=/cache/kvtide KVTIDE_HOST=0.0.0.0
USER 10001:10001
WORKDIR /models
VOLUME /models /cache
EXPOSE 8000
ENTRYPOINT ["kvtide", "serve"]
