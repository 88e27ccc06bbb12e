name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # CMake takes the C++ libraries from this release's packages.
    container: debian:12
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - run: apt-get update && apt-get install -y bzip2 ca-certificates ccache cmake g++ git make
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tests
          create-args: python=3.12 pip
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: scripts/build_wheels.sh
      - name: Test the wheels
        env:
          QUENCH_WHEELS: dist
        run: |
          pip install pytest onnxruntime 'torch==2.11.*'
          python -m pytest --noconftest -m packaging -k wheel \
            tests/python/test_packaging.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md dist/*
