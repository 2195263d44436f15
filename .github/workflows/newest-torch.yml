name: newest-torch

on:
  schedule:
    - cron: "43 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # The two ends of what pyproject.toml admits. Every other package stays pinned.
        packages: ["torch torchao", "torch==2.11.* torchao==0.17.*"]
    env:
      # The runner has no GPU, and the CPU build of torch is a tenth of the size.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      PACKAGES: ${{ matrix.packages }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/.has-test
      - run: .venv/bin/python -m pip install --upgrade $PACKAGES
      - run: make check-tests
