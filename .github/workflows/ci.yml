name: CI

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
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      RANKHERD_CACHE: /var/cache/rankherd
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for the CUDA flavour's packages
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
          sudo install -d -o "$USER" "$RANKHERD_CACHE"
      - uses: actions/cache@v4
        with:
          path: |
            ${{ env.RANKHERD_CACHE }}/ccache
            ${{ env.RANKHERD_CACHE }}/tidy
          key: compiled-${{ github.sha }}
          restore-keys: compiled-
      # The tests of the kernel's out-of-memory kill need a machine without swap.
      - run: sudo swapoff --all
      # As root, so that the tests of networks and of Slurm run too.
      - run: sudo --preserve-env=RANKHERD_CACHE .ci/run
