# Runs each stage of .ci/run as a job of its own. What a stage checks and installs is in that script.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  stage:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-24.04
    container: ${{ matrix.container }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, test, loom, api, package, bench, compat, lab]
        # These run on Debian: the benchmark's peer is Debian's libmthca, compat runs Debian's
        # programs, and package and lab build their trees from the host's Debian mirror.
        include:
          - stage: package
            container:
              image: rust:1.95-bookworm
              # The bare tree needs mounts, and a network namespace of its own.
              options: --cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt apparmor=unconfined
          - stage: bench
            container: rust:1.95-bookworm
          - stage: compat
            container:
              image: rust:1.95-bookworm
              # Each program runs in a network namespace of its own.
              options: --cap-add SYS_ADMIN --cap-add NET_ADMIN
          - stage: lab
            container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          # The api stage builds the last release, so it needs the whole history (depth 0).
          fetch-depth: ${{ matrix.stage == 'api' && '0' || '1' }}
      # Clippy's lints and the instruction budgets depend on the version of Rust.
      - name: Install Rust
        run: |
          rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt
          rustup default 1.95.0
      - if: matrix.stage == 'lint'
        uses: mamba-org/setup-micromamba@v2
      - run: .ci/run ${{ matrix.stage }}
