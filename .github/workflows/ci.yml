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
  test:
    runs-on: ubuntu-latest
    # The linters' findings depend on their versions, and the sources are kept to Debian 12's.
    container: debian:12
    timeout-minutes: 90
    steps:
      - name: Install what the checkout and the script need
        run: apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates ccache git python3 python3-dev
      - uses: actions/checkout@v4
      - name: Keep compiled objects and lint results
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/stretto
          key: ci-${{ github.sha }}
          restore-keys: ci-
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" && .ci/run
