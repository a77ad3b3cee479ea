name: Quick tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep the files' line endings
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install torch==2.13.0 -e ".[test]"
      - run: python -m pytest -q -rs -n auto --maxprocesses 4 --dist worksteal @tests/quick.txt
        env:
          # The workers share the cores, where idle threads would spin in their way.
          OMP_WAIT_POLICY: passive
          OPENBLAS_NUM_THREADS: "1"
