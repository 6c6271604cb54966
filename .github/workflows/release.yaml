# Pushing a tag such as v0.2.0 publishes the wheels, the images and the chart. A run that is started
# by hand builds and checks them, and publishes nothing. docs/deploy.md lists the variables.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  PREFIX: ${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH }}
  PUBLISH: ${{ github.event_name == 'push' }}

jobs:
  chart:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.package.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - id: package
        run: |
          version=$(python3 deploy/package_chart.py "$PREFIX" dist)
          if [ "$PUBLISH" = true ] && [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, and the project's version is $version." >&2
            exit 1
          fi
          echo "version=$version" >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with: {name: dist-chart, path: dist}

  wheels:
    needs: chart
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      # The extensions use the stable ABI, so this one wheel serves every later Python.
      - run: pipx run 'cibuildwheel~=3.0' --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_*
          # auditwheel refuses an extension that names no libc, and one of ours needs none.
          CIBW_ENVIRONMENT: LDFLAGS=-Wl,--no-as-needed
          CIBW_TEST_COMMAND: python -P {project}/tests/deploy/check_install.py
      - if: runner.arch == 'X64'
        run: pipx run build --sdist --outdir dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist

  images:
    needs: [chart, wheels]
    strategy:
      matrix:
        arch: [amd64, arm64]
        image: [kvstore, kvstore-vllm]
        extras: ["", ucx]
    runs-on: ${{ matrix.arch == 'arm64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    env:
      EXTRAS: ${{ matrix.extras }}
      TAG: ${{ needs.chart.outputs.version }}${{ matrix.extras && '-' }}${{ matrix.extras }}-${{ matrix.arch }}
      NAME: ${{ matrix.image }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for vLLM's image
        if: matrix.image == 'kvstore-vllm'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - run: docker build -f deploy/Dockerfile --target "$NAME" --build-arg EXTRAS -t built .
      - if: matrix.image == 'kvstore'
        run: |
          docker run --rm --network none -i --entrypoint python3 built - \
            < tests/deploy/check_install.py
      - if: matrix.image == 'kvstore' && matrix.extras == 'ucx'
        run: |
          docker run --rm --network none -i --user 0 --entrypoint python3 built - \
            < tests/deploy/check_ucx_image.py
      - if: matrix.image == 'kvstore-vllm'
        run: docker run --rm --network none --entrypoint python3 built -c 'import kvstore_vllm'
      - if: env.PUBLISH == 'true'
        uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - if: env.PUBLISH == 'true'
        run: docker tag built "$PREFIX/$NAME:$TAG" && docker push "$PREFIX/$NAME:$TAG"

  # The tags that users pull appear only once everything has been built.
  publish:
    if: github.event_name == 'push'
    needs: [chart, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      VERSION: ${{ needs.chart.outputs.version }}
    steps:
      - uses: actions/download-artifact@v4
        with: {pattern: dist-*, merge-multiple: true, path: dist}
      - uses: azure/setup-helm@v4
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: |
          for image in "$PREFIX"/{kvstore,kvstore-vllm}:"$VERSION"{,-ucx}; do
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
      - run: helm push "dist/kvstore-$VERSION.tgz" "oci://$PREFIX/charts"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
