name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  files:
    runs-on: ubuntu-latest
    # The files need a C and a C++ runtime as new as those that they are built against.
    container: debian:12
    timeout-minutes: 120
    steps:
      - name: Install the compiler and what the scripts need
        run: >
          apt-get update -qq && apt-get install -qq --no-install-recommends
          ca-certificates cmake g++ git libcurl4 ninja-build python3 python3-pip python3-venv
      - uses: actions/checkout@v4
      - name: Check that the tag names this version
        run: grep -F "project(stretto VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - name: Make the wheels and the tarball, and try each
        run: scripts/release/install.sh package wheel tarball
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t stretto .
      - name: Run a toy model
        run: |
          docker run --rm -v "$PWD/tests/data/models:/models:ro" stretto generate /models/qwen3 -p "Count from 3 to 9." |
            grep -F "3, 4, 5, 6, 7, 8, 9."

  draft:
    needs: [files, image]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - name: Attach the files to a draft release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum stretto-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes stretto-* SHA256SUMS
