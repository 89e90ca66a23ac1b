"""GGUF files: their types against llama.cpp's `gguf` library, and their models against the safetensors originals."""

import json
import struct

import gguf
import numpy as np
import pytest
from editable import read_tensors
from gguf_writer import K_STEPS, TYPES, convert_qwen3, random_matrix, write

CHAT = {
    "messages": [{"role": "user", "content": "Tell a story about Chen the owl in Quito. 東京 12"}],
    "temperature": 0,
    "logprobs": True,
    "max_tokens": 200,
}


def reply(result):
    return [result[key] for key in ("token_ids", "logprobs", "text", "finish_reason")]


@pytest.fixture
def config(models):
    return json.loads((models / "qwen3/config.json").read_text())


@pytest.fixture
def original(stretto, models):
    [result] = stretto.results(models / "qwen3", [CHAT])
    assert result["finish_reason"] == "stop"
    return reply(result)


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_dequantized_as_the_library_does(tmp_path, config, read_matrix, name):
    stored, theirs = random_matrix(np.random.default_rng(0), 24, 768, name)
    ours = read_matrix(write(tmp_path / "m.gguf", "qwen3", config, {"lm_head.weight": stored}), "lm_head", theirs.shape)
    if name not in K_STEPS:
        np.testing.assert_array_equal(ours, theirs)
    elif name in ("Q3_K", "Q6_K"):
        np.testing.assert_allclose(ours, theirs, rtol=2**-11, atol=0)  # A group's scale is rounded to F16.
    else:
        # So is its minimum. The steps are at most 1.2 times their size, and multiply numbers of 4 or 6 bits.
        scale_step, minimum_step = K_STEPS[name].values()
        factor, code = {"Q2_K": (15, 3), "Q4_K": (63, 15), "Q5_K": (63, 31)}[name]
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=2**-11 * 1.2 * factor * (scale_step * code + minimum_step)
        )


def test_a_file_its_folder_and_a_split_file_give_the_originals_reply(stretto, models, tmp_path, original):
    for folder in ("whole", "split"):
        (tmp_path / folder).mkdir()
    whole = convert_qwen3(models / "qwen3", tmp_path / "whole/toy-BF16.gguf")
    convert_qwen3(models / "qwen3", tmp_path / "split/toy-BF16.gguf", split_max_tensors=40, small_first_shard=True)
    convert_qwen3(models / "qwen3", tmp_path / "split/toy-Q8_0.gguf", "Q8_0")
    parts = sorted((tmp_path / "split").glob("*-of-*"))
    (tmp_path / "sha256-1234").symlink_to(whole)
    for model in (whole, whole.parent, tmp_path / "sha256-1234", parts[0], parts[2], f"{tmp_path}/split:bf16"):
        assert reply(stretto.results(model, [CHAT])[0]) == original

    assert "several GGUF models" in stretto.refusal(tmp_path / "split")
    assert "no GGUF file for F16; it has toy-BF16-00001-of-00004.gguf, toy-Q8_0" in stretto.refusal(
        f"{tmp_path}/split:F16"
    )
    parts[1].rename(tmp_path / "renamed.gguf")
    assert f"{parts[1].name} is missing" in stretto.refusal(parts[0])
    assert "is part 2 of 4" in stretto.refusal(tmp_path / "renamed.gguf")


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_a_drafter_drafts_as_its_original_does(stretto, models, tmp_path, kind):
    source = models / f"qwen3-{kind}"
    config = json.loads((source / "config.json").read_text())
    tensors = read_tensors(source / "model.safetensors")
    if kind == "dflash":
        own = config["dflash_config"]
        extra = {"dflash.block_size": config["block_size"], "tokenizer.ggml.mask_token_id": own["mask_token_id"]}
        extra["dflash.target_layers"] = [layer + 1 for layer in own["target_layer_ids"]]
        tensors["enc.output_norm.weight"] = tensors.pop("hidden_norm.weight")
        tensors["output_norm.weight"] = tensors.pop("norm.weight")
    else:
        extra = {"eagle3.target_layers": [2, 4, 5]}
        tensors["d2t"] = tensors["d2t"] + np.arange(config["draft_vocab_size"])
        tensors["blk.0.attn_norm_2.weight"] = tensors.pop("midlayer.hidden_norm.weight")
        del tensors["t2d"]
    tensors = {
        name.replace("midlayer.", "layers.0.").replace("layers.", "model.layers."): t for name, t in tensors.items()
    }
    drafter = write(tmp_path / "drafter.gguf", kind, config, tensors, models / "qwen3", extra)
    target = convert_qwen3(models / "qwen3", tmp_path / "target.gguf")

    request = CHAT | {"draft_policy": "fixed"}
    [ours] = stretto.results(target, [request], "--draft-model", drafter)
    [theirs] = stretto.results(models / "qwen3", [request], "--draft-model", source)
    assert (ours["stats"]["method"], reply(ours)) == (kind, reply(theirs))
    assert ours["stats"]["draft_n_accepted"] == theirs["stats"]["draft_n_accepted"] > 0
    assert "is a drafter" in stretto.refusal(drafter)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_1"])
