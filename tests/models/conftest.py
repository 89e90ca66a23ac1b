import itertools
import json
import os
import subprocess

import pytest
from editable import Checkpoint


@pytest.fixture
def copy(models, tmp_path):
    """Reads a small checkpoint, to be edited and then written to a folder of its own."""
    numbers = itertools.count()
    return lambda name: Checkpoint(models / name, tmp_path / str(next(numbers)))


@pytest.fixture(scope="session")
def stretto(build_dir):
    def run(*arguments, requests=()):
        command = [build_dir / "stretto", *arguments, "--device", os.environ.get("STRETTO_DEVICE", "cpu")]
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        return subprocess.run([*command, "--threads", "1"], input=lines, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture(scope="session")
def decode(stretto):
    """Answers a few prompts greedily, with a fixed block size if it drafts."""
    prompts = [
        "Tell a long story about Emil the fox in Cairo.",
        "Count from 29 to 50.",
        "Tell a story about Mia the owl in Oslo.",
    ]

    def run(model, drafter=None, **options):
        requests = [
            {"messages": [{"role": "user", "content": prompt}], "max_tokens": 64, "temperature": 0, "logprobs": True}
            | {"seed": 1}
            | options
            for prompt in prompts
        ]
        done = stretto("batch", "-m", model, *(["--draft-model", drafter] if drafter else []), "-", requests=requests)
        assert done.returncode == 0, done.stderr + done.stdout
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.fixture(scope="session")
def refusal(stretto):
    """The one printable line with which a command fails."""

    def run(*arguments):
        done = stretto(*arguments)
        assert done.returncode in (1, 2), done.stdout + done.stderr
        assert done.stderr.removesuffix("\n").isprintable()
        assert "internal error" not in done.stderr
        return done.stderr

    return run
