import json
import os
import subprocess

import pytest


class Runner:
    """Runs requests through `stretto batch` on one device."""

    def __init__(self, binary, models, name):
        self.binary, self.models = binary, models
        self.on_gpu = name != "cpu"
        self.environment = os.environ | ({"STRETTO_CUDA_KERNELS": "sm80"} if name == "cuda-sm80" else {})

    def attempt(self, model, requests, *flags, draft=None):
        line = [self.binary, "batch", "--model", self.models / model, "--device", "cuda" if self.on_gpu else "cpu"]
        if draft:
            line += ["--draft-model", self.models / draft]
        for flag, value in (("--threads", 1), ("--parallel", 1), ("--cache-memory", "200MB")):
            line += [] if flag in flags else [flag, value]
        text = "".join(json.dumps(request) + "\n" for request in requests)
        return subprocess.run(
            [*map(str, line), *map(str, flags), "-"],
            input=text, capture_output=True, encoding="utf-8", env=self.environment, timeout=600, check=False,
        )  # fmt: skip

    def __call__(self, model, requests, *flags, draft=None, errors=False):
        done = self.attempt(model, requests, *flags, draft=draft)
        results = [json.loads(line) for line in done.stdout.split("\n") if line]
        assert len(results) == len(requests), done.stderr
        assert errors or done.returncode == 0, [result["error"] for result in results if "error" in result]
        return results


@pytest.fixture(scope="session", params=["cpu", "cuda", "cuda-sm80"])
def batch(request, build_dir, models):
    """On every back end. Without a GPU its tests are skipped, unless STRETTO_REQUIRE_CUDA is set."""
    runner = Runner(build_dir / "stretto", models, request.param)
    if runner.on_gpu and "STRETTO_REQUIRE_CUDA" not in os.environ:
        probe = runner.attempt("qwen3", [])
        if probe.returncode != 0:
            pytest.skip(probe.stderr.strip())
    return runner


@pytest.fixture(scope="session")
def cpu_batch(build_dir, models):
    return Runner(build_dir / "stretto", models, "cpu")
