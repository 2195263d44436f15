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
      - name: The tests that need an S3 server
        run: |
          "$CONDA/bin/conda" create --yes --quiet --prefix /tmp/weed --override-channels --channel conda-forge seaweedfs
          .venv/bin/python -m pip install --quiet --target /tmp/s3fs s3fs
          AWS_ACCESS_KEY_ID=tune-test AWS_SECRET_ACCESS_KEY=tune-test-secret \
            /tmp/weed/bin/weed server -dir="$(mktemp -d)" -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 &
          curl --silent --output /dev/null --retry 60 --retry-delay 1 --retry-connrefused http://127.0.0.1:8333
          PYTHONPATH=/tmp/s3fs TUNE_TEST_S3=http://127.0.0.1:8333 .venv/bin/pytest --slow -k s3 tests/run tests/data
