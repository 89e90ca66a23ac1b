"""Layouts and switches that the small drafters lack, on edited copies. A wrong drafter still gives the right text, so
these compare how many drafts were accepted."""

import numpy as np
import pytest
from numpy_drafters import Dflash, Eagle3, Qwen3, count_rounds

LAYER_KEYS = "transformer_layer_config."
SLIDING = {LAYER_KEYS + "layer_types": ["sliding_attention", "full_attention"], LAYER_KEYS + "sliding_window": 5}
MAX_TOKENS = 48


@pytest.fixture
def counts(decode):
    def run(model, drafter, block_size=8):
        options = {"draft_policy": "fixed", "draft_block_size": block_size, "max_tokens": MAX_TOKENS}
        stats = [result["stats"] for result in decode(model, drafter, ignore_eos=True, **options)]
        return [(each["draft_rounds"], each["draft_n"], each["draft_n_accepted"]) for each in stats]

    return run


@pytest.fixture
def check_against_numpy(copy, counts, decode, models):
    def run(checkpoint, drafter, unedited, block_size):
        replies = decode(models / "qwen3", ignore_eos=True, draft_kind="none")
        expected = [count_rounds(Qwen3(copy("qwen3")), drafter, reply, block_size, MAX_TOKENS) for reply in replies]
        assert counts(models / "qwen3", checkpoint.write(), block_size) == expected
        assert expected != counts(models / "qwen3", models / unedited, block_size), "the edit changes nothing"
        assert sum(accepted for *_, accepted in expected) >= 5, "too few drafts are accepted to show a mistake"

    return run


def in_speculators_layout(dflash, embedding, head):
    """With a head of its own, whose rows are in another order and leave out a few tokens that never come up."""
    layer = dflash.config
    own = layer.pop("dflash_config")
    kept = np.random.default_rng(0).permutation(1008)
    dflash.config = {
        "speculators_model_type": "dflash",
        "aux_hidden_state_layer_ids": [index + 1 for index in own["target_layer_ids"]],
        "mask_token_id": own["mask_token_id"],
        "block_size": layer.pop("block_size"),
        "draft_vocab_size": len(kept),
        "transformer_layer_config": layer,
    }
    dflash.tensors |= {
        "embed_tokens.weight": embedding,
        "lm_head.weight": head[kept],
        "d2t": kept - np.arange(len(kept)),
        "t2d": np.isin(np.arange(len(head)), kept),
        "verifier_norm.weight": np.ones(head.shape[1], np.float32),
    }
    return dflash


@pytest.fixture
def speculators_dflash(copy):
    target = copy("qwen3").tensors
    embedding = target["model.embed_tokens.weight"]
    return in_speculators_layout(copy("qwen3-dflash"), embedding, target.get("lm_head.weight", embedding))


def test_dflash_in_the_speculators_layout(counts, models, speculators_dflash):
    assert counts(models / "qwen3", speculators_dflash.write()) == counts(models / "qwen3", models / "qwen3-dflash")


def test_the_speculators_layout_does_not_scale_gemmas_embedding(copy, counts, models):
    embedding = copy("gemma4").tensors["model.language_model.embed_tokens.weight"]
    dflash = in_speculators_layout(copy("gemma4-dflash"), embedding * np.float32(128**0.5), embedding)
    dflash.set({LAYER_KEYS + "is_causal": ..., "sliding_window_non_causal": True})
    assert counts(models / "gemma4", dflash.write()) == counts(models / "gemma4", models / "gemma4-dflash")


def everything(start, query, key):
    return key >= 0


def causal(start, query, key):
    return key <= query


def causal_window(start, query, key):
    return (query - 5 < key) & (key <= query)


def last_4_of_context(start, query, key):
    return key >= start - 4


@pytest.mark.parametrize(
    ("changes", "masks"),
    [
        (SLIDING, [causal_window, everything]),
        (
            {key.removeprefix(LAYER_KEYS): value for key, value in SLIDING.items()} | {LAYER_KEYS + "layer_types": ...},
            [causal_window, everything],
        ),
        (SLIDING | {"sliding_window_non_causal": True}, [last_4_of_context, everything]),
        (SLIDING | {"is_causal": False}, [last_4_of_context, everything]),
        (SLIDING | {"is_causal": True}, [causal_window, causal]),
        ({"dflash_config": {"causal_head": True}}, [causal] * 2),
        ({"dflash_query_causal": True}, [causal] * 2),
        ({"draft_window_size": 4}, [last_4_of_context] * 2),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 5, "causal": False}}, [last_4_of_context] * 2),
        ({"sample_from_anchor": True}, [everything] * 2),
    ],
)
def test_dflash_switches(check_against_numpy, speculators_dflash, changes, masks):
    dflash = speculators_dflash.set(changes)
    if "sample_from_anchor" in changes:
        # The drafter was not trained for it. Its slots predict their own position, so mask the anchor as well.
        embedding = dflash.tensors["embed_tokens.weight"]
        dflash.tensors["embed_tokens.weight"] = embedding[dflash.config["mask_token_id"]] + embedding / 8
    check_against_numpy(dflash, Dflash(dflash, masks), "qwen3-dflash", 8)


