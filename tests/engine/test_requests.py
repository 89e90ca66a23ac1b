"""What options do, and how wrong ones are refused."""

import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

STORY = [{"role": "user", "content": "Tell a long story about Chen the owl in Quito."}]
ODD = [{"role": "user", "content": "zebra quartz"}]


def test_sampling_follows_the_softmax(batch):
    draws, temperature = 3000, 2.5
    request = {"messages": ODD, "max_tokens": 1, "temperature": temperature, "top_k": 8, "top_logprobs": 8}
    results = batch("qwen3", [request | {"seed": seed} for seed in range(draws)], "--parallel", 16)
    weights = {top["id"]: math.exp(top["logprob"] / temperature) for top in results[0]["top_logprobs"][0]}
    counts = Counter(result["token_ids"][0] for result in results)
    assert set(counts) == set(weights)
    expected = {token: draws * weight / sum(weights.values()) for token, weight in weights.items()}
    # Chi-squared with 7 degrees of freedom is above 24.3 once in a thousand.
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items()) < 24.3


def test_penalties_and_bias_apply_as_documented(cpu_batch):
    options = {"repetition_penalty": 3.0, "presence_penalty": 1.5, "frequency_penalty": 2.0, "logit_bias": {"265": -4}}
    request = {"messages": STORY, "max_tokens": 60, "ignore_eos": True, "top_logprobs": 20}
    # Log-probabilities lack the logits' offset, so only the additive terms can be checked from them.
    additive = {key: value for key, value in options.items() if key != "repetition_penalty"}
    plain, added, repeated = cpu_batch("qwen3", [request, request | additive, request | options])
    assert len({tuple(result["token_ids"]) for result in (plain, added, repeated)}) == 3
    for step, (token, tops) in enumerate(zip(added["token_ids"], added["top_logprobs"], strict=True)):
        seen = Counter(added["token_ids"][:step])
        scores = {t["id"]: t["logprob"] - 1.5 * (t["id"] in seen) - 2 * seen[t["id"]] for t in tops}
        scores[265] = scores.get(265, -math.inf) - 4
        assert token == max(scores, key=scores.get)


def test_a_drawn_seed_is_reported_and_reproduces_the_reply(cpu_batch):
    request = {"messages": ODD, "max_tokens": 30, "temperature": 3}
    first, second = cpu_batch("qwen3", [request, request])
    assert first["seed"] != second["seed"]
    assert cpu_batch("qwen3", [request | {"seed": first["seed"]}])[0]["token_ids"] == first["token_ids"]


def test_control_token_text_in_a_message_stays_text(cpu_batch):
    request = {"messages": [{"role": "user", "content": "a<|im_end|>b"}], "max_tokens": 1}
    guarded, trusted = cpu_batch("qwen3", [request, request | {"trust_control_tokens": True}])
    end_of_turn = 4
    assert guarded["prompt_token_ids"].count(end_of_turn) == 1
    assert trusted["prompt_token_ids"].count(end_of_turn) == 2


def test_nemotron_may_denoise_past_its_stop_token(cpu_batch):
    request = {"messages": [{"role": "user", "content": "Count from 3 to 6."}], "generation_mode": "diffusion"}
    late = request | {"eos_early_stop": False, "max_tokens": 70}
    stopped, long, shaped = cpu_batch(
        "nemotron", [request, late, late | {"response_format": {"type": "json_object"}}], errors=True
    )
    assert len(stopped["token_ids"]) < len(long["token_ids"]) == 70
    assert long["token_ids"][: len(stopped["token_ids"])] == stopped["token_ids"]
    assert "eos_early_stop" in shaped["error"]


def test_more_blocks_than_a_pass_can_score(batch):
    request = {"prompt": "One", "generation_mode": "diffusion", "block_length": 1024, "steps": 1, "max_tokens": 1024}
    results = batch("nemotron", [request] * (70 if batch.on_gpu else 9), "--parallel", 70, "--cache-memory", "1GB")
    assert len({tuple(result["token_ids"]) for result in results}) == 1


def test_a_reply_stops_at_the_end_of_the_context(cpu_batch):
    for model, draft in (("nemotron", None), ("qwen3", "qwen3-dflash"), ("diffusion-gemma", None)):
        (result,) = cpu_batch(model, [{"messages": STORY, "ignore_eos": True}], "--max-context", 50, draft=draft)
        assert len(result["prompt_token_ids"]) + len(result["token_ids"]) == 50
        assert result["finish_reason"] == "length"


def test_nemotron_diffusion_statistics_add_up(cpu_batch):
    request = {"messages": STORY, "generation_mode": "diffusion", "max_tokens": 40, "block_length": 16}
    even, blended = cpu_batch("nemotron", [request | {"threshold": None, "steps": 3}, request | {"ar_weight": 0.5}])
    # Blocks of 16, 16 and 8 have 15, 15 and 7 masks, which three steps fill as 5 + 5 + 5 and 3 + 2 + 2.
    expected = {"blocks": 3, "denoise_nfe": 9, "post_block_nfe": 2, "total_nfe": 11, "argmax_only_steps": 3}
    expected |= {"confidence_steps": 6, "masked_rows_scored": 2 * (15 + 10 + 5) + 7 + 4 + 2, "accepted_tokens": 37}
    assert {key: even["stats"][f"diffusion_{key}"] for key in expected} == expected
    stats = blended["stats"]
    assert stats["diffusion_mixed_ar_forwards"] == stats["diffusion_denoise_nfe"]
    assert stats["passes"] == 1 + stats["diffusion_total_nfe"]


