# A tag vX.Y.Z makes a release: the wheel, the images and the chart. Run by hand, it builds and
# tests the same, and publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  PUBLISH: ${{ github.event_name == 'push' }}

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.read.outputs.version }}
      registry: ${{ steps.read.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
      - id: read
        name: Check that the tag, the project and the chart agree
        run: |
          version=$(sed -n 's/^project(expertd VERSION \([0-9.]*\).*/\1/p' CMakeLists.txt)
          grep -Fx "version: $version" deploy/chart/Chart.yaml
          grep -Fx "appVersion: \"$version\"" deploy/chart/Chart.yaml
          if [[ $PUBLISH == true && $GITHUB_REF_NAME != "v$version" ]]; then
            echo "The tag is $GITHUB_REF_NAME, but CMakeLists.txt has $version" >&2
            exit 1
          fi
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  # The oldest distribution that has the libraries, since the wheel needs about its glibc.
  wheel:
    needs: version
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - name: Install git and CUDA's compiler
        run: |
          apt-get update -qq
          apt-get install -qq ca-certificates curl git
          curl -fsSLO https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg --install cuda-keyring_1.1-1_all.deb
          apt-get update -qq
          apt-get install -qq cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-documentation-13-0
      - uses: actions/checkout@v5
      - run: ./dev wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  try-wheel:
    needs: wheel
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        image: ["debian:12", "debian:13", "ubuntu:22.04", "ubuntu:24.04"]
    container: ${{ matrix.image }}
    steps:
      - run: apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq python3-venv
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - name: With only Python
        run: |
          python3 -m venv /tmp/venv
          /tmp/venv/bin/pip install dist/*.whl
          /tmp/venv/bin/python tests/deploy/check_wheel.py
      - name: Beside torch and grpcio
        run: |
          /tmp/venv/bin/pip install torch grpcio
          /tmp/venv/bin/python tests/deploy/check_wheel.py --beside=before
          /tmp/venv/bin/python tests/deploy/check_wheel.py --beside=after

  try-source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: ./dev demo

  images:
    needs: [version, try-wheel, try-source]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - name: expertd
            file: deploy/Dockerfile
            context: .
          - name: expertd-cuda
            file: deploy/Dockerfile
            context: .
            arguments: |
              BUILD_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu24.04
              RUNTIME_IMAGE=ubuntu:24.04
              CMAKE_ARGS=-DEXPERTD_CUDA=ON
          - name: vllm-expertd
            file: deploy/vllm.Dockerfile
            context: dist
    steps:
      - name: Make room for the base images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache/CodeQL
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - if: env.PUBLISH == 'true'
        uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        with:
          file: ${{ matrix.file }}
          context: ${{ matrix.context }}
          build-args: ${{ matrix.arguments }}
          tags: ${{ needs.version.outputs.registry }}/${{ matrix.name }}:${{ needs.version.outputs.version }}
          push: ${{ env.PUBLISH }}

  release:
    needs: [version, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      REGISTRY: ${{ needs.version.outputs.registry }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - name: Package the chart, with the image just built
        run: |
          sed -i "s|^  repository: expertd$|  repository: $REGISTRY/expertd|" deploy/chart/values.yaml
          for values in deploy/chart/ci/*.yaml; do helm lint deploy/chart --values "$values"; done
          helm package deploy/chart --destination dist
      - if: env.PUBLISH == 'true'
        name: Publish
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "dist/expertd-$VERSION.tgz" "oci://$REGISTRY/charts"
          gh release create "v$VERSION" dist/* --verify-tag --notes "CHANGELOG.md says what has changed."
