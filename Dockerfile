# Untested: no container engine has built this file. docs/install.md has the commands.
FROM debian:12 AS build
RUN apt-get update -qq && \
    apt-get install -qq --no-install-recommends ca-certificates cmake g++ ninja-build python3 python3-venv
WORKDIR /src
COPY . .
RUN scripts/package.sh tarball && mkdir /opt/stretto && tar -xzf dist/stretto-*.tar.gz --strip-components=1 -C /opt/stretto

# The program needs nothing of CUDA but the driver, which `docker run --gpus` brings in.
FROM debian:12-slim
RUN apt-get update -qq && \
    apt-get install -qq --no-install-recommends ca-certificates libcurl4 libssl3 && \
    rm -rf /var/lib/apt/lists/* && \
    useradd --create-home --uid 1000 stretto && \
    install -d -o stretto -g stretto /cache
COPY --from=build /opt/stretto /opt/stretto
ENV PATH=/opt/stretto/bin:$PATH HF_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER stretto
EXPOSE 8080
ENTRYPOINT ["stretto"]
CMD ["--help"]
