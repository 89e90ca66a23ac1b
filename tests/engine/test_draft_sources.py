"""A plain model, DFlash 2, DSpark, lookup beside them, earlier replies and `prediction`: each saves passes, and none
changes a bit."""

import json
import random
import shutil

import pytest
from editable import Checkpoint

STORY = "Tell a long story about Chen the owl in Quito."
PROMPTS = [STORY, "Count from 10 to 60.", "What is the weather in the anchor? 東京 zebra quartz"]
SAMPLING = [{"temperature": 0}, {"temperature": 1.2, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.2}]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
FIXED = {"draft_policy": "fixed"}


def chat(prompt, **options):
    request = {"messages": [{"role": "user", "content": prompt}], "seed": 11, "logprobs": True, "max_tokens": 70}
    return request | {"temperature": 0} | options


def outputs(results):
    return [[result[key] for key in ("token_ids", "logprobs", "finish_reason")] for result in results]


def total(results, statistic):
    return sum(result["stats"].get(statistic, 0) for result in results)


def blurred(models, name, folder):
    """The model with some noise on its weights, which makes a drafter that is often right and often wrong."""
    checkpoint = Checkpoint(models / name, folder)
    noise = random.Random(0)
    for key, values in checkpoint.tensors.items():
        if key.endswith("down_proj.weight"):
            checkpoint.tensors[key] = values * [noise.uniform(0, 2) for _ in range(values.shape[1])]
            checkpoint.tensors[key] = checkpoint.tensors[key].astype(values.dtype)
    return checkpoint.write()


@pytest.mark.parametrize(
    ("model", "draft", "kind"),
    [
        ("qwen3", "qwen3-dflash2", "dflash2"),
        ("qwen3", "qwen3-dspark", "dspark"),
        ("qwen3", "qwen3.5", "model"),
        ("qwen3.5", None, "model"),
        ("gemma4", None, "model"),
    ],
)
def test_no_bit_changes_in_batches_and_under_schemas(batch, models, tmp_path, model, draft, kind):
    draft = draft or blurred(models, model, tmp_path / "draft")
    requests = [chat(prompt, ignore_eos=True, **mix) for prompt in PROMPTS for mix in SAMPLING]
    requests.append(chat(STORY, response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}))
    plain = outputs(batch(model, [r | {"draft_kind": "none"} for r in requests], "--no-prefix-cache"))

    ways = [{}, {"draft_kind": kind, "draft_policy": "adaptive"}, FIXED | {"draft_block_size": 9}]
    ways += [] if kind == "model" else [FIXED | {"draft_tree_size": 64}, {"draft_tree_size": 9}]
    varied = [r | way | {"prefill_step_size": (512, 7, 33)[i % 3]} for r in requests for i, way in enumerate(ways)]
    expected = [output for output in plain for _ in ways]
    together = batch(model, varied, "--parallel", 7, draft=draft)
    assert outputs(together) == expected
    assert {result["stats"]["method"] for result in together} == {kind}
    assert 0 < total(together, "draft_n_accepted") < total(together, "draft_n")
    assert outputs(batch(model, varied[:: len(ways)], draft=draft)) == plain


@pytest.mark.parametrize("draft", ["qwen3-dflash2", "qwen3-dspark"])
def test_the_trained_path_drafters_are_mostly_right(batch, draft):
    prompts = ["Tell a long story about Emil the fox in Cairo.", "Count from 29 to 50."]
    results = batch(
        "qwen3", [chat(p, max_tokens=150, draft_tree_size=n) | FIXED for n in (0, 40) for p in prompts], draft=draft
    )
    chains, trees = results[:2], results[2:]
    # Chance is one in 1024. A block has 7 drafts.
    assert total(chains, "draft_n_accepted") > 2 * total(chains, "draft_rounds")
    assert total(trees, "draft_rounds") < total(chains, "draft_rounds")


@pytest.mark.parametrize("model", ["qwen3", "qwen3.5", "gemma4"])
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_model_that_drafts_for_itself_is_always_right(batch, model, temperature):
    """The later turns begin in the prefix cache, and the last one is beyond Gemma's sliding window."""
    requests = [
        chat(STORY * repeats, temperature=temperature, ignore_eos=True, draft_kind="model", **way)
        for repeats in (1, 4, 20)
        for way in ({"draft_tree_size": 0}, FIXED, FIXED | {"draft_block_size": 32 if model == "qwen3.5" else 64})
    ]
    results = batch(model, requests, draft=model)
    assert total(results, "draft_n_accepted") == total(results, "draft_n") > 0
    assert results[-1]["stats"]["cached_tokens"] > 0
    assert results[-1]["stats"]["draft_rounds"] == (3 if model == "qwen3.5" else 2)


def test_a_plain_drafter_may_have_a_shorter_context_and_other_padding(batch, models, tmp_path):
    short = Checkpoint(models / "qwen3", tmp_path / "short").set({"max_position_embeddings": 64, "vocab_size": 1000})
    short.tensors["model.embed_tokens.weight"] = short.tensors["model.embed_tokens.weight"][:1000]
    requests = [chat(STORY * n, ignore_eos=True, max_tokens=100) | FIXED for n in (1, 8)]
    requests.append(
        {"prompt_token_ids": [1020, 300, 1023], "max_tokens": 9, "temperature": 0, "logprobs": True} | FIXED
    )
    results = batch("qwen3", requests, draft=short.write())
    assert outputs(results) == outputs(batch("qwen3", requests))
    assert 20 < results[0]["stats"]["draft_n_accepted"] < 64
    assert results[1]["stats"]["draft_n"] == 0


