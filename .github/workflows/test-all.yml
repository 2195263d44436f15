name: test-all

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-all:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make test-all
        env:
          # The runner has no GPU, and the CPU build of torch is a tenth of the size.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
