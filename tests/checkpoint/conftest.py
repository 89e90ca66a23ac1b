import json
import subprocess

import numpy as np
import pytest


@pytest.fixture
def driver(build_dir):
    return lambda *words: subprocess.check_output([build_dir / "tests/checkpoint_driver", *map(str, words)])


@pytest.fixture
def read_matrix(driver):
    def read(checkpoint, module, shape):
        return np.frombuffer(driver("matrix", checkpoint, module, *shape), np.float32).reshape(shape)

    return read


class Program:
    """Runs `stretto` on the CPU."""

    def __init__(self, binary):
        self.binary = binary
        self.environment = None

    def run(self, *words, text=""):
        line = [self.binary, *map(str, words), "--device", "cpu", "--threads", "1"]
        return subprocess.run(line, input=text, capture_output=True, text=True, env=self.environment, timeout=300)

    def results(self, model, requests, *flags):
        text = "".join(json.dumps(request) + "\n" for request in requests)
        done = self.run("batch", "-", "--model", model, "--cache-memory", "200MB", *flags, text=text)
        assert done.returncode == 0, done.stderr + done.stdout
        return [json.loads(line) for line in done.stdout.split("\n") if line]

    def refusal(self, model, *flags):
        done = self.run("batch", "-", "--model", model, *flags)
        assert done.returncode > 0
        return done.stderr

    def info(self, model, *flags):
        done = self.run("info", model, "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def stretto(build_dir):
    return Program(build_dir.resolve() / "stretto")
