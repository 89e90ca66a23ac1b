"""Same request, same seed, same tokens: nothing else may change a token or a bit of a log-probability."""

import base64
import io
import json
import random

import pytest
from editable import Checkpoint, read_tensors
from PIL import Image

STORY = "Tell a long story about Chen the owl in Quito."
# The second is longer than the Gemma checkpoints' window of 32 many times over, and the third is unlike the training
# data, so that its distributions are flat and a wrong bit soon changes a token.
CONVERSATIONS = [
    [STORY],
    ["Count from 10 to 60.", ", ".join(map(str, range(10, 61))) + ".", "Count from 21 to 38."],
    ["What is the weather in the anchor? 東京 zebra quartz"],
]
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "min_p": 0.001, "logit_bias": {"265": -3}},
]
PENALTIES = {"temperature": 0.8, "repetition_penalty": 1.6, "presence_penalty": 0.7, "frequency_penalty": 0.4}

# Model, draft model, and the kinds of drafting that they offer.
PAIRS = [
    ("nemotron", None, ["self", "ngram"]),
    ("qwen3", "qwen3-dflash", ["dflash", "ngram"]),
    ("qwen3", "qwen3-eagle3", ["eagle3"]),
    ("gemma4", "gemma4-dflash", ["dflash", "ngram"]),
    ("gemma4", "gemma4-assistant", ["mtp"]),
    ("qwen3.5", None, ["mtp", "ngram"]),
    ("nemotron-mlx-4bit", None, ["self"]),
]
PAIR_IDS = [draft or model for model, draft, _ in PAIRS]

DIFFUSION = {
    "nemotron": [
        {"generation_mode": "diffusion"},
        {"generation_mode": "diffusion", "sampler": "bound", "ar_weight": 0.3, "block_length": 13},
        {"generation_mode": "ar"},
        {"generation_mode": "linear_speculative", "draft_threshold": 0.8},
    ],
    "diffusion-gemma": [
        {"max_denoising_steps": 6},
        {"max_denoising_steps": 5, "diffusion_sampler": "confidence-threshold", "diffusion_max_canvas_length": 21},
        {"max_denoising_steps": 6, "diffusion_turbo": True, "turbo_repair": True},
        {"max_denoising_steps": 6, "diffusion_turbo": True, "turbo_compact": True, "diffusion_max_canvas_length": 40},
    ],
}


def chat(turns, **options):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return {"messages": messages, "seed": 11, "logprobs": True, "top_logprobs": 2, "max_tokens": 70} | options


def outputs(results):
    keys = ("token_ids", "logprobs", "top_logprobs", "text", "finish_reason")
    return [[result[key] for key in keys] for result in results]


def draftings(kinds):
    for kind in kinds:
        yield {"draft_kind": kind, "draft_policy": "auto"}
        yield {"draft_kind": kind, "draft_policy": "adaptive"}
        yield {"draft_kind": kind, "draft_policy": "fixed", "draft_block_size": 7}
        if kind == "dflash":
            yield {"draft_kind": kind, "draft_policy": "fixed", "draft_tree_size": 64}
            yield {"draft_kind": kind, "draft_policy": "auto", "draft_tree_size": 9}


@pytest.mark.parametrize(("model", "draft", "kinds"), PAIRS, ids=PAIR_IDS)
def test_drafts_batches_chunks_and_threads_change_no_bit(batch, model, draft, kinds):
    requests = [chat(turns, ignore_eos=True, **mix) for turns in CONVERSATIONS for mix in [*SAMPLING, PENALTIES]]
    plain = outputs(batch(model, [r | {"draft_kind": "none"} for r in requests], "--no-prefix-cache", draft=draft))
    assert len({tuple(output[0]) for output in plain}) > len(CONVERSATIONS), "sampling should vary the replies"

    ways = [{"draft_kind": "none"}, *draftings(kinds)]
    varied = [r | way | {"prefill_step_size": (1, 7, 33, 512)[i % 4]} for r in requests for i, way in enumerate(ways)]
    expected = [output for output in plain for _ in ways]
    together = batch(model, varied, "--parallel", 13, "--threads", 3, draft=draft)
    assert outputs(together) == expected
    alone = batch(model, varied[::5], "--no-prefix-cache", "--threads", 2, draft=draft)
    assert outputs(alone) == expected[::5]

    assert sum(result["stats"]["cached_tokens"] for result in together) > 0
    for kind in kinds:
        stats = [result["stats"] for result in together if result["stats"]["method"] == kind]
        assert 0 < sum(s["draft_n_accepted"] for s in stats) < sum(s["draft_n"] for s in stats)


@pytest.mark.parametrize("model", DIFFUSION)
def test_diffusion_requests_share_passes_and_keep_their_results(batch, model):
    requests = [chat(turns, **mix, **way) for turns in CONVERSATIONS for mix in SAMPLING for way in DIFFUSION[model]]
    alone = batch(model, requests, "--no-prefix-cache")
    watched = [r | {"draft_frames": True, "prefill_step_size": 5 + i} for i, r in enumerate(requests)]
    assert outputs(batch(model, watched, "--parallel", 7, "--threads", 3)) == outputs(alone)


