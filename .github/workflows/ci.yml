name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make lint test

  gpu:
    # Set the repository variable GPU_RUNNER to the label of a runner that has a GPU, a Python
    # with cuops[test] and CuPy, and compute-sanitizer. Pull requests never run on it.
    if: vars.GPU_RUNNER && github.event_name == 'push'
    runs-on: ${{ vars.GPU_RUNNER }}
    env:
      CUPY_CACHE_DIR: ${{ github.workspace }}/build/kernel-cache
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: build/kernel-cache
          key: kernels-${{ hashFiles('cuda_src/**') }}
          restore-keys: kernels-
      - run: make gpu-check