def test_types_that_take_their_files_size_on_the_cpu(stretto, models, tmp_path, name):
    model = convert_qwen3(models / "qwen3", tmp_path / "m.gguf", name)
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(model).tensors)
    assert stretto.info(model)["weight_bytes"] == pytest.approx(stored, rel=0.01)


def test_a_users_template_replaces_the_files(stretto, models, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    model = convert_qwen3(models / "qwen3", tmp_path / "m.gguf")
    requests = [CHAT | {"max_tokens": 5}, {"prompt": "<s>" + CHAT["messages"][0]["content"], "max_tokens": 5}]
    chat, plain = stretto.results(model, requests, "--chat-template", tmp_path / "own.jinja")
    assert chat["prompt_token_ids"] == plain["prompt_token_ids"]


def test_a_plain_model_drafts(stretto, models, tmp_path, original):
    drafter = convert_qwen3(models / "qwen3", tmp_path / "m.gguf", "Q4_0")
    [result] = stretto.results(models / "qwen3", [CHAT | {"draft_policy": "fixed"}], "--draft-model", drafter)
    assert reply(result) == original and result["stats"]["draft_n_accepted"] > 0


def test_sampling_defaults_come_from_the_file(stretto, models, tmp_path):
    model = convert_qwen3(models / "qwen3", tmp_path / "m.gguf", extra={"general.sampling.temp": 4.0})
    request = {"messages": CHAT["messages"], "seed": 3, "max_tokens": 20}
    unset, hot, greedy = stretto.results(model, [request, request | {"temperature": 4}, request | {"temperature": 0}])
    assert unset["token_ids"] == hot["token_ids"] != greedy["token_ids"]


def test_sentencepiece_merges_by_score(driver, config, tmp_path):
    pieces = {
        "<unk>": 0,
        "<s>": 0,
        "<0x21>": 0,
        "▁": -9,
        "a": -9,
        "b": -9,
        "c": -9,
        "ab": -3,
        "bc": -2,
        "▁a": -4,
        "abc": -1,
    }
    vocabulary = {"model": "llama", "tokens": list(pieces), "scores": [float(score) for score in pieces.values()]}
    vocabulary |= {"token_type": [2, 3, 6] + [1] * 8, "bos_token_id": 1}
    extra = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    tokenizer = json.loads(driver("tokenizer", write(tmp_path / "m.gguf", "llama", config, {}, extra=extra)))
    assert tokenizer["model"]["merges"] == [["a", "bc"], ["ab", "c"], ["b", "c"], ["a", "b"], ["▁", "a"]]
    assert [token["content"] for token in tokenizer["added_tokens"]] == ["<unk>", "<s>"]
    assert tokenizer["post_processor"]["special_tokens"] == {"bos": {"ids": [1]}}


def test_names_what_it_cannot_run(stretto, models, config, tmp_path):
    path = tmp_path / "m.gguf"
    tensors = read_tensors(models / "qwen3/model.safetensors")

    def refusal(architecture="qwen3", more=None, **extra):
        return stretto.refusal(write(path, architecture, config, tensors | (more or {}), models / "qwen3", extra))

    iq4 = np.zeros((1024, 18 * 4), np.uint8), gguf.GGMLQuantizationType.IQ4_NL
    assert "output.weight has the type IQ4_NL, which is not supported" in refusal(more={"lm_head.weight": iq4})
    assert "architecture 'phi3' is not supported" in refusal("phi3")
    assert "blk.0.surprise" in refusal(more={"blk.0.surprise": np.zeros(1, np.float32)})
    assert "pre-tokenizer 'viking' is not supported" in refusal(**{"tokenizer.ggml.pre": "viking"})
    assert "general.type is 'adapter'" in refusal(**{"general.type": "adapter"})


def test_names_what_is_wrong_with_a_file(stretto, config, tmp_path):
    path = tmp_path / "m.gguf"
    good = write(path, "qwen3", config, {"aa": np.zeros(32, np.float32), "bb": np.zeros(32, np.float32)}).read_bytes()
    last = good.index(b"bb") + 2  # Its rank, dimension, type and offset follow.

    def changed(offset, code, value):
        return good[:offset] + struct.pack(code, value) + good[offset + struct.calcsize(code) :]

    cases = [
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (good[:100], "truncated"),
        (good[:-1], "tensor bb ends past the end"),
        (good.replace(b"bb", b"aa"), "listed twice"),
        (changed(4, "<I", 1), "version 1"),
        (changed(4, ">I", 3), "big-endian"),
        (changed(8, "<Q", 2**60), "more tensors than"),
        (changed(16, "<Q", 2**60), "more keys than"),
        (changed(24, "<Q", 2**64 - 1), "more bytes in a string than"),
        (changed(last, "<I", 5), "has 5 dimensions"),
        (changed(last + 4, "<q", -1), "a dimension of -1"),
        (changed(last + 12, "<I", 12), "not whole blocks of Q4_K"),
        (changed(last + 12, "<I", 999), "type number 999"),
        (changed(last + 16, "<Q", 64), "overlap"),
        (changed(last + 16, "<Q", 2**64 - 32), "ends past the end"),
    ]
    for data, message in cases:
        path.write_bytes(data)
        assert message in stretto.refusal(path)
