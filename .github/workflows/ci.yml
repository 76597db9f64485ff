name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  # Lints, and tests against every database server.
  full:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: servers
          create-args: -c conda-forge mongodb mysql-server
      - run: micromamba create -y -q -p /tmp/postgres-18 -c conda-forge postgresql=18
      - run: sudo apt-get update && sudo apt-get install -y postgresql pgbouncer mariadb-server redis-server
      - run: PATH="$PATH:$MAMBA_ROOT_PREFIX/envs/servers/bin" make lint docs test test-floors
        env:
          CARPOOL_POSTGRES_18: /tmp/postgres-18/bin
          CARPOOL_REQUIRE_SERVERS: "1"

  # Builds a wheel for glibc, macOS or Windows, and tests it as installed.
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15-intel, macos-15, windows-latest]
        python: ["3.11", "3.12", "3.13", "3.14", "3.15", "3.14t"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          allow-prereleases: true
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist --interpreter ${{ runner.os == 'Linux' && matrix.python || 'python' }}
          manylinux: auto
      - run: python -m pip install 'pip>=25.1'
      - run: python -m pip install --group test dist/*.whl
      - run: python -m pip install --group binary
        if: ${{ !endsWith(matrix.python, 't') }}
      - run: carpool demo
      - run: python -m pytest -q --numprocesses auto --without-servers
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.python }}
          path: dist

  # The same for musl. No runner has it, so the wheel is tested in a container.
  musl-wheel:
    strategy:
      fail-fast: false
      matrix:
        machine:
          - { os: ubuntu-24.04, arch: x86_64 }
          - { os: ubuntu-24.04-arm, arch: aarch64 }
        python: ["3.11", "3.12", "3.13", "3.14", "3.15", "3.14t"]
    runs-on: ${{ matrix.machine.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.machine.arch }}-unknown-linux-musl
          args: --release --out dist --interpreter ${{ matrix.python }}
          manylinux: musllinux_1_2
      - run: |
          docker run --rm --volume "$PWD:/carpool" --workdir /carpool \
            quay.io/pypa/musllinux_1_2_${{ matrix.machine.arch }} sh -exc '
              python${{ matrix.python }} -m venv /tmp/venv
              . /tmp/venv/bin/activate
              python -m pip install "pip>=25.1"
              python -m pip install --group test dist/*.whl
              carpool demo
              python -m pytest -q --numprocesses auto --without-servers \
                tests/core tests/batching tests/compat tests/resilience
            '
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-musl-${{ matrix.machine.arch }}-${{ matrix.python }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist
