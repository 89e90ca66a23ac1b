#!/usr/bin/env bash
# Runs agent frameworks, vllm-router and lm-eval against the server. They are installed on top of the calling
# environment, from which they take PyTorch and the tests' own packages.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools=${STRETTO_BUILD:-$PWD/build}/venv/server-tools
python3 -m venv --system-site-packages "$tools"
"$tools/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check -r requirements/server-tools.txt
PATH=$tools/bin:$PATH "$tools/bin/python" -m pytest tests/server/test_clients.py tests/server/test_outside_tools.py
