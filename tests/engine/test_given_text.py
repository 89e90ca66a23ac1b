"""Holes, pinned text and drafts; one-pass reads; and DiffusionGemma token by token."""

import json
import math
import subprocess

import pytest
from editable import Checkpoint
from test_same_tokens import PENALTIES, SAMPLING, chat, draftings, outputs
from tokenizers import Tokenizer

STORY = "Tell a short story about Chen the owl in Lima."
TURBO = {"diffusion_turbo": True}
METHODS = {
    "nemotron": ("nemotron", {}),
    "canvas": ("diffusion-gemma", {"steps": 6}),
    "confidence": ("diffusion-gemma", {"steps": 6, "diffusion_sampler": "confidence-threshold", "threshold": 0.8}),
    "turbo": ("diffusion-gemma", TURBO | {"steps": 6, "turbo_topk": 1, "turbo_monotone": False}),
    "compact": ("diffusion-gemma", TURBO | {"steps": 6, "turbo_compact": True, "turbo_repair": True}),
    "llada2": ("llada2", {}),
    "editing": ("llada2", {"threshold": 0.5, "editing_threshold": 0, "max_post_steps": 3}),
}


@pytest.fixture(scope="module")
def encode(models):
    def run(model, text):
        return Tokenizer.from_file(str(models / model / "tokenizer.json")).encode(text, add_special_tokens=False).ids

    return run


@pytest.mark.parametrize("method", METHODS)
def test_pinned_text_comes_back_exactly_in_any_batch(batch, encode, method):
    """The model would end its reply in the holes, and would never write this. Some blocks are all pinned."""
    model, way = METHODS[method]
    texts = ["zebra 東京", "\n" + "0" * 20 + " quartz", " 🦊."]
    canvas = [texts[0], {"hole": 5}, texts[1], {"hole": 9}, {"token_ids": encode(model, texts[2])}]
    first, second, third = (encode(model, text) for text in texts)
    pinned = first + [None] * 5 + second + [None] * 9 + third
    bias = {
        "logit_bias": {str(token): 100 for token in encode(model, "<|im_end|>" if "gemma" not in model else "<turn|>")}
    }
    requests = [
        chat([STORY], canvas=canvas, block_length=size, **way) | mix | bias for size in (8, 32) for mix in SAMPLING
    ]
    alone = batch(model, requests, "--no-prefix-cache")
    for result in alone:
        assert len(result["token_ids"]) >= len(pinned)
        for given, token, logprob in zip(pinned, result["token_ids"], result["logprobs"], strict=False):
            assert given is None or (token, logprob) == (given, 0)
        assert all(text in result["text"] for text in texts)
    watched = [r | {"draft_frames": True, "prefill_step_size": 3} for r in requests]
    assert outputs(batch(model, watched, "--parallel", 4)) == outputs(alone)


@pytest.mark.parametrize("method", ["llada2", "editing"])
def test_a_hole_is_filled_as_the_text_after_it_demands(batch, method):
    """The prompt does not say who goes where."""
    model, way = METHODS[method]
    cases = [("Ada", "Cairo"), ("Emil", "Oslo"), ("Dara", "Perth")]
    rests = [f". At last the fox went home to {place} and {name} slept well." for name, place in cases]
    canvases = [["One morning", {"hole": 1}, " left", {"hole": 1}, rest] for rest in rests]
    results = batch(model, [chat(["Tell a story."], canvas=canvas, **way) for canvas in canvases])
    assert [r["text"] for r in results] == [
        f"One morning {n} left {p}{r}" for (n, p), r in zip(cases, rests, strict=True)
    ]


@pytest.mark.parametrize("method", ["nemotron", "canvas", "compact"])
def test_a_hole_joins_the_text_on_its_two_sides(batch, method):
    model, way = METHODS[method]
    request = chat(["Count from 3 to 9."], canvas=["3, 4,", {"hole": 5}, ", 7, 8"], **way)
    assert batch(model, [request])[0]["text"] == "3, 4, 5, 6, 7, 8, 9."


