name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    # Debian, because Ubuntu ships Chromium only as a snap.
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run
  # Not yet run: vlm has met these systems only in emulators, and macOS not at all. See docs/platforms.md.
  platforms:
    name: ${{ matrix.system }} (not yet run)
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable ".[test]"
      - run: vlm doctor
      - run: vlm ask --model smolvlm-256m --image samples/chelsea.png "What animal is this?"
      - run: python -m pytest -q --numprocesses 2 --dist loadfile
