"""The small checkpoints against results from the upstream implementations."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

GROUPS = defaultdict(list)
for path in sorted((Path(__file__).parent.parent / "data" / "cases").glob("*.jsonl")):
    for line in path.read_text(encoding="utf-8").strip().split("\n"):
        case = json.loads(line)
        GROUPS[path.stem, case["model"], case.get("draft_model")].append(case)

# BF16 activations move the upstream code's own log-probabilities by up to 0.05. F32 leaves the four decimals that the
# cases are stored with, and 4-bit products on the CPU round their activations to 8 bits.
BF16_TOLERANCE = 0.08
F32_TOLERANCE = 0.001

# In this case's second canvas, two rows with entropies of 0.21 and 0.23 nats compete for the last place under the
# entropy bound. BF16 swaps them, which changes one token.
BF16_NEAR_TIES = {"entropy-odd-5"}


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: f"{group[0]}:{group[2] or group[1]}")
def test_cases(batch, group):
    _, model, draft = group
    cases = [case for case in GROUPS[group] if not (batch.on_gpu and case["name"] in BF16_NEAR_TIES)]
    tolerance = BF16_TOLERANCE if batch.on_gpu or "4bit" in model else F32_TOLERANCE
    results = batch(model, [case["request"] for case in cases], "--parallel", 4, draft=draft)
    for case, result in zip(cases, results, strict=True):
        expect = case["expect"]
        for key in ("prompt_token_ids", "token_ids", "finish_reason"):
            assert result[key] == expect[key], case["name"]
        stats = expect.get("stats", {})
        assert {key: result["stats"][key] for key in stats} == stats, case["name"]
        if "logprobs" in expect:
            assert result["logprobs"] == pytest.approx(expect["logprobs"], abs=tolerance), case["name"]
