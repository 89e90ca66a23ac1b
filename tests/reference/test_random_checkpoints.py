"""The variants of each family that the trained small checkpoints lack, against transformers."""

import json

import pytest

pytestmark = pytest.mark.slow

SMALL = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
}
QWEN_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
GEMMA = SMALL | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 128,
}
GEMMA_EXPERTS = {"num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 64, "num_global_key_value_heads": 1}
GEMMA_26B = GEMMA_EXPERTS | {"enable_moe_block": True, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
GEMMA_E2B = {
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 1024,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "position_embedding_size": 256,
}
IMAGE_TOKENS = {"boi_token_id": 12, "image_token_id": 13, "eoi_token_id": 14}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 256}


@pytest.fixture
def check(reference, batch):
    def run(model, folder, **options):
        requests = [{"prompt_token_ids": reference.random_tokens(n, 1024), "max_tokens": 32} for n in (3, 150)]
        results = batch(folder, requests)

        def logits():
            return reference.torch.cat([reference.reply_logits(model, result) for result in results])

        reference.Comparison(model, results, logits).check(**options)

    return run


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_llama_3_with_biases_in_shards(reference, check, models, tmp_path, dtype):
    config = reference.transformers.LlamaConfig(
        **SMALL, attention_bias=True, mlp_bias=True, rope_parameters=dict(LLAMA3_ROPE)
    )
    model = reference.random_model(reference.transformers.LlamaForCausalLM, config)
    reference.save(model, tmp_path, models / "qwen3", getattr(reference.torch, dtype), max_shard_size="400KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check(model, tmp_path)


WINDOW = {"sliding_window": 24}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
MINISTRAL3_ROPE = YARN | {"original_max_position_embeddings": 64, "factor": 64.0, "llama_4_scaling_beta": 0.1}
LLAMA_LIKE = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_sliding": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3_sliding": ("qwen3", WINDOW | {"use_sliding_window": True, "max_window_layers": 3}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral_sliding": ("mistral", WINDOW),
    "ministral": ("ministral", WINDOW | ALTERNATING),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL3_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "smollm3_sliding": (
        "smollm3",
        WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 3, "pad_token_id": 0},
    ),
}


@pytest.mark.parametrize("name", LLAMA_LIKE)
def test_llama_like_families(reference, check, models, tmp_path, name):
    """Each runs as transformers saves it, and without the lists that it derives, which older files lack."""
    model_type, keys = LLAMA_LIKE[name]
    config = reference.transformers.AutoConfig.for_model(model_type, **SMALL, **keys)
    model = reference.random_model(reference.transformers.AutoModelForCausalLM.from_config, config)
    check(model, reference.save(model, tmp_path, models / "qwen3"))

    file = tmp_path / "config.json"
    saved = json.loads(file.read_text())
    if derived := ({"layer_types", "no_rope_layers"} & saved.keys()) - keys.keys():
        file.write_text(json.dumps({key: saved[key] for key in saved.keys() - derived}))
        check(model, tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_ministral3_beside_a_vision_tower(reference, check, models, tmp_path, tied):
    config = reference.transformers.Mistral3Config(
        text_config=SMALL | {"model_type": "ministral3", "rope_parameters": dict(MINISTRAL3_ROPE)},
        vision_config={"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
        tie_word_embeddings=tied,
    )
    model = reference.random_model(reference.transformers.Mistral3ForConditionalGeneration, config)
    check(model, reference.save(model, tmp_path, models / "qwen3", save_original_format=tied))


@pytest.mark.parametrize("mlp_bias", [False, True])
def test_sizes_that_fill_no_tile(reference, check, models, tmp_path, mlp_bias):
    odd = {"vocab_size": 1031, "hidden_size": 102, "intermediate_size": 149, "num_attention_heads": 6, "head_dim": 24}
    config = reference.transformers.LlamaConfig(**SMALL | odd, mlp_bias=mlp_bias)
    model = reference.random_model(reference.transformers.LlamaForCausalLM, config)
    check(model, reference.save(model, tmp_path, models / "qwen3"))


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        YARN | {"attention_factor": 1.5, "truncate": False},
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    ],
)
def test_qwen3_with_scaled_rope_in_the_old_spelling(reference, check, models, tmp_path, rope):
    config = reference.transformers.Qwen3Config(**SMALL, rope_parameters=dict(rope))
    model = reference.random_model(reference.transformers.Qwen3ForCausalLM, config)
    file = reference.save(model, tmp_path, models / "qwen3") / "config.json"
    keys = json.loads(file.read_text())
    keys["rope_scaling"] = keys.pop("rope_parameters")
    keys["rope_theta"] = keys["rope_scaling"].pop("rope_theta")
    file.write_text(json.dumps(keys))
    check(model, tmp_path)


@pytest.mark.parametrize(
    ("keys", "split"), [({"mlp_only_layers": [1], "norm_topk_prob": True}, True), ({"decoder_sparse_step": 2}, False)]
)
def test_qwen3_moe(reference, check, models, tmp_path, keys, split):
    config = reference.transformers.Qwen3MoeConfig(**SMALL, **QWEN_EXPERTS, **keys)
    model = reference.random_model(reference.transformers.Qwen3MoeForCausalLM, config)
    reference.save(model, tmp_path, models / "qwen3", save_original_format=split)
    assert (b"experts.0.up_proj" in (tmp_path / "model.safetensors").read_bytes()) == split
    check(model, tmp_path, near_tied_experts=True)


@pytest.mark.parametrize("text_only", [False, True])
def test_qwen3_5_moe(reference, check, models, tmp_path, text_only):
    transformers = reference.transformers
    text = transformers.Qwen3_5MoeTextConfig(
        **SMALL,
        **QWEN_EXPERTS,
        shared_expert_intermediate_size=96,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=64,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    )
    if text_only:
        model = reference.random_model(transformers.Qwen3_5MoeForCausalLM, text)
    else:
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
        config = transformers.Qwen3_5MoeConfig(text_config=text.to_dict(), vision_config=vision)
        model = reference.random_model(transformers.Qwen3_5MoeForConditionalGeneration, config)
    check(model, reference.save(model, tmp_path, models / "qwen3.5"), near_tied_experts=True)


@pytest.mark.parametrize("keys", [GEMMA_26B, GEMMA_E2B], ids=["experts", "per_layer"])
def test_gemma_4_text(reference, check, models, tmp_path, keys):
    config = reference.transformers.Gemma4TextConfig(**GEMMA, **keys, final_logit_softcapping=8.0)
    model = reference.random_model(reference.transformers.Gemma4ForCausalLM, config)
    check(model, reference.save(model, tmp_path, models / "gemma4"), near_tied_experts=keys is GEMMA_26B)


def image_sets(reference):
    """Each image has more cells than the sliding window has keys."""
    return [[reference.random_image(200, 120)], [reference.random_image(*size) for size in ((90, 400), (640, 480))]]


@pytest.mark.parametrize("attention", [None, "vision"])
@pytest.mark.parametrize(
    ("text", "vision"),
    [(GEMMA_26B, {"standardize": True}), (GEMMA_E2B, {"use_clipped_linears": True})],
    ids=["experts", "per_layer"],
)
def test_gemma_4_with_images(reference, batch, models, tmp_path, text, vision, attention):
    config = reference.transformers.Gemma4Config(
        text_config=GEMMA | text | {"use_bidirectional_attention": attention},
        vision_config=VISION | vision,
        **IMAGE_TOKENS,
    )
    model = reference.random_model(reference.transformers.Gemma4ForConditionalGeneration, config)
    reference.save(model, tmp_path, models / "gemma4")
    sets = image_sets(reference)
    options = {"max_tokens": 24, "max_soft_tokens": 70, "prefill_step_size": 40}
    results = batch(tmp_path, [reference.chat_with_images(images) | options for images in sets])

    def logits():
        return reference.torch.cat([reference.reply_logits(model, *pair) for pair in zip(results, sets, strict=True)])

    reference.Comparison(model, results, logits).check(near_tied_experts=text is GEMMA_26B)


@pytest.mark.parametrize("attention", [None, "vision"])
def test_diffusion_gemma_with_images(reference, batch, models, tmp_path, attention):
    config = reference.transformers.DiffusionGemmaConfig(
        text_config=GEMMA | GEMMA_EXPERTS | {"use_bidirectional_attention": attention},
        vision_config=VISION | {"model_type": "gemma4_vision", "standardize": True},
        canvas_length=32,
        **IMAGE_TOKENS,
    )
    model = reference.random_model(reference.transformers.DiffusionGemmaForBlockDiffusion, config)
    reference.save(model, tmp_path, models / "diffusion-gemma")
    images = image_sets(reference)[1]
    prompt = reference.chat_with_images(images) | {"max_soft_tokens": 70}
    results = batch(tmp_path, reference.denoising_requests(prompt, 32))
    comparison = reference.Comparison(model, results, lambda: reference.denoising_logits(model, results[0], images))
    comparison.check(near_tied_experts=True)