def picture(seed):
    file = io.BytesIO()
    Image.frombytes("RGB", (3, 3), random.Random(seed).randbytes(27)).resize((96, 96)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def test_images_keep_their_results_in_the_prefix_cache_and_in_chunks(batch):
    """The prompts have the same tokens, and differ in the pixels of one image."""
    text = {"type": "text", "text": STORY * 3}
    pairs = [(0, 1), (0, 2), (3, 1), (0, 1)]
    requests = [chat([[text, picture(a), text, picture(b), text]], max_tokens=12) for a, b in pairs]
    alone = outputs(batch("diffusion-gemma", requests, "--no-prefix-cache"))
    assert len({str(output) for output in alone}) == 3
    for parallel in (1, 4):
        chunked = [request | {"prefill_step_size": 5 + 7 * i} for i, request in enumerate(requests)]
        results = batch("diffusion-gemma", chunked, "--parallel", parallel)
        assert outputs(results) == alone
        assert parallel > 1 or results[-1]["stats"]["cached_tokens"] > 0


@pytest.mark.parametrize(("draft", "kind"), [("gemma4-dflash", "dflash"), ("gemma4-assistant", "mtp")])
@pytest.mark.parametrize("attention", [None, "vision"])
def test_drafts_change_no_bit_after_images(batch, models, tmp_path, draft, kind, attention):
    """The small Gemma 4 borrows DiffusionGemma's vision tower, which has its width."""
    donor = models / "diffusion-gemma"
    config = json.loads((donor / "config.json").read_text())
    keys = ("vision_config", "vision_soft_tokens_per_image", "boi_token_id", "eoi_token_id", "image_token_id")
    seeing = Checkpoint(models / "gemma4", tmp_path / "seeing")
    seeing.set({key: config[key] for key in keys} | {"text_config.use_bidirectional_attention": attention})
    seeing.tensors |= {
        name: values for name, values in read_tensors(donor / "model.safetensors").items() if "vision" in name
    }
    model = seeing.rename("model.encoder.", "model.").write()

    text = {"type": "text", "text": STORY}
    requests = [chat([[picture(seed), text, picture(2), text]], max_tokens=40, ignore_eos=True) for seed in (0, 1)]
    plain = outputs(batch(model, [r | {"draft_kind": "none"} for r in requests], "--no-prefix-cache", draft=draft))
    assert plain[0] != plain[1]
    ways = list(draftings([kind]))
    varied = [r | way | {"prefill_step_size": 5 + 29 * i} for r in requests for i, way in enumerate(ways)]
    results = batch(model, varied, "--parallel", 4, draft=draft)
    assert outputs(results) == [output for output in plain for _ in ways]
    assert sum(result["stats"]["draft_n_accepted"] for result in results) > 0


@pytest.mark.parametrize(("model", "draft", "kinds"), PAIRS[:6], ids=PAIR_IDS[:6])
def test_a_reply_ends_at_any_index_of_a_block(batch, model, draft, kinds):
    request = chat([STORY], max_tokens=20, draft_kind="none")
    (whole,) = batch(model, [request], draft=draft)
    tokens = whole["token_ids"]
    limits = [request | {"max_tokens": n} for n in range(1, 21)]
    texts = [result["text"] for result in batch(model, limits, draft=draft)]
    endings = limits + [request | {"stop_token_ids": [token]} for token in tokens]
    endings += [request | {"stop": text[-5:]} for text in texts]

    ways = [{"draft_kind": kind, "draft_policy": "fixed", "draft_block_size": 8} for kind in kinds]
    ways += [ways[0] | {"draft_tree_size": 16}] if kinds[0] == "dflash" else []
    results = batch(model, endings + [ending | way for way in ways for ending in endings], "--parallel", 4, draft=draft)
    plain, drafted = results[:60], results[60:]
    assert outputs(drafted) == outputs(plain) * len(ways)
    assert max(result["stats"]["tokens_per_pass"] for result in drafted) > 1
    for i in range(20):
        assert (plain[i]["token_ids"], plain[i]["finish_reason"]) == (tokens[: i + 1], "length")
        assert plain[20 + i]["token_ids"] == tokens[: tokens.index(tokens[i]) + 1]
        assert plain[40 + i]["text"] == whole["text"][: whole["text"].index(texts[i][-5:])]
        assert plain[20 + i]["finish_reason"] == plain[40 + i]["finish_reason"] == "stop"


def test_trees_keep_more_drafts_than_chains(batch):
    for model in ("qwen3", "gemma4"):
        prompts = [[STORY], ["Count from 21 to 48."], ["Repeat: mirror forest silver winter river cloud window"]]
        requests = [chat(p, draft_policy="fixed", draft_tree_size=size) for size in (0, 64) for p in prompts]
        rounds = [result["stats"]["draft_rounds"] for result in batch(model, requests, draft=f"{model}-dflash")]
        assert sum(rounds[3:]) < sum(rounds[:3])
