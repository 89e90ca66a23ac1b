"""LLaDA2 and SDAR."""

import json

import numpy as np
import pytest
from editable import Checkpoint
from numpy_llada2 import DELETE, SMALL, SPLIT, Llada2, chatterer, check_logits, one_step_request
from test_same_tokens import SAMPLING, chat, outputs

STORY = "Tell a short story about Chen the owl in Lima."
TOLD = "One morning Chen left Lima. At last the owl went home to Lima and Chen slept well."
EDITING = {"threshold": 0.5, "editing_threshold": 0}
INDEL = {"delete_token_id": DELETE, "split_token_id": SPLIT}
VARIANTS = {
    "mini": {},
    "biased": {"use_qkv_bias": True, "use_bias": True, "use_qk_norm": False, "tie_word_embeddings": True},
    "one expert": {"num_experts_per_tok": 1, "num_shared_experts": 2, "first_k_dense_replace": 0},
    "unnormalized": {"norm_topk_prob": False, "num_shared_experts": 0, "partial_rotary_factor": 0.25, "rotary_dim": 8},
    "routed by block": {"block_size": 8, "expert_capacity": 5},
}


@pytest.fixture
def sdar(models, tmp_path):
    """Qwen3's weights, which write nonsense under this mask."""
    return Checkpoint(models / "qwen3", tmp_path / "sdar").set({"model_type": "sdar", "mask_token_id": 5}).write()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits(batch, tmp_path, variant):
    model = Llada2(SMALL | VARIANTS[variant])
    results = batch(model.write(tmp_path / "model"), [one_step_request(size, 8) for size in (3, 16, 45)])
    check_logits(model, results, 8, batch.on_gpu)


def test_filling_editing_insertion_and_deletion_follow_the_references(cpu_batch, models, tmp_path):
    """tests/reference/block_rules.py made the cases. Their margins are too narrow for BF16."""
    cases = [json.loads(line) for line in (models.parent / "llada2-rules.jsonl").read_text().splitlines()]
    for config in ({}, INDEL):
        chosen = [case for case in cases if case["config"] == config]
        folder = chatterer(**config).write(tmp_path / str(len(config)))
        results = cpu_batch(folder, [case["request"] for case in chosen], "--parallel", 4)
        assert [result["token_ids"] for result in results] == [case["token_ids"] for case in chosen]
        assert all(sum(r["stats"][name] for r in results) > 0 for name in ("diffusion_edits", "diffusion_post_steps"))


@pytest.mark.parametrize("way", [{}, EDITING, {"threshold": 0.7, "editing_threshold": 0.5}])
def test_the_trained_model_writes_sense(batch, way):
    story, record = batch("llada2", [chat([STORY], **way), chat(["Write JSON for Hana the crab."], **way)])
    assert (story["text"], story["finish_reason"]) == (TOLD, "stop")
    assert json.loads(record["text"]) == {"name": "Hana", "kind": "crab"}
    assert story["stats"]["tokens_per_pass"] > 4


def test_max_tokens_only_cuts_the_reply(batch):
    for way in ({}, EDITING):
        whole, *cut = batch("llada2", [chat(["Tell a story."], max_tokens=n, **way) for n in (70, 1, 9, 20)])
        for result, n in zip(cut, (1, 9, 20), strict=True):
            assert (result["token_ids"], result["logprobs"]) == (whole["token_ids"][:n], whole["logprobs"][:n])


@pytest.mark.parametrize("family", ["llada2", "2.2", "sdar"])
def test_batches_chunks_and_the_prefix_cache_change_no_bit(batch, family, sdar, tmp_path):
    ways = [{}, EDITING | {"max_post_steps": 3}, {"block_length": 16}, {"block_length": 12}, {"block_length": 64}]
    model = sdar if family == "sdar" else family
    if family == "2.2":
        model = chatterer(**INDEL, block_size=8, expert_capacity=5).write(tmp_path / "model")
        ways = [{"max_post_steps": 3}, {"editing_threshold": None}]
    elif family == "sdar":
        ways = [{}, {"block_length": 8, "steps": 2}]
    endings = ("", " Tell a story.")
    prompts = [["Tell a story."], *([STORY, TOLD] * 2 + [STORY + ending] for ending in endings)]
    requests = [
        chat(p, ignore_eos=True, max_tokens=30, **mix, **way) for p in prompts for mix in SAMPLING[::2] for way in ways
    ]
    alone = batch(model, requests, "--no-prefix-cache")
    varied = [r | {"draft_frames": True, "prefill_step_size": 1 + 5 * i} for i, r in enumerate(requests)]
    together = batch(model, varied, "--parallel", 5, "--threads", 2)
    assert outputs(together) == outputs(alone)
    assert sum(result["stats"]["cached_tokens"] for result in together) > 0