@pytest.mark.parametrize(
    ("changes", "drafts"),
    [
        ({"dflash_config.block_size": 5}, 4),
        ({"dflash_config.runtime_block_size": 3}, 2),
        ({"draft_window_size": 0}, 15),
    ],
)
def test_dflash_block_size(copy, decode, models, changes, drafts):
    results = decode(models / "qwen3", copy("qwen3-dflash").set(changes).write(), draft_policy="fixed", max_tokens=200)
    assert results[0]["stats"]["draft_mean_drafts"] == drafts


@pytest.mark.parametrize("flag", ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "qk_norm"])
def test_eagle3_switches(check_against_numpy, copy, models, flag):
    eagle = copy("qwen3-eagle3-speculators")
    noise = np.random.default_rng(0)

    def weight(size, scale=1.0):
        return (scale * noise.uniform(0.5, 1.5, size)).astype(np.float32)

    # Norms that keep the features at their usual size, so that the drafter still works.
    features = Qwen3(copy("qwen3")).features(list(range(300, 340)), eagle.config["eagle_aux_hidden_state_layer_ids"])
    if flag == "norm_before_fc":
        eagle.tensors["input_norm.weight"] = weight(384, features.std())
    elif flag == "fc_norm":
        eagle.tensors |= {
            f"fc_norm.{i}.weight": weight(128, part.std()) for i, part in enumerate(np.hsplit(features, 3))
        }
    elif flag == "qk_norm":
        eagle.tensors |= {f"layers.0.self_attn.{kind}_norm.weight": weight(64) for kind in "qk"}
    eagle.set({LAYER_KEYS + "model_type": "qwen3"} if flag == "qk_norm" else {flag: True})
    check_against_numpy(eagle, Eagle3(eagle), "qwen3-eagle3", 4)


@pytest.mark.parametrize("name", ["qwen3-dflash", "qwen3-eagle3"])
def test_rotary_pairs_that_are_neighbours(copy, counts, models, name):
    drafter = copy(name).set({"is_neox_style": False})
    for key, values in drafter.tensors.items():
        if key.endswith(("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")):
            drafter.tensors[key] = values[np.arange(len(values)).reshape(-1, 2, 32).swapaxes(1, 2).ravel()]
    assert counts(models / "qwen3", drafter.write()) == counts(models / "qwen3", models / name)


@pytest.mark.parametrize(
    "changes",
    [
        {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}},
        {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [1, 3, 4]},
    ],
)
def test_eagle3_layer_ids_name_inputs_or_outputs_by_layout(copy, counts, models, changes):
    edited = copy("qwen3-eagle3").set(changes).write()
    assert counts(models / "qwen3", edited, 4) == counts(models / "qwen3", models / "qwen3-eagle3", 4)


def test_dflash_in_deepspecs_layout(copy, counts, models):
    dflash = copy("qwen3-dflash")
    dflash.config |= dflash.config.pop("dflash_config")
    dflash.set({"architectures": ["Qwen3DSparkModel"], "markov_rank": 0, "dspark_bonus_anchor": True})
    assert counts(models / "qwen3", dflash.write()) == counts(models / "qwen3", models / "qwen3-dflash")


def test_qwen3_5_head_split_off(copy, counts, models):
    head = copy("qwen3.5").set({"model_type": "qwen3_5_mtp", "architectures": ...})
    head.tensors = {
        name.removeprefix("mtp."): values + 1 if "norm" in name else values
        for name, values in head.tensors.items()
        if name.startswith("mtp.")
    }
    assert counts(models / "qwen3.5", head.write(), 4) == counts(models / "qwen3.5", None, 4)


def test_the_assistant_takes_its_key_heads_from_the_target(copy, counts, models):
    assistant = copy("gemma4-assistant").set({"text_config.num_key_value_heads": 4}).write()
    assert counts(models / "gemma4", assistant, 4) == counts(models / "gemma4", models / "gemma4-assistant", 4)


