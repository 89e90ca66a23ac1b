"""A prompt's log-probabilities have the bits that generating its tokens reported."""

import pytest

STORY = [{"role": "user", "content": "Tell a long story about Chen the owl in Quito."}]


@pytest.mark.parametrize(("model", "draft"), [("qwen3", "qwen3-eagle3"), ("gemma4", None), ("qwen3.5", None)])
def test_they_equal_the_generated_ones_whatever_the_chunks_or_the_cache(batch, model, draft):
    asked = {"messages": STORY, "max_tokens": 70, "temperature": 1.5, "seed": 3, "top_logprobs": 3, "ignore_eos": True}
    (written,) = batch(model, [asked], draft=draft)
    tokens = written["prompt_token_ids"] + written["token_ids"]
    start = len(written["prompt_token_ids"])
    assert any(top[0]["id"] != token for top, token in zip(written["top_logprobs"], written["token_ids"], strict=True))

    # The first request puts the whole text in the prefix cache.
    scoring = {"prompt_token_ids": tokens, "prompt_logprobs": 3, "temperature": 0.5, "logit_bias": {"300": 5}}
    requests = [{"prompt_token_ids": tokens, "max_tokens": 1}]
    requests += [scoring | {"prefill_step_size": size, "max_tokens": size % 2} for size in (1, 7, 32, 512)]
    for parallel in (1, 5):
        plain, *results = batch(model, requests, "--parallel", parallel, draft=draft)
        assert "prompt_logprobs" not in plain
        for request, result in zip(requests[1:], results, strict=True):
            assert (len(result["token_ids"]), len(result["prompt_logprobs"])) == (request["max_tokens"], len(tokens))
            assert (result["prompt_logprobs"][0], result["prompt_top_logprobs"][0]) == (None, None)
            assert result["prompt_logprobs"][start:] == written["logprobs"]
            assert result["prompt_top_logprobs"][start:] == written["top_logprobs"]


def test_diffusion_scores_its_causal_prompt(batch):
    request = {"messages": STORY, "prompt_logprobs": 0, "max_tokens": 4}
    plain, masked = batch("nemotron", [request | {"generation_mode": mode} for mode in ("ar", "diffusion")])
    assert masked["prompt_logprobs"] == plain["prompt_logprobs"]
    assert "prompt_top_logprobs" not in plain
    denoised, only_scored = batch(
        "diffusion-gemma", [request | {"max_denoising_steps": 1}, request | {"max_tokens": 0}]
    )
    assert (only_scored["token_ids"], only_scored["finish_reason"]) == ([], "length")
    assert denoised["prompt_logprobs"] == only_scored["prompt_logprobs"]


def test_a_scored_prompt_may_fill_the_context(cpu_batch):
    request = {"prompt_token_ids": [300] * 40, "prompt_logprobs": 0}
    full, refused = cpu_batch("qwen3", [request | {"max_tokens": 0}, request], "--max-context", 40, errors=True)
    assert len(full["prompt_logprobs"]) == 40
    assert "no room for a reply" in refused["error"]