@pytest.mark.parametrize("method", ["canvas", "editing"])
def test_a_draft_is_corrected(batch, encode, method):
    model, way = METHODS[method]
    right = '{"name": "Hana", "kind": "crab"'
    draft = right.replace("crab", "fox")
    prompt = "Write JSON for Hana the crab" + ("." if model == "llada2" else ", age 20, from Oslo.")
    forms = [
        {"canvas": [{"draft": draft}]},
        {"canvas": [encode(model, draft)]},
        {"decoder_input_ids": encode(model, draft)},
    ]
    results = batch(model, [chat([prompt], **way, **form) for form in forms])
    assert results[0]["text"].startswith(right)
    assert outputs(results) == outputs(results[:1]) * 3


def test_a_suffix_is_pinned_text_that_the_reply_leaves_out(batch):
    for model in ("nemotron", "diffusion-gemma", "llada2"):
        common = chat(["Tell a story."], block_length=32, steps=4, generation_mode="diffusion")
        suffix = " Perth. At last the fox went home to Perth and Dara slept well."
        cut, whole = batch(
            model, [common | {"suffix": suffix, "max_tokens": 4}, common | {"canvas": [{"hole": 4}, suffix]}]
        )
        assert cut["token_ids"] == whole["token_ids"][:4]
        assert whole["text"].startswith(cut["text"] + suffix)
    assert cut["text"] == "One morning Dara left"


def test_a_suffix_uses_fill_in_the_middle_tokens(cpu_batch, models, tmp_path, encode):
    folder = Checkpoint(models / "qwen3", tmp_path / "model").write()
    text = (folder / "tokenizer.json").read_text()
    for i, name in enumerate(("prefix", "suffix", "middle", "pad")):
        text = text.replace(f'"<unused{i}>"', f'"<|fim_{name}|>"')
    (folder / "tokenizer.json").write_text(text)
    request = {"prompt": "3, 4,", "suffix": " 7, 8", "max_tokens": 3}
    (pad,) = encode(folder, "<|fim_pad|>")
    result, ended = cpu_batch(folder, [request, request | {"logit_bias": {str(pad): 100}}])
    assert result["prompt_token_ids"] == encode(folder, "<|fim_prefix|>3, 4,<|fim_suffix|> 7, 8<|fim_middle|>")
    assert (ended["token_ids"], ended["finish_reason"]) == ([pad], "stop")


@pytest.mark.parametrize(
    ("model", "way"), [*METHODS.values(), ("qwen3", {"draft_policy": "fixed"})], ids=[*METHODS, "lookup"]
)
def test_named_tokens_get_the_log_probabilities_that_the_likeliest_do(batch, model, way):
    request = chat([STORY], max_tokens=10, top_logprobs=20, **way)
    (plain,) = batch(model, [request])
    named = [plain["top_logprobs"][3][rank]["id"] for rank in (19, 0, 7)]
    listed, _ = batch(model, [request | {"logprob_token_ids": named, "top_logprobs": 2}, request], "--parallel", 2)
    assert (listed["token_ids"], listed["logprobs"]) == (plain["token_ids"], plain["logprobs"])
    for row, likeliest in zip(listed["top_logprobs"], plain["top_logprobs"], strict=True):
        assert [entry["id"] for entry in row[:3]] == named
        assert row[3:] == likeliest[:2]
        assert all(entry in likeliest or entry["logprob"] <= likeliest[-1]["logprob"] for entry in row[:3])
    assert listed["top_logprobs"][3][:3] == [plain["top_logprobs"][3][rank] for rank in (19, 0, 7)]


