# docs/install.md says how to build and run this image.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

# The image has glibc, because NVIDIA's library needs it, and a shell, which guards the servers that
# stormgauge starts.
FROM debian:bookworm-slim
# Debian removes a package's old versions, so a pinned version would soon stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home stormgauge \
    && install -d -o stormgauge -g stormgauge /work
COPY --from=build /src/target/release/stormgauge /usr/local/bin/stormgauge
COPY LICENSE /usr/share/doc/stormgauge/LICENSE
# With `--gpus all`, this asks for the library that reads the GPUs, and for nothing that computes.
ENV NVIDIA_DRIVER_CAPABILITIES=utility
USER 1000:1000
WORKDIR /work
# As process 1, stormgauge would get no signal that it does not handle, and would reap no orphans.
ENTRYPOINT ["tini", "--", "stormgauge"]
CMD ["--help"]
