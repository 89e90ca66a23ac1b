import json
import subprocess

import pytest
from tokenizers import Tokenizer


@pytest.fixture
def drive(build_dir, tmp_path):
    """Runs requests on a tokenizer, a parsed tokenizer.json or a file's bytes."""

    def run(source, requests):
        if isinstance(source, Tokenizer):
            source = source.to_str(pretty=True).encode()
        path = tmp_path / "tokenizer.json"
        path.write_bytes(source if isinstance(source, bytes) else json.dumps(source).encode())
        lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
        done = subprocess.run([build_dir / "tests" / "text_driver", path], input=lines, capture_output=True, timeout=60)
        if done.returncode != 0:
            raise RuntimeError(done.stderr.decode())
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run
