"""An int4-calibrated checkpoint, which has 4-bit and 8-bit modules in one matmul, runs on every back end."""

import json
import subprocess

import numpy as np
import pytest


@pytest.fixture(scope="module")
def calibrated(build_dir, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated") / "qwen3"
    line = [build_dir / "stretto", "quantize", "--model", models / "qwen3", "--quantize", "int4-calibrated"]
    subprocess.run([*line, "--threads", "1", "--output", folder], check=True, capture_output=True)
    layout = json.loads((folder / "config.json").read_text())["quantization"]
    assert layout["model.layers.0.self_attn.v_proj"]["bits"] == 8 and "model.layers.0.self_attn.q_proj" not in layout
    return folder


def test_it_is_closer_to_the_original_than_int4_and_keeps_the_same_tokens(batch, calibrated):
    sampled = {"prompt": "The", "max_tokens": 100, "temperature": 1, "ignore_eos": True}
    texts = [reply["token_ids"] for reply in batch("qwen3", [sampled | {"seed": seed} for seed in range(6)])]
    request = {"temperature": 0, "logprobs": True, "prompt_logprobs": 0, "ignore_eos": True, "draft_kind": "none"}
    requests = [request | {"prompt_token_ids": text, "max_tokens": 8} for text in texts]

    plain = batch(calibrated, requests, "--no-prefix-cache")
    ours, int4, exact = (
        np.array([reply["prompt_logprobs"][1:] for reply in replies])
        for replies in (plain, batch("qwen3", requests, "--quantize", "int4"), batch("qwen3", requests))
    )
    assert 0 < np.mean((ours - exact) ** 2) < np.mean((int4 - exact) ** 2) / 2

    drafting = {"draft_kind": "ngram", "draft_policy": "fixed"}
    varied = [each | drafting | {"prefill_step_size": 3 + 7 * i} for i, each in enumerate(requests)]
    for alone, together in zip(plain, batch(calibrated, varied, "--parallel", 4, "--threads", 2), strict=True):
        assert (alone["token_ids"], alone["logprobs"]) == (together["token_ids"], together["logprobs"])