def test_lookup_runs_beside_a_drafter_unless_a_kind_is_named(batch):
    request = chat(STORY, max_tokens=200)
    first, again, named = batch("qwen3", [request, request, request | {"draft_kind": "eagle3"}], draft="qwen3-eagle3")
    assert outputs([first, again]) == outputs([named]) * 2
    assert again["stats"]["lookup_n_accepted"] > first["stats"]["lookup_n_accepted"]
    assert "lookup_n" not in named["stats"]


def test_earlier_replies_draft_within_one_salt_and_only_with_the_prefix_cache(batch):
    request = chat(STORY, max_tokens=120, cache_salt="ours") | FIXED
    requests = [request, request | {"cache_salt": "theirs"}, request]
    first, stranger, again = (result["stats"]["draft_rounds"] for result in batch("qwen3", requests))
    assert stranger == first > 4 * again
    assert {result["stats"]["draft_rounds"] for result in batch("qwen3", requests, "--no-prefix-cache")} == {first}


def edits(text):
    words = text.split(" ")
    yield text
    yield " ".join([*words[:30], *words[50:]])  # The reply inserts what is missing here,
    yield " ".join([*words[:30], *["zebra quartz"] * 20, *words[30:]])  # deletes this,
    yield " ".join(["Sure:", *words[:20], "anchor", *words[21:60], "7", *words[61:]])  # and replaces these.


@pytest.mark.parametrize(("model", "draft"), [("qwen3", None), ("qwen3.5", None), ("qwen3", "qwen3-eagle3")])
def test_a_prediction_finds_its_place_again_after_edits(batch, model, draft):
    request = chat(STORY, max_tokens=200)
    (plain,) = batch(model, [request | {"draft_kind": "none"}], draft=draft)
    tokens = len(plain["token_ids"])
    # Qwen3.5's own head is right for whole blocks, and would take the rounds that the counts below are about.
    ways = [FIXED | {"draft_block_size": 32} | ({"draft_kind": "none"} if model == "qwen3.5" else {}), {}]
    requests = [request | way | {"prediction": text} for way in ways for text in edits(plain["text"])]
    results = batch(model, requests, "--no-prefix-cache", draft=draft)
    assert outputs(results) == outputs([plain]) * len(requests)
    assert results[0]["stats"]["rejected_prediction_tokens"] == 0
    assert results[0]["stats"]["passes"] <= tokens // 32 + 3
    assert total(results[1:4], "rejected_prediction_tokens") > 0
    # Each first edit comes before the middle, and the request's drafter takes the rounds in which the place is unsure.
    assert min(result["stats"]["accepted_prediction_tokens"] for result in results[1:4]) > tokens * 0.6
    assert "accepted_prediction_tokens" not in plain["stats"]


def test_a_prediction_in_each_of_its_forms(cpu_batch):
    request = chat("Count from 10 to 30.", draft_kind="none") | FIXED
    (plain,) = cpu_batch("qwen3", [request])
    text = plain["text"]
    parts = [{"type": "text", "text": text[:9]}, {"type": "text", "text": text[9:]}]
    forms = [text, {"type": "content", "content": text}, {"type": "content", "content": parts}]
    results = cpu_batch("qwen3", [request | {"prediction": form} for form in forms])
    assert len({result["stats"]["accepted_prediction_tokens"] for result in results}) == 1
    assert results[0]["stats"]["passes"] < plain["stats"]["passes"] / 5

    bad = [7, {"content": text}, {"type": "content", "content": [{"type": "image_url"}]}]
    for result in cpu_batch("qwen3", [request | {"prediction": form} for form in bad], errors=True):
        assert "prediction" in json.dumps(result["error"])


def test_diffusion_says_once_that_it_has_no_use_for_a_prediction(cpu_batch):
    request = chat("Count from 10 to 30.", generation_mode="diffusion")
    done = cpu_batch.attempt("nemotron", [request | {"prediction": "10, 11, 12"}] * 2)
    assert done.returncode == 0
    assert done.stderr.count("prediction has no effect") == 1
    assert "prediction" not in cpu_batch.attempt("nemotron", [request]).stderr


def test_a_drafter_that_is_never_right_is_reported_once(cpu_batch, models, tmp_path):
    broken = Checkpoint(models / "qwen3-dflash", tmp_path / "broken")
    broken.tensors["norm.weight"] = -broken.tensors["norm.weight"]
    requests = [chat(STORY) | FIXED] * 3
    assert cpu_batch.attempt("qwen3", requests, draft=broken.write()).stderr.count("almost never right") == 1
    assert "almost never right" not in cpu_batch.attempt("qwen3", requests, draft="qwen3-dflash").stderr


def test_auto_says_that_it_knows_no_drafter(cpu_batch):
    done = cpu_batch.attempt("qwen3", [chat(STORY)], "--draft-model", "auto")
    assert "no draft model is known for qwen3" in done.stderr
    assert json.loads(done.stdout)["stats"]["method"] == "ngram"


def test_a_plain_drafter_with_other_tokens_is_refused_without_its_weights(cpu_batch, models, tmp_path):
    other = shutil.copytree(models / "gemma4", tmp_path / "other")
    (other / "model.safetensors").write_bytes(b"")
    assert "has another tokenizer" in cpu_batch.attempt("qwen3", [chat(STORY)], draft=other).stderr
