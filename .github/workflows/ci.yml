name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: PostgreSQL ${{ matrix.postgresql }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The oldest and the newest supported version.
        postgresql: [14, 18]
    steps:
      - uses: actions/checkout@v7
      - name: Install Rust
        run: |
          rustup toolchain install 1.100 --profile minimal --component clippy,rustfmt
          rustup default 1.100
      - uses: Swatinem/rust-cache@v2
      - uses: actions/setup-go@v6
        with: { go-version-file: engine/examples/go/go.mod, cache-dependency-path: engine/examples/go/go.sum }
      - uses: actions/setup-java@v6
        with: { distribution: temurin, java-version: 25 }
      - uses: actions/setup-node@v7
        with: { node-version: 26 }
      - uses: actions/setup-python@v7
        with: { python-version-file: engine/examples/python/.python-version }
      # The tests and the linters download their servers and tools with micromamba.
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - run: echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - name: Install PostgreSQL
        run: |
          micromamba create -qy --override-channels -c conda-forge -p "$RUNNER_TEMP/postgresql" postgresql=${{ matrix.postgresql }}
          echo "OUTBOX_PG_BIN=$RUNNER_TEMP/postgresql/bin" >> "$GITHUB_ENV"
      - run: .ci/run
