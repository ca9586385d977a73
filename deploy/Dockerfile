# The daemon, expertctl and the modules. docs/kubernetes.md has the base images for each vendor.
# Both bases must be the same release of Debian or Ubuntu.
ARG BUILD_IMAGE=debian:12-slim
ARG RUNTIME_IMAGE=debian:12-slim

FROM ${BUILD_IMAGE} AS build
# Such as -DEXPERTD_CUDA=ON, so that a missing toolchain fails the build.
ARG CMAKE_ARGS=""
COPY . /src
# An image is for any card, whichever the machine that builds it has.
RUN EXPERTD_CMAKE_ARGS="-DEXPERTD_TESTS=OFF -DEXPERTD_CUDA_ARCHITECTURES=all \
    -DEXPERTD_HIP_ARCHITECTURES=all ${CMAKE_ARGS}" /src/dev build \
    && /src/deploy/install /src/build /opt/expertd

FROM ${RUNTIME_IMAGE}
COPY --from=build /opt/expertd /opt/expertd
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive xargs -a /opt/expertd/share/expertd/packages \
       apt-get install -qq --no-install-recommends \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 /run/expertd
ENV PATH=/opt/expertd/bin:${PATH}
USER 65532:65532
ENTRYPOINT ["expertd"]
