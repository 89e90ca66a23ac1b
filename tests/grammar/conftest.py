import json
import subprocess

import pytest


@pytest.fixture(scope="session")
def batch(build_dir, models):
    """Gives the results of some requests to a small checkpoint, which is given by name or by path."""

    def call(model, requests, *flags, drafter=None):
        command = [build_dir / "stretto", "batch", "--model", models / model, "--threads", "1", *map(str, flags), "-"]
        command += ["--draft-model", models / drafter] if drafter else []
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        done = subprocess.run(command, input=lines.encode(), capture_output=True, timeout=900, check=False)
        results = [json.loads(line) for line in done.stdout.splitlines()]
        assert len(results) == len(requests), done.stderr.decode()
        assert done.returncode == any("error" in result for result in results)
        assert b"Warning" not in done.stderr
        return results

    return call
