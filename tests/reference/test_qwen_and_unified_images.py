"""The images of Qwen3.5 and of the unified Gemma 4, from the pixels to the log-probabilities, against transformers."""

import json

import pytest
from test_random_checkpoints import GEMMA, IMAGE_TOKENS, SMALL, image_sets

pytestmark = pytest.mark.slow

QWEN_TOKENS = {"vision_start_token_id": 766, "image_token_id": 767, "vision_end_token_id": 768}
QWEN_TEXT = SMALL | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 1]},
}
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 144,  # Heads of 72, as in the published towers.
    "intermediate_size": 112,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 36,
}
QWEN_PROCESSOR = {
    "size": {"shortest_edge": 12 * 1024, "longest_edge": 60 * 1024},
    "patch_size": 16,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.5, 0.3, 0.4],
}
QWEN_TEMPLATE = """
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
  {%- for part in message.content %}{{ part.text or '<unused0><unused1><unused2>' }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}{{ '<|im_start|>assistant\\n' }}"""


def test_qwen3_5(reference, batch, models, tmp_path):
    transformers, torch = reference.transformers, reference.torch
    config = transformers.Qwen3_5Config(text_config=dict(QWEN_TEXT), vision_config=dict(QWEN_VISION), **QWEN_TOKENS)
    model = reference.random_model(transformers.Qwen3_5ForConditionalGeneration, config)
    reference.save(model, tmp_path, models / "qwen3.5")
    (tmp_path / "chat_template.jinja").write_text(QWEN_TEMPLATE)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(QWEN_PROCESSOR))
    # Kept near its size, with a side that rounds to even; then one that is enlarged and one that is shrunk.
    sets = [[reference.random_image(*size) for size in sizes] for sizes in ([(208, 120)], [(20, 90), (640, 480)])]
    options = {"max_tokens": 24, "prefill_step_size": 17}
    results = batch(tmp_path, [reference.chat_with_images(images) | options for images in sets])

    def reply_logits(result, images):
        ids = reference.as_batch(result["prompt_token_ids"] + result["token_ids"][:-1])
        inputs = transformers.Qwen2VLImageProcessorPil(**QWEN_PROCESSOR)(images, return_tensors="pt").to(ids.device)
        is_image = (ids == config.image_token_id).long()
        output = model(input_ids=ids, mm_token_type_ids=is_image, logits_to_keep=len(result["token_ids"]), **inputs)
        return output.logits[0].float()

    reference.Comparison(model, results, lambda: torch.cat(list(map(reply_logits, results, sets)))).check()


def whole_cells(reference, images):
    """The unified model's processor needs torchvision, so its patches are cut here from those of Gemma 4's."""
    torch = reference.torch
    processor = reference.transformers.Gemma4ImageProcessorPil(max_soft_tokens=70, patch_size=48, pooling_kernel_size=1)
    processed = processor(images, return_tensors="pt")
    return {
        name: torch.as_tensor(processed[name]).to(reference.DEVICE) for name in ("pixel_values", "image_position_ids")
    }


@pytest.mark.parametrize("published_names", [False, True])
def test_gemma_4_unified(reference, batch, models, tmp_path, published_names):
    transformers, torch = reference.transformers, reference.torch
    config = transformers.Gemma4UnifiedConfig(
        text_config=GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 8.0},
        vision_config={"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80},
        audio_config={"audio_embed_dim": 16},
        **IMAGE_TOKENS,
    )
    model = reference.random_model(transformers.Gemma4UnifiedForConditionalGeneration, config)
    reference.save(model, tmp_path, models / "gemma4", save_original_format=published_names)
    assert (b"vision_embedder." in (tmp_path / "model.safetensors").read_bytes()) == published_names
    sets = [[], *image_sets(reference)]
    sets[1][0].paste((200, 200, 200), (0, 0, 100, 60))  # Some cells are flat.
    options = {"max_tokens": 24, "max_soft_tokens": 70, "prefill_step_size": 40}
    results = batch(tmp_path, [reference.chat_with_images(images) | options for images in sets])

    def reply_logits(result, images):
        ids = reference.as_batch(result["prompt_token_ids"] + result["token_ids"][:-1])
        inputs = whole_cells(reference, images) if images else {}
        # `generate` builds the mask like this. A bare `forward` lets cells see each other in full layers too.
        embeddings = torch.empty((*ids.shape, 0), dtype=model.dtype, device=ids.device)
        is_image = (ids == config.image_token_id).long()
        mask = model.create_masks_for_generate(config, embeddings, None, None, None, is_image)
        return model(input_ids=ids, attention_mask=mask, **inputs).logits[0, -len(result["token_ids"]) :].float()

    reference.Comparison(model, results, lambda: torch.cat(list(map(reply_logits, results, sets)))).check()
