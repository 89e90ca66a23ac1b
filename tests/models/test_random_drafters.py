"""DFlash 2, DSpark and DFlash's rarer keys on random weights, where nothing is ever accepted. So these compare the
drafts themselves, which the server shows in its draft frames."""

import json
import urllib.request

import numpy as np
import pytest
from numpy_drafters import Dflash, Qwen3
from serving import Server, events
from tokenizers import Tokenizer

DRAFTS = 7
PROMPTS = [np.random.default_rng(size).integers(300, 700, size).tolist() for size in (2, 9, 31, 40, 70, 71)]


def randomized(checkpoint):
    """Every tensor at full size: a convolution that is the identity, or a faint bias, would hide mistakes."""
    noise = np.random.default_rng(0)
    for name, values in checkpoint.tensors.items():
        if values.ndim == 1:
            scale, offset = 0.3, 1
        else:
            scale, offset = (
                (0.5 if "codebook" in name or "markov" in name or "base" in name else values.shape[1] ** -0.5),
                0,
            )
        checkpoint.tensors[name] = noise.normal(offset, scale, values.shape).astype(np.float32)
    return checkpoint


@pytest.fixture
def check_first_drafts(build_dir, copy, models):
    """`reference(tokens, features)` gives the drafts after `tokens`, from the features of all but the last."""

    def run(checkpoint, taps, reference):
        target = Qwen3(copy("qwen3"))
        tokenizer = Tokenizer.from_file(str(models / "qwen3" / "tokenizer.json"))
        options = {"max_tokens": 20, "temperature": 0, "ignore_eos": True, "skip_special_tokens": False}
        options |= {"draft_policy": "fixed", "draft_frames": True, "stream": True}
        with Server(build_dir, models / "qwen3", "--device", "cpu", "--draft-model", checkpoint.write()) as server:
            for prompt in PROMPTS:
                body = json.dumps(options | {"prompt": prompt}).encode()
                request = urllib.request.Request(
                    server.url + "/v1/completions", body, {"Content-Type": "application/json"}
                )
                with urllib.request.urlopen(request) as response:
                    choices = [choice for chunk in events(response) for choice in chunk["choices"]]
                (span,) = next(choice["draft_frame"] for choice in choices if choice.get("draft_frame"))["spans"]

                final = target.norm("model.norm", target.features(prompt, [8])[-1])
                bonus = int(target.linear("model.embed_tokens", final).argmax())
                drafts = reference([*prompt, bonus], target.features(prompt, taps))
                assert span["tokens"] == len(drafts) == DRAFTS
                # A frame holds back the bytes of an unfinished character.
                expected = tokenizer.decode(drafts, skip_special_tokens=False)
                assert span["text"].rstrip("\ufffd") == expected.rstrip("\ufffd")

    return run


def in_speculators_layout(checkpoint, kind, head_size):
    layer = checkpoint.config
    own = layer | layer.pop("dflash_config", {})
    keys = ("mask_token_id", "block_size", "markov_rank", "conv_group_size", "selector_rank", "selector_top_k")
    checkpoint.config = {key: own[key] for key in keys if key in own} | {
        "speculators_model_type": kind,
        "aux_hidden_state_layer_ids": [index + 1 for index in own["target_layer_ids"]],
        "sample_from_anchor": kind == "dspark",
        "draft_vocab_size": head_size,
        "transformer_layer_config": {
            key: value for key, value in layer.items() if key not in keys and "confidence" not in key
        },
    }
    checkpoint.tensors |= {"embed_tokens.weight": np.zeros((1024, 128)), "lm_head.weight": np.zeros((head_size, 128))}
    if kind == "dspark":
        checkpoint.tensors["markov_head.markov_w2.weight"] = np.zeros((head_size, own["markov_rank"]))
    randomized(checkpoint).tensors["embed_tokens.weight"] *= 10
    if head_size < 1024:
        checkpoint.tensors["d2t"] = np.random.default_rng(0).permutation(1024)[:head_size] - np.arange(head_size)
    return checkpoint


SCALES = {"input_embedding_scale": 3, "attention_value_scale": 2, "output_multiplier": 4, "final_logit_softcapping": 9}
ROTATION = {"rope_is_neox_style": False, "no_rope_layers": [1]}


@pytest.mark.parametrize("changes", [{}, SCALES, ROTATION], ids=["plain", "scales", "rotation"])
@pytest.mark.parametrize(("kind", "head_size"), [("dflash", 1024), ("dflash2", 1024), ("dspark", 700)])
def test_drafts_equal_numpys(check_first_drafts, copy, kind, head_size, changes):
    checkpoint = in_speculators_layout(copy(f"qwen3-{kind}"), kind, head_size)
    checkpoint.set(changes | {"block_size": DRAFTS if kind == "dspark" else DRAFTS + 1})
    drafter = Dflash(checkpoint, [lambda start, query, key: key >= 0] * 2)
    check_first_drafts(checkpoint, drafter.taps, lambda tokens, features: drafter.draft(tokens, features, DRAFTS))


@pytest.mark.slow
def test_dflash2_drafts_equal_those_of_the_dflash_package(check_first_drafts, copy):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    package = pytest.importorskip("dflash.model")
    checkpoint = randomized(copy("qwen3-dflash2"))
    model = package.DFlash2DraftModel(transformers.Qwen3Config(**checkpoint.config)).eval()
    weights = {name.replace("codebook", "codebook.weight"): torch.tensor(v) for name, v in checkpoint.tensors.items()}
    model.load_state_dict(weights)
    embedding = torch.tensor(copy("qwen3").tensors["model.embed_tokens.weight"])

    @torch.no_grad()
    def reference(tokens, features):
        block = embedding[[tokens[-1]] + [model.mask_token_id] * DRAFTS]
        positions = torch.arange(len(tokens) + DRAFTS)
        hidden = model(positions[None], noise_embedding=block[None], target_hidden=torch.tensor(features)[None].float())
        return model.propose(hidden[:, 1:], torch.tensor(tokens[-1:]), lambda y: y @ embedding.T, 0)[0][0].tolist()

    check_first_drafts(checkpoint, [index + 1 for index in model.target_layer_ids], reference)


@pytest.mark.slow
def test_dspark_drafts_equal_mlx_vlms(check_first_drafts, copy):
    mx = pytest.importorskip("mlx.core")
    package = pytest.importorskip("mlx_vlm.speculative.drafters.dspark.dspark")
    checkpoint = copy("qwen3-dspark").set({"tie_word_embeddings": False})
    checkpoint.tensors |= {"embed_tokens.weight": np.zeros((1024, 128)), "lm_head.weight": np.zeros((1024, 128))}
    model = package.DSparkDraftModel(package.DSparkConfig.from_dict(randomized(checkpoint).config))
    model.load_weights(list(model.sanitize({name: mx.array(v) for name, v in checkpoint.tensors.items()}).items()))

    def reference(tokens, features):
        hidden = mx.array(features.astype(np.float32))[None]
        return model.draft_block(tokens[-1], hidden, model.make_cache(), DRAFTS + 1, lambda z: z.argmax(-1))[0].tolist()

    check_first_drafts(checkpoint, [index + 1 for index in checkpoint.config["target_layer_ids"]], reference)
