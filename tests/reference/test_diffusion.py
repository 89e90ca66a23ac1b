"""LLaDA2, SDAR, seeded canvases and DiffusionGemma's encoder against the code of others.

STRETTO_DEVICE=cuda runs the test at the published widths on a GPU.
"""

import json
import os

import numpy as np
import pytest
from editable import Checkpoint
from numpy_llada2 import SMALL, Llada2, check_logits, one_step_errors, one_step_request

pytestmark = pytest.mark.slow

MINI = {
    "num_hidden_layers": 3, "vocab_size": 32768, "hidden_size": 2048, "num_attention_heads": 16,
    "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 6e5, "intermediate_size": 5120, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "n_group": 8, "topk_group": 4,
}  # fmt: skip


def test_the_stored_replies_are_those_of_mlx_vlm_diffusers_and_sglang(tmp_path):
    import block_rules

    assert block_rules.as_lines(tmp_path) == block_rules.STORED.read_text()


@pytest.mark.parametrize("changes", [{}, {"use_qkv_bias": True, "use_bias": True, "tie_word_embeddings": True}])
def test_llada2_logits_equal_those_of_mlx_vlm(batch, tmp_path, changes):
    import mlx.core as mx
    from block_rules import load_in_mlx

    theirs = load_in_mlx(Llada2(SMALL | changes), tmp_path / "model")

    def logits(tokens, block):
        cache = theirs.make_cache()
        for start in range(0, len(tokens), block):
            last = theirs(mx.array([tokens[start : start + block]]), cache=cache).logits
        return np.array(last[0])

    for result in batch(tmp_path / "model", [one_step_request(size, 8) for size in (3, 16, 45)]):
        assert np.abs(one_step_errors(result, 8, logits)).max() < 1e-4


def test_llada2_at_the_published_widths(batch, tmp_path):
    model = Llada2(SMALL | MINI)
    folder = model.write(tmp_path / "model")
    for routing in ({}, {"block_size": 32, "expert_capacity": 48}):
        model.config |= routing
        (folder / "config.json").write_text(json.dumps(model.config))
        check_logits(model, batch(folder, [one_step_request(40, 32)]), 32, os.environ.get("STRETTO_DEVICE") == "cuda")


def test_sdar_is_qwen3_under_a_block_mask(batch, models, tmp_path):
    import torch
    import transformers

    theirs = transformers.Qwen3ForCausalLM.from_pretrained(models / "qwen3", dtype=torch.float32)

    def logits(tokens, block):
        blocks = torch.arange(len(tokens)) // block
        mask = (blocks[:, None] >= blocks)[None, None]
        return theirs(torch.tensor([tokens]), attention_mask=mask).logits[0, -block:].detach().numpy()

    folder = Checkpoint(models / "qwen3", tmp_path / "sdar").set({"model_type": "sdar", "mask_token_id": 5}).write()
    for result in batch(folder, [one_step_request(size, 4) | {"block_length": None} for size in (3, 16, 45)]):
        assert np.abs(one_step_errors(result, 4, logits)).max() < 1e-3


@pytest.fixture(scope="module")
def gemma(models, reference):
    import torch
    import transformers

    return transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(models / "diffusion-gemma", dtype=torch.float32)


def test_a_seeded_canvas_is_decoder_input_ids(batch, models, reference, gemma):
    prompt, seed = reference.random_tokens(40, 1024), reference.random_tokens(64, 1024)
    request = {"prompt_token_ids": prompt, "canvas": [seed], "max_tokens": 64, "steps": 1}
    results = batch(models / "diffusion-gemma", [request])

    def logits():
        return gemma(input_ids=reference.as_batch(prompt), decoder_input_ids=reference.as_batch(seed)).logits[0]

    reference.Comparison(gemma, results, logits).check()


def test_diffusion_gemma_token_by_token_is_its_encoder(batch, models, reference, gemma):
    request = {"prompt_token_ids": reference.random_tokens(40, 1024), "generation_mode": "ar", "max_tokens": 20}
    (result,) = batch(models / "diffusion-gemma", [request])

    def logits():
        ids = reference.as_batch(result["prompt_token_ids"] + result["token_ids"][:-1])
        return 30 * (gemma.lm_head(gemma.model.encoder(input_ids=ids).last_hidden_state[0, -20:]) / 30).tanh()

    reference.Comparison(gemma, [result], logits).check()
