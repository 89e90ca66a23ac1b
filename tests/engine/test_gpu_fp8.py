"""With the GPU's FP8 options, a reply still does not depend on the batch, the drafter or the prefix cache."""

import pytest

OPTIONS = {
    "kv": ["--kv-cache", "fp8"],
    "activations": ["--activations", "fp8"],
    "both": ["--kv-cache", "fp8", "--activations", "fp8"],
}
REQUESTS = [
    {
        "prompt_token_ids": [10 + (7 * position + length) % 900 for position in range(length)],
        "max_tokens": 40,
        "ignore_eos": True,
        "temperature": 0.8,
        "seed": length,
    }
    for length in (5, 70, 300, 300, 900)
]


@pytest.fixture(params=OPTIONS)
def flags(request, batch):
    if not batch.on_gpu:
        pytest.skip("only the GPU has these options")
    flags = ["--quantize", "fp8", *OPTIONS[request.param]]
    if "--activations" in flags and "Hopper" in batch.attempt("qwen3", [], *flags).stderr:
        pytest.skip("only the Hopper kernels have FP8 arithmetic")
    return flags


def replies(results):
    return [(result["token_ids"], result.get("logprobs")) for result in results]


@pytest.mark.parametrize(("model", "draft"), [("qwen3", "qwen3-dflash"), ("gemma4", "gemma4-assistant")])
def test_drafters_batches_and_the_prefix_cache_change_no_bit(batch, flags, model, draft):
    requests = [request | {"logprobs": True} for request in REQUESTS]
    plain = [request | {"draft_kind": "none"} for request in requests]
    alone = replies(batch(model, plain, *flags, "--no-prefix-cache"))
    assert alone != replies(batch(model, plain, "--quantize", "fp8"))
    assert replies(batch(model, plain, *flags, "--parallel", 5)) == alone
    assert replies(batch(model, requests, *flags, "--parallel", 2, draft=draft)) == alone


def test_a_batch_changes_no_canvas(batch, flags):
    alone = replies(batch("diffusion-gemma", REQUESTS, *flags))
    assert replies(batch("diffusion-gemma", REQUESTS, *flags, "--parallel", 5)) == alone