def test_requests_that_outgrow_the_cache_keep_their_results(cpu_batch):
    """Each needs most of the cache, so all but the oldest are preempted, or wait."""
    canvas = [{"hole": 40}, " went home", {"hole": 300}, " well."]
    requests = [
        chat([STORY], canvas=canvas, ignore_eos=True, max_tokens=600, steps=2, temperature=1, seed=seed)
        for seed in range(3)
    ]
    crowded = cpu_batch("llada2", requests, "--parallel", 3, "--cache-memory", "1500KB", "--max-context", 700)
    roomy = cpu_batch("llada2", requests)
    assert outputs(crowded) == outputs(roomy)
    assert sum(r["stats"]["passes"] for r in crowded) > sum(r["stats"]["passes"] for r in roomy)


@pytest.mark.parametrize("way", [{}, EDITING])
def test_a_schema_corrects_only_a_reply_that_breaks_it(batch, way):
    def reply_format(kinds):
        properties = {"name": {"type": "string", "maxLength": 8}, "kind": {"enum": kinds}}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    request = chat(["Write JSON for Hana the crab."], **way)
    free, valid, broken = batch("llada2", [request, request | reply_format(["crab"]), request | reply_format(["moth"])])
    assert (valid["token_ids"], valid["stats"]["diffusion_steered"]) == (free["token_ids"], False)
    assert json.loads(broken["text"]) == {"name": "Hana", "kind": "moth"}
    assert broken["stats"]["diffusion_steered"]


def test_a_schema_holds_whatever_the_model_writes(batch, sdar, tmp_path):
    schema = {"type": "array", "items": {"enum": ["fox", "owl", 17]}, "minItems": 7, "maxItems": 7}
    options = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "max_tokens": 900}
    for model in (sdar, chatterer(**INDEL).write(tmp_path / "model")):
        for result in batch(model, [chat([STORY], block_length=8, **mix, **options) for mix in SAMPLING]):
            assert [item in ("fox", "owl", 17) for item in json.loads(result["text"])] == [True] * 7


def test_tools(batch):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Perth"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    requests = [
        chat(["What is the weather in Perth?"], tools=tools),
        chat([STORY], tools=tools, tool_choice="required"),
    ]
    free, forced = (result["tool_calls"][0]["function"] for result in batch("llada2", requests))
    assert (free["name"], json.loads(free["arguments"])) == ("get_weather", {"city": "Perth"})
    assert json.loads(forced["arguments"])["city"] in ("Oslo", "Perth")


def test_mlx_names_and_stacked_experts(cpu_batch, models, tmp_path):
    converted = Checkpoint(models / "llada2", tmp_path / "mlx")
    tensors = converted.tensors
    for first in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(first.replace(".experts.0.", f".experts.{e}.")) for e in range(8)]
        tensors[first.replace(".experts.0.", ".switch_mlp.")] = np.stack(experts)
    converted.tensors = {"language_model." + name: values for name, values in tensors.items()}
    assert cpu_batch(converted.write(), [chat([STORY])])[0]["text"] == TOLD


def test_sdar_takes_the_mask_token_that_its_tokenizer_names(cpu_batch, models, tmp_path, sdar):
    folder = Checkpoint(models / "qwen3", tmp_path / "named").set({"model_type": "sdar"}).write()
    assert "mask_token_id is 151669" in cpu_batch.attempt(folder, []).stderr
    (folder / "tokenizer_config.json").write_text(json.dumps({"mask_token": "<|mask|>", "eos_token": "<|im_end|>"}))
    requests = [chat([STORY], max_tokens=9)]
    assert outputs(cpu_batch(folder, requests)) == outputs(cpu_batch(sdar, requests))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"score_function": "softmax"}, "score_function 'softmax'"),
        ({"norm_head": True}, "norm_head"),
        ({"n_group": 3}, "n_group = 3"),
        ({"topk_group": 5}, "topk_group"),
        ({"expert_capacity": 1, "block_size": 32}, "expert_capacity"),
        ({"rotary_dim": 8}, "rotary_dim is 8"),
        ({"delete_token_id": 7}, "split_token_id"),
    ],
)
def test_a_wrong_config_is_refused_by_its_key(cpu_batch, models, tmp_path, changes, cause):
    assert cause in cpu_batch.attempt(Checkpoint(models / "llada2", tmp_path / "model").set(changes).write(), []).stderr


def test_refusals_name_what_would_work(cpu_batch, tmp_path):
    refusals = [
        ({"generation_mode": "ar"}, "only diffusion"),
        ({"ar_weight": 0.5}, "ar_weight applies only to Nemotron"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"block_length": 16}, "blocks of 8"),
        ({"steps": 4}, "max_post_steps"),
        ({"max_post_steps": 0}, "editing_threshold to null"),
        ({"max_post_steps": 4, "editing_threshold": None}, "with an editing_threshold"),
        ({"canvas": ["a", {"hole": 1}, "b"]}, "canvas[2] is pinned after rows"),
    ]
    model = chatterer(**INDEL, block_size=8, expert_capacity=5).write(tmp_path / "model")
    results = cpu_batch(model, [chat([STORY], **options) for options, _ in refusals], errors=True)
    for (options, cause), result in zip(refusals, results, strict=True):
        assert cause in result.get("error", ""), options
