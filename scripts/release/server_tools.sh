#!/usr/bin/env bash
# Runs vllm-router and lm-eval against the server, from an environment of their own.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools=${STRETTO_BUILD:-$PWD/build}/venv/server-tools
python3 -m venv "$tools"
"$tools/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check -r requirements/server-tools.txt
PATH=$PATH:$tools/bin python3 -m pytest tests/server/test_outside_tools.py
