"""int4-calibrated, through the command line."""

import json
import math
import os
import struct
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TEXT = (ROOT / "LICENSE").read_text()[:3000]


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def stretto(build_dir, tmp_path):
    def run(*words, status=0):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        line = [str(word) for word in (build_dir / "stretto", *words)]
        done = subprocess.run(line, capture_output=True, text=True, env=environment, check=False)
        assert done.returncode == status, done.stderr
        return done

    return run


def calibrate(stretto, model, folder, *flags, status=0):
    flags += () if "--threads" in flags else ("--threads", 1)
    return stretto(
        "quantize", "--model", model, "--quantize", "int4-calibrated", "--output", folder, *flags, status=status
    )


def log_probabilities(build_dir, model, quantize, tokens):
    line = [build_dir / "write_logits", model, quantize, "cpu"]
    data = subprocess.check_output(line, input=" ".join(map(str, tokens)).encode())
    for row in struct.iter_unpack(f"{len(data) // 4 // len(tokens)}f", data):
        total = math.log(sum(map(math.exp, row)))
        yield [logit - total for logit in row]


def divergence(exact, rough):
    pairs = (pair for rows in zip(exact, rough, strict=True) for pair in zip(*rows, strict=True))
    return sum(math.exp(p) * (p - q) for p, q in pairs)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "nemotron"])
def test_it_is_closer_to_the_original_than_int4_on_other_text(stretto, build_dir, models, tmp_path, name):
    model = models / name
    calibrate(stretto, model, tmp_path / "out")
    flags = ["--raw", "--prompt", "The", "--max-tokens", 200, "--temperature", 1, "--seed", 7, "--ignore-eos", "--json"]
    tokens = json.loads(stretto("generate", "--model", model, "--threads", 1, "--device", "cpu", *flags).stdout)[
        "token_ids"
    ]
    exact = list(log_probabilities(build_dir, model, "none", tokens))
    plain = divergence(exact, log_probabilities(build_dir, model, "int4", tokens))
    calibrated = divergence(exact, log_probabilities(build_dir, tmp_path / "out", "none", tokens))
    assert 0 < calibrated < plain / 2


def test_the_bytes_depend_on_the_text_alone(stretto, models, tmp_path, text_file):
    def weights(name, *flags):
        calibrate(stretto, models / "qwen3", tmp_path / name, "--calibration", text_file, *flags)
        return (tmp_path / name / "model.safetensors").read_bytes()

    first = weights("first")
    text_file.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert weights("windows", "--threads", 3) == first
    text_file.write_text(TEXT.upper())
    assert weights("other") != first

    layout = json.loads((tmp_path / "first" / "config.json").read_text())["quantization"]
    assert (layout["bits"], layout["model.embed_tokens"]["bits"]) == (4, 8)


def test_a_text_whose_tokens_are_all_alike_can_be_factorized(stretto, models, tmp_path, text_file):
    """Its inputs have a rank near one, so rounding errors in their products would add up rather than cancel."""
    text_file.write_text(" a" * 2100)
    calibrate(stretto, models / "qwen3", tmp_path / "out", "--calibration", text_file)
    assert stretto("generate", "--model", tmp_path / "out", "--threads", 1, "--prompt", "Hi", "--max-tokens", 8).stdout


def test_a_load_calibrates_once_and_gives_the_written_values(stretto, models, tmp_path, text_file):
    def generate(*flags):
        done = stretto("generate", *flags, "--device", "cpu", "--threads", 1, "--prompt", "Hi", "--max-tokens", 8,
                       "--temperature", 0, "--logprobs", "--json")  # fmt: skip
        return json.loads(done.stdout)["logprobs"], "Calibrating" in done.stderr

    flags = ["--model", models / "qwen3", "--quantize", "int4-calibrated", "--calibration", text_file]
    calibrate(stretto, models / "qwen3", tmp_path / "out", "--calibration", text_file)
    written, _ = generate("--model", tmp_path / "out")
    assert generate(*flags) == (written, True)
    assert generate(*flags) == (written, False)
    text_file.write_text(TEXT.upper())
    assert generate(*flags)[1]
    assert len(list((tmp_path / "cache" / "stretto" / "calibrated").iterdir())) == 2


def test_a_model_that_is_not_autoregressive_needs_a_text(stretto, models, tmp_path, text_file):
    model = models / "llada2"
    assert "--calibration" in calibrate(stretto, model, tmp_path / "out", status=2).stderr
    calibrate(stretto, model, tmp_path / "out", "--calibration", text_file)
    assert stretto("generate", "--model", tmp_path / "out", "--threads", 1, "--prompt", "Hi", "--max-tokens", 8).stdout


def test_refusals_name_their_cause(stretto, models, tmp_path, text_file):
    qwen, out = models / "qwen3", tmp_path / "out"
    plain = ["quantize", "--model", qwen, "--quantize", "int4", "--output", out, "--calibration", text_file]
    assert "only for quantize int4-calibrated" in stretto(*plain, status=2).stderr
    assert "already quantized" in calibrate(stretto, models / "nemotron-mlx-4bit", out, status=2).stderr
    assert "absent.txt" in calibrate(stretto, qwen, out, "--calibration", tmp_path / "absent.txt", status=1).stderr
    text_file.write_text("Too short.")
    assert "at least 256" in calibrate(stretto, qwen, out, "--calibration", text_file, status=2).stderr
    assert not out.exists()
