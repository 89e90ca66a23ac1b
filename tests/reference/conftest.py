import importlib
import json
import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def reference():
    return importlib.import_module("reference")


@pytest.fixture(scope="session")
def batch(build_dir):
    """Runs requests on STRETTO_DEVICE, past any stop token, and returns results that list each row's best tokens."""

    def run(model, requests, *flags):
        device = os.environ.get("STRETTO_DEVICE", "cpu")
        threads = os.environ.get("OMP_NUM_THREADS", "0")
        defaults = {"top_logprobs": 20, "ignore_eos": True, "temperature": 0}
        lines = "".join(json.dumps(defaults | request) + "\n" for request in requests)
        command = [
            build_dir / "stretto",
            "batch",
            "--model",
            model,
            "--device",
            device,
            "--threads",
            threads,
            *flags,
            "-",
        ]
        done = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr + done.stdout[:1000]
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run