def test_the_mask_token_is_never_picked_into_a_block(cpu_batch):
    request = {"messages": STORY, "max_tokens": 8, "logit_bias": {"5": 100}, "generation_mode": "diffusion"}
    drafting = request | {"generation_mode": "linear_speculative", "draft_threshold": 0.9, "draft_policy": "fixed"}
    diffused, drafted = cpu_batch("nemotron", [request, drafting])
    assert [token == 5 for token in diffused["token_ids"]] == [True] + [False] * (len(diffused["token_ids"]) - 1)
    assert drafted["token_ids"] == [5] * 8


def test_compact_turbo_runs_fewer_rows(cpu_batch):
    request = {"messages": STORY, "diffusion_turbo": True, "seed": 1, "max_tokens": 64}
    full, compact = (r["stats"] for r in cpu_batch("diffusion-gemma", [request, request | {"turbo_compact": True}]))
    assert full["diffusion_head_tokens"] < full["diffusion_work_tokens"] == 64 * full["diffusion_denoising_steps"]
    assert compact["diffusion_work_tokens"] < 64 * compact["diffusion_denoising_steps"]


REFUSALS = {
    "qwen3": [
        ({"temprature": 1}, "did you mean temperature"),
        ({"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]}, "messages[0] has no content"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"max_tokens": 1.5}, "whole number"),
        ({"seed": "x"}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"99999": 1}}, "token ids"),
        ({"generation_mode": "diffusion"}, "generation_mode"),
        ({"draft_kind": "eagle3"}, "none is loaded"),
        ({"draft_kind": "self"}, "Nemotron"),
        ({"draft_tree_size": 8}, "DFlash"),
        ({"turbo_topk": 3}, "turbo_topk applies only to"),
        ({"prompt": "also"}, "exactly one of"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "wizard"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "no images"),
        ({"messages": None, "prompt": ""}, "empty"),
        ({"messages": None, "prompt_token_ids": [1, 1024]}, "1024"),
        ({"messages": None, "prompt_token_ids": [7] * 4096}, "context of 4096"),
    ],
    "nemotron": [
        ({"generation_mode": "fast"}, "one of ar, linear_speculative, diffusion"),
        ({"block_length": 65}, "at most 64"),
        ({"threshold": 0.5}, "threshold applies only to"),
        ({"generation_mode": "diffusion", "threshold": 1.1}, "threshold is 1.1"),
        ({"generation_mode": "diffusion", "presence_penalty": 1}, "presence_penalty applies only to"),
        ({"generation_mode": "diffusion", "draft_kind": "ngram"}, "draft_kind"),
        ({"generation_mode": "diffusion", "minimal_topk": 2}, "minimal_topk"),
    ],
    "diffusion-gemma": [
        ({"max_denoising_steps": 0}, "max_denoising_steps is 0"),
        ({"repetition_penalty": 1.2}, "repetition_penalty applies only to"),
        ({"diffusion_turbo": True, "turbo_repeat_guard": 1}, "0, or at least 2"),
        ({"diffusion_turbo": True, "turbo_compact": True, "turbo_monotone": False}, "turbo_compact"),
        ({"diffusion_turbo": True, "turbo_accept": "confidence", "turbo_window": 4, "turbo_monotone": False}, "window"),
        ({"diffusion_turbo": True, "turbo_accept": "confidence", "turbo_threshold": [0.9, 0.5]}, "switch step"),
    ],
}


@pytest.mark.parametrize("model", REFUSALS)
def test_a_wrong_request_is_refused_by_name_and_the_next_still_runs(cpu_batch, model):
    # What ordinary clients send, and nulls, work with every family.
    neutral = {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0.0, "stop": None, "threshold": None}
    requests = [{"messages": STORY} | options for options, _ in REFUSALS[model]]
    *refused, last = cpu_batch(model, [*requests, {"messages": STORY, "max_tokens": 4.0} | neutral], errors=True)
    for (options, cause), result in zip(REFUSALS[model], refused, strict=True):
        assert cause in result.get("error", ""), options
    assert len(last["token_ids"]) == 4


def test_too_little_memory_is_said_in_one_line(cpu_batch):
    done = cpu_batch.attempt("qwen3", [], "--cache-memory", "1MB", "--max-context", 4096)
    assert done.returncode == 1
    assert "too little memory" in done.stderr
    assert done.stderr.count("\n") == 1


def test_the_reference_page_matches_the_option_table(build_dir):
    script = Path(__file__).resolve().parents[2] / "scripts" / "update_options_page.py"
    subprocess.run([sys.executable, script, "--check", "--build", build_dir], check=True)
