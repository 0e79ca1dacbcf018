name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: "0"

defaults:
  run:
    shell: bash

jobs:
  # Lints, and every test against its oracle.
  full:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for PyTorch and the builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Take the Rust whose lints the code is written for
        run: rustup default 1.95.0
      - run: .ci/run

  platform:
    strategy:
      fail-fast: false
      matrix:
        # A wheel needs the C library that it was built with, so these are the oldest Ubuntu.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-14, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup update --no-self-update stable && rustup default stable
      - run: cargo test --locked --no-fail-fast
      - run: python scripts/package.py wheel archive
      - if: matrix.os == 'ubuntu-22.04'
        run: python scripts/package.py sdist crates
      - name: Test the wheel
        run: python -m pip install dist/*.whl pytest && python -m pytest scripts/tests
      - name: Test the binary
        run: python -m pytest scripts/tests
        env:
          ONNXFIT_BIN: ${{ github.workspace }}/target/release/onnxfit
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.os }}
          path: dist/
          if-no-files-found: error
