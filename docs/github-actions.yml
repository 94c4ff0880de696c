# Fails a pull request for a new or worse TensorRT fault. ci/known.json is an earlier report of ci/hunts.toml.
name: tensorrt
on: pull_request

permissions:
  contents: read

jobs:
  hunt:
    runs-on: [self-hosted, linux]  # with an NVIDIA GPU
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r requirements.txt  # which pins torch, torch-tensorrt and trt-minimize's git URL
      - name: Hunt
        run: >
          trt-minimize suite ci/hunts.toml --shard ${{ matrix.shard }}/2 --baseline ci/known.json --time-limit 3000
          --json report.json --html report.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: tensorrt-report-${{ matrix.shard }}
          path: report.*
