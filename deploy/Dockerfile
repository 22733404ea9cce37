# The agent, with NIXL and the RDMA drivers. From the repository's root:
#   docker build -f deploy/Dockerfile -t kvferry:0.1.0 .
# Not run: this file has not been built with a container engine.

FROM rust:1-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends libclang-dev libhwloc-dev libudev-dev python3-pip
# The release that scripts/lib/setup.sh names. Only its C libraries are used.
RUN pip download --no-deps --only-binary :all: --python-version 3.12 -d /tmp/wheel nixl-cu12==1.5.2 \
    && python3 -m zipfile -e /tmp/wheel/*.whl /opt/nixl \
    && rm -rf /opt/nixl/nixl_ep*
COPY . /src
RUN cargo install --locked --path /src/agent --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers libhwloc15 libssl3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/nixl /opt/nixl
COPY --from=build /usr/local/bin/kvferry /usr/local/bin/kvferry
ENV KVFERRY_NIXL_DIR=/opt/nixl \
    KVFERRY_IDENTITY=/etc/kvferry/identity \
    KVFERRY_SOCKET=/run/kvferry/agent.sock \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 7470/udp 7470/tcp
ENTRYPOINT ["kvferry"]
CMD ["agent"]
