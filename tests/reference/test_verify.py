"""bench/verify.py passes a checkpoint that agrees with transformers, and fails one that does not."""

import json
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def verify(build_dir, models, pytestconfig):
    def run(*flags):
        script = [sys.executable, pytestconfig.rootpath / "bench" / "verify.py", models / "qwen3"]
        quick = ["--program", build_dir / "stretto", "--dtype", "float32", "--max-tokens", "24", "--threads", "1"]
        done = subprocess.run([*script, *quick, *flags], capture_output=True, text=True, timeout=600)
        rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
        assert rows, done.stderr
        return done.returncode, {row[0]: row[-1] for row in rows}

    return run


def test_a_model_and_its_drafter_pass(verify, models):
    status, rows = verify("--draft-model", models / "qwen3-dflash")
    assert status == 0, rows
    assert rows["Prompts"] == rows["Speculation"] == rows["Greedy tokens"] == "ok"
    assert rows["Fixed block"].endswith("%")


def test_another_rope_and_another_template_fail(verify, models, tmp_path):
    other = shutil.copytree(models / "qwen3", tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rope_parameters": {"rope_theta": 10.0}}))
    (other / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    status, rows = verify("--reference", other)
    assert status == 1
    assert rows["Prompts"] == rows["Prompts' log-probabilities"] == "**differs**"
