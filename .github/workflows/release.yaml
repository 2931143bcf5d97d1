name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  # Each architecture is built on its own kind of machine, since the image takes that machine's loader and glibc.
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - name: Check the version
        run: |
          grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep -qx "version: ${GITHUB_REF_NAME#v}" charts/shardkeep/Chart.yaml
      - name: Build
        run: |
          make wheel
          docker build --tag "shardkeep:${{ matrix.arch }}" .
          docker save --output "target/wheels/${{ matrix.arch }}.tar" "shardkeep:${{ matrix.arch }}"
      - name: Start each program
        run: |
          python3 -m venv target/try && target/try/bin/pip install --no-deps target/wheels/*.whl
          target/try/bin/shardkeep run --set replicas=2 -- true
          docker run --rm "shardkeep:${{ matrix.arch }}" --version
          for program in shardkeep shardkeep-dynamic; do
            docker run --rm --entrypoint "/opt/shardkeep/bin/$program" "shardkeep:${{ matrix.arch }}" --version
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: target/wheels

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: built
          merge-multiple: true
      - name: Publish
        run: |
          version=${GITHUB_REF_NAME#v}
          registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}
          image=$registry/shardkeep:$version
          sed -i "s|repository: .*|repository: $registry/shardkeep|; s|tag: .*|tag: $version|" charts/shardkeep/values.yaml
          helm package --app-version "$version" charts/shardkeep
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          for arch in amd64 arm64; do
            docker load --input "built/$arch.tar"
            docker tag "shardkeep:$arch" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          helm push "shardkeep-$version.tgz" "oci://$registry/charts"
          gh release create "$GITHUB_REF_NAME" --generate-notes built/*.whl "shardkeep-$version.tgz"
