FROM rust:1.100-slim-trixie AS build
# librdkafka is built from source.
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ make pkg-config libssl-dev zlib1g-dev \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /src
# The whole workspace: Cargo reads every member's manifest, and engine/migrations links to ../migrations.
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --locked --release -p outbox-relay --bin outbox-relay \
 && install -s target/release/outbox-relay /usr/local/bin/

FROM debian:trixie-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates libssl3t64 zlib1g \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin outbox
COPY --from=build /usr/local/bin/outbox-relay /usr/local/bin/
# A numeric UID, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 9464
ENTRYPOINT ["outbox-relay"]
CMD ["run"]
