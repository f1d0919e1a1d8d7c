# From the top of the repository: docker build --file deploy/Dockerfile --tag marshalyard:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM debian:bookworm-slim
# The authorities that identity providers and collectors are checked against.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 -m 700 /var/lib/marshalyard
COPY --from=build /installed/bin/yard /usr/bin/yard
USER 65532:65532
ENV XDG_DATA_HOME=/var/lib
ENTRYPOINT ["yard"]
CMD ["serve", "--launcher", "kubernetes", "--listen", "0.0.0.0:50051"]
