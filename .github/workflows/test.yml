name: Test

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
  linux:
    name: Every test and static check
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The tests' LAN and their Docker engine need root. Git then sees a folder of another user.
      - run: sudo git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - run: sudo env "PATH=$PATH" .ci/run

  readme:
    name: The README's commands on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, demo: scripts\demo.cmd, test: scripts\test.cmd }
          - { os: macos-latest, demo: scripts/demo, test: scripts/test }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ${{ matrix.demo }}
      - run: ${{ matrix.test }} -q

  versions:
    name: Python ${{ matrix.python }} with the ${{ matrix.resolution }} dependencies on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", resolution: lowest-direct }
          - { os: ubuntu-latest, python: "3.15", resolution: highest }
          - { os: windows-latest, python: "3.15", resolution: highest }
          - { os: macos-latest, python: "3.15", resolution: highest }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install uv
      - run: uv pip install --system --no-build --resolution ${{ matrix.resolution }} -r pyproject.toml
      - run: python -m pip install -e ".[test]"
      - run: python -m pytest --portable -q