@pytest.mark.parametrize(
    ("target", "drafter", "changes", "cause"),
    [
        ("qwen3", "qwen3-dflash", {"hidden_size": 256}, "hidden_size is 256, the model's is 128"),
        ("qwen3", "qwen3-dflash", {"vocab_size": 2048}, "vocab_size is 2048, the model's is 1024"),
        ("gemma4", "qwen3-dflash", {}, "num_target_layers is 8, the model's is 6"),
        ("qwen3", "qwen3-dflash", {"dflash_config.target_layer_ids": [1, 3, 8]}, "layer 8, and the model has 8"),
        ("qwen3", "qwen3-dflash", {"dflash_config.target_layer_ids": [1, 3]}, "fc.weight has the shape [128, 384]"),
        ("qwen3", "qwen3-dflash", {"dflash_config.target_layer_ids": []}, "reads 0 of its 8 layers"),
        ("qwen3", "qwen3-dflash", {"dflash_config.mask_token_id": 1024}, "mask_token_id is 1024"),
        ("qwen3", "qwen3-dflash", {"dflash_config.mask_token_id": ...}, "no mask_token_id"),
        ("qwen3", "qwen3-dflash", {"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ("qwen3", "qwen3-dflash", {"num_hidden_layers": 2**24}, "num_hidden_layers"),
        ("qwen3", "qwen3-dflash", {"markov_rank": 256}, "markov_head.markov_w1"),
        ("qwen3", "qwen3-dflash", {"architectures": ["DFlash2DraftModel"]}, "attention_conv.base_kernel"),
        ("qwen3", "qwen3-dflash", {"architectures": ["DominoDraftModel"]}, "'Domino'"),
        ("qwen3", "qwen3-dflash", {"dflash_config.projector_type": "xpress"}, "projector_type 'xpress'"),
        ("qwen3", "qwen3-dflash", {"dflash_config.attention_sink_bias": True}, "attention_sink_bias"),
        ("qwen3", "qwen3-dflash", {"no_rope_layers": [2]}, "no_rope_layers names layer 2 of 2"),
        ("qwen3", "qwen3-dflash", {"output_multiplier": 0}, "output_multiplier is 0"),
        ("qwen3", "qwen3-dflash2", {"dflash_config.conv_group_size": 48}, "conv_group_size 48"),
        ("qwen3", "qwen3-dflash2", {"dflash_config.selector_top_k": 5000}, "selector_top_k is 5000"),
        ("qwen3", "qwen3-dspark", {"markov_head_type": "rnn"}, "markov_head_type 'rnn'"),
        ("qwen3", "qwen3-dspark", {"confidence_head_with_markov": False}, "confidence_head.proj.weight has the shape"),
        ("qwen3", "qwen3-eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("qwen3", "qwen3-eagle3", {"parallel_drafting": True}, "parallel_drafting"),
        ("qwen3", "qwen3-eagle3-speculators", {"speculators_model_type": "peagle"}, "'peagle'"),
        ("qwen3", "qwen3-eagle3", {"target_hidden_size": 256}, "target_hidden_size is 256, the model's is 128"),
        ("qwen3", "qwen3-eagle3", {"draft_vocab_size": 100}, "lm_head.weight has the shape [192, 128]"),
        ("gemma4", "gemma4-assistant", {"backbone_hidden_size": 64}, "backbone_hidden_size is 64"),
        ("gemma4", "gemma4-assistant", {"text_config.global_head_dim": 64}, "head size is 64, the model's is 128"),
        ("gemma4", "gemma4-assistant", {"num_centroids": 48}, "48 centroids"),
        ("qwen3", "gemma4-assistant", {}, "Gemma 4"),
        ("qwen3", "gemma4", {}, "has another tokenizer"),
        ("llada2", "qwen3-dflash", {}, "takes no draft model"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused(copy, models, refusal, target, drafter, changes, cause):
    folder = copy(drafter).set(changes).write()
    assert cause in refusal("generate", "-m", models / target, "--draft-model", folder, "-p", "Hi")


@pytest.mark.parametrize(
    ("target", "drafter", "tensor", "values", "cause"),
    [
        ("qwen3", "qwen3-dflash", "layers.1.conv.weight", np.ones(4, np.float32), "layers.1.conv.weight"),
        (
            "qwen3",
            "qwen3-dflash",
            "markov_head.markov_w1.weight",
            np.ones(4, np.float32),
            "markov_w1.weight has the shape",
        ),
        ("qwen3", "qwen3-eagle3", "input_norm.weight", np.ones(384, np.float32), "input_norm.weight"),
        ("qwen3", "qwen3-eagle3", "d2t", np.full(192, 900), "d2t maps row 124 outside"),
        ("gemma4", "gemma4-assistant", "masked_embedding.token_ordering", np.full(1024, -1), "token_ordering holds -1"),
    ],
)
def test_a_stray_or_bad_tensor_is_named(copy, models, refusal, target, drafter, tensor, values, cause):
    checkpoint = copy(drafter)
    checkpoint.tensors[tensor] = values
    assert cause in refusal("generate", "-m", models / target, "--draft-model", checkpoint.write(), "-p", "Hi")


@pytest.mark.parametrize("name", ["qwen3-dflash", "qwen3-dflash2", "qwen3-dspark", "qwen3-eagle3"])
def test_a_drafter_that_gives_no_numbers_costs_only_its_drafts(copy, decode, models, name):
    drafter = copy(name)
    drafter.tensors["norm.weight"] = np.full_like(drafter.tensors["norm.weight"], np.nan)
    drafted = decode(models / "qwen3", drafter.write(), draft_policy="fixed")
    assert [result["token_ids"] for result in drafted] == [result["token_ids"] for result in decode(models / "qwen3")]