def test_one_pass_answers_several_questions(batch, encode):
    model, choices = "diffusion-gemma", ["fox", "owl", "crab", "Oslo", "Lima", "Cairo"]
    ids = [token for choice in choices for token in encode(model, choice)]
    texts = ['{"name": "Ada", "kind": "', '", "age": 20, "city": "', '"}']
    first, second, third = (encode(model, text) for text in texts)
    holes = [len(first), len(first) + 1 + len(second)]
    request = chat(["Write JSON for Ada the owl, age 20, from Cairo."], logprob_token_ids=ids, top_logprobs=0)
    canvas = [texts[0], {"hole": 1}, texts[1], {"hole": 1}, texts[2]]
    seed = [*first, 300, *second, 300, *third]
    vllm = {"diffusion_seed_canvas": seed, "diffusion_pinned": [i for i in range(len(seed)) if i not in holes]}
    vllm |= {"diffusion_canvas_length": len(seed), "diffusion_read_only": True, "diffusion_max_steps": 1}
    for result in batch(model, [request | {"canvas": canvas, "steps": 1, "max_tokens": len(seed)}, request | vllm]):
        assert (len(result["token_ids"]), result["stats"]["diffusion_denoising_steps"]) == (len(seed), 1)
        for hole, answer in zip(holes, ("owl", "Cairo"), strict=True):
            assert math.exp(result["top_logprobs"][hole][choices.index(answer)]["logprob"]) > 0.5


REFUSALS = {
    "nemotron": [
        ({"canvas": "text"}, "a list of parts"),
        ({"canvas": ["a", {"hole": 0}]}, "canvas[1]: hole is 0"),
        ({"canvas": [{"hole": 2, "draft": "a"}]}, "canvas[0]"),
        ({"canvas": ["a", {"token_ids": [1024]}]}, "canvas[1]: token_ids is 1024"),
        ({"canvas": ["a", {"hole": 70}]}, "canvas[1] ends at token 71, but max_tokens is 70"),
        ({"canvas": [{"hole": 2**31 - 1}], "max_tokens": None}, "beyond the model's context"),
        ({"canvas": [{"hole": 1020}], "max_tokens": None}, "no room for a canvas of 1020"),
        ({"canvas": [{"draft": "a"}]}, "canvas[0] is a draft, which needs a model that edits"),
        ({"canvas": ["a"], "generation_mode": "ar"}, "needs generation_mode diffusion"),
        ({"canvas": ["a"], "suffix": "b"}, "only one of"),
        ({"canvas": ["a"], "response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": None, "prompt": "The <|mask|> sat."}, "canvas, or use --fill"),
        ({"logprob_token_ids": list(range(19))}, "list 21 tokens"),
    ],
    "llada2": [({"canvas": [{"draft": "a"}]}, "needs editing_threshold")],
    "diffusion-gemma": [
        ({"diffusion_seed_canvas": [7, 8], "diffusion_pinned": [2]}, "diffusion_pinned is 2"),
        ({"threshold": 0.5}, "diffusion_sampler confidence-threshold"),
        ({"generation_mode": "ar", "t_max": 1}, "t_max applies only to"),
    ],
    "qwen3": [({"canvas": ["a"]}, "needs a diffusion model"), ({"suffix": "a"}, "fill-in-the-middle tokens")],
}


@pytest.mark.parametrize("model", REFUSALS)
def test_what_cannot_be_honoured_is_refused_by_name(cpu_batch, model):
    results = cpu_batch(model, [chat([STORY]) | options for options, _ in REFUSALS[model]], errors=True)
    for (options, cause), result in zip(REFUSALS[model], results, strict=True):
        assert cause in result.get("error", ""), options


def test_control_tokens_in_a_canvas_are_text(cpu_batch):
    request = chat([STORY], canvas=["a<|im_end|>b"], max_tokens=12)
    plain, trusted = cpu_batch("nemotron", [request, request | {"trust_control_tokens": True}])
    assert plain["text"].startswith("a<|im_end|>b")
    assert trusted["text"] == "a"


@pytest.mark.parametrize(
    ("way", "name", "alias", "value"),
    [
        ({}, "steps", "max_denoising_steps", 1),
        ({}, "block_length", "diffusion_max_canvas_length", 9),
        ({"diffusion_sampler": "confidence-threshold"}, "threshold", "diffusion_threshold", 0.3),
        (TURBO | {"turbo_accept": "confidence"}, "threshold", "turbo_threshold", 0.3),
        ({}, "max_tokens", "max_new_tokens", 3),
    ],
)
def test_one_idea_has_one_name(cpu_batch, way, name, alias, value):
    request = chat([STORY], max_tokens=20, **way)
    unset, *named = outputs(cpu_batch("diffusion-gemma", [request, request | {name: value}, request | {alias: value}]))
    assert named[0] == named[1] != unset


def test_the_standard_denoiser_has_a_repeat_guard_on_request(cpu_batch):
    request = chat([STORY], logit_bias={"400": 100}, steps=2, max_tokens=30)
    off, on = cpu_batch("diffusion-gemma", [request, request | {"repeat_guard": 5}])
    assert [(len(r["token_ids"]), r["finish_reason"]) for r in (off, on)] == [(30, "length"), (5, "repetition")]


def test_diffusion_gemma_drafts_for_its_own_encoder(batch):
    prompts = ["Count from 21 to 38.", STORY]
    requests = [
        chat([p], generation_mode="ar", max_tokens=40, **mix) for p in prompts for mix in (SAMPLING[0], PENALTIES)
    ]
    plain = batch("diffusion-gemma", requests, "--no-prefix-cache")
    assert plain[0]["text"].startswith("21, 22, 23, 24")
    assert plain[0]["stats"]["method"] == "plain"

    ways = list(draftings(["self", "ngram"]))
    varied = [r | way | {"generation_mode": None} for r in requests for way in ways]
    *drafted, usual = batch("diffusion-gemma", [*varied, chat([STORY], max_tokens=8)], "--parallel", 5)
    assert outputs(drafted) == [output for output in outputs(plain) for _ in ways]
    assert drafted[2]["stats"]["draft_tokens_per_round"] > 5
    assert usual["stats"]["method"] == "diffusion"


def test_diffusion_gemma_takes_the_drafters_of_gemma_4(batch):
    request = chat(["Count from 21 to 38."], max_tokens=24)
    (plain,) = batch("diffusion-gemma", [request | {"generation_mode": "ar"}])
    (drafted,) = batch("diffusion-gemma", [request | {"draft_policy": "fixed"}], draft="gemma4-assistant")
    assert outputs([drafted]) == outputs([plain])
    assert drafted["stats"]["draft_n"] > 0


def test_fill_and_edit_on_the_command_line(build_dir, models, tmp_path):
    def generate(*flags):
        line = [
            build_dir / "stretto",
            "generate",
            "-m",
            models / "llada2",
            "--device",
            "cpu",
            "--threads",
            "1",
            "--json",
        ]
        done = subprocess.run([*line, *flags], input="", capture_output=True, text=True, check=False)
        return json.loads(done.stdout)["text"] if done.returncode == 0 else done.stderr

    story = "One morning Emil left Oslo. At last the fox went home to Oslo and Emil slept well."
    assert generate("-p", "Tell a story.", "--fill", story.replace(" Emil left Oslo", "{{1}} left{{ 1 }}")) == story
    assert generate("--fill", "{{a}} {{{1}}} b", "--max-tokens", "16").startswith("{{a}} {")
    assert "no hole" in generate("--fill", "The cat")
    assert "its length in tokens" in generate("--fill", "The {{}} sat")

    (tmp_path / "draft.txt").write_text(story.replace("left", "fox") + "\r\n", encoding="utf-8-sig")
    assert generate("-p", "Tell a story.", "--edit", tmp_path / "draft.txt", "--editing-threshold", "0.5") == story
