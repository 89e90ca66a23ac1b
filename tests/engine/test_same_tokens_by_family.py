"""The promise of test_same_tokens.py, for the families that are made here by editing a trained checkpoint."""

import json

import numpy as np
import pytest
from editable import Checkpoint
from test_same_tokens import CONVERSATIONS, SAMPLING, STORY, chat, outputs, picture

WINDOW = {"sliding_window": 24, "layer_types": None}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "factor": 8,
    "original_max_position_embeddings": 64,
    "llama_4_scaling_beta": 0.1,
}
# The config's changes, and the modules that get a bias.
LLAMA_LIKE = {
    "qwen2": (WINDOW | {"use_sliding_window": True, "max_window_layers": 5}, ("q_proj", "k_proj", "v_proj")),
    "mistral": (WINDOW, ()),
    "ministral3": ({"rope_parameters": MINISTRAL3_ROPE}, ()),
    "smollm3": ({"mlp_bias": True}, ("gate_proj", "up_proj", "down_proj")),
}
TEXT = {"type": "text", "text": STORY * 2}


def add_random(checkpoint, shapes):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        spread = 0.05 if name.endswith("bias") else np.prod(shape[1:]) ** -0.5
        checkpoint.tensors[name] = random.normal(0, spread, shape).astype(np.float32)


def with_biases(prefix, weights):
    shapes = {f"{prefix}{name}.weight": shape for name, shape in weights.items()}
    return shapes | {f"{prefix}{name}.bias": shape[:1] for name, shape in weights.items()}


def check_no_bit_changes(batch, folder, requests, ways, draft=None):
    plain = outputs(batch(folder, [r | {"draft_kind": "none"} for r in requests], "--no-prefix-cache"))
    varied = [r | way | {"prefill_step_size": (7, 33, 512)[i % 3]} for r in requests for i, way in enumerate(ways)]
    together = batch(folder, varied, "--parallel", 5, "--threads", 2, draft=draft)
    assert outputs(together) == [output for output in plain for _ in ways]
    assert sum(result["stats"].get("draft_n", 0) for result in together) > 0
    assert sum(result["stats"]["cached_tokens"] for result in together) > 0
    return plain


@pytest.mark.parametrize("model_type", LLAMA_LIKE)
def test_llama_like_families(batch, models, tmp_path, model_type):
    changes, biased = LLAMA_LIKE[model_type]
    checkpoint = Checkpoint(models / "qwen3", tmp_path / "model").set(changes | {"model_type": model_type})
    tensors = checkpoint.tensors = {
        n: x for n, x in checkpoint.tensors.items() if ".q_norm" not in n and ".k_norm" not in n
    }
    add_random(
        checkpoint, {n.replace("weight", "bias"): x.shape[:1] for n, x in tensors.items() if n.split(".")[-2] in biased}
    )
    requests = [chat(turns, ignore_eos=True, max_tokens=30, **SAMPLING[1]) for turns in CONVERSATIONS]
    fixed = {"draft_kind": "dflash", "draft_policy": "fixed"}
    ways = [{"draft_kind": "none"}, fixed | {"draft_block_size": 7}, fixed | {"draft_tree_size": 20}]
    check_no_bit_changes(batch, checkpoint.write(), requests, ways, draft="qwen3-dflash")


def qwen_with_a_tower(models, folder):
    checkpoint = Checkpoint(models / "qwen3.5", folder)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "num_position_embeddings": 16}
    tokens = {"vision_start_token_id": 766, "image_token_id": 767, "vision_end_token_id": 768}
    checkpoint.set({"vision_config": vision} | tokens)
    layer = {"norm1": (32,), "norm2": (32,), "attn.qkv": (96, 32), "attn.proj": (32, 32)}
    layer |= {"mlp.linear_fc1": (48, 32), "mlp.linear_fc2": (32, 48)}
    rest = {"patch_embed.proj": (32, 3, 2, 16, 16), "merger.norm": (32,)}
    rest |= {"merger.linear_fc1": (128, 128), "merger.linear_fc2": (128, 128)}
    shapes = with_biases("model.visual.blocks.0.", layer) | with_biases("model.visual.", rest)
    add_random(checkpoint, shapes | {"model.visual.pos_embed.weight": (16, 32)})
    return checkpoint


def unified_gemma(models, folder):
    checkpoint = Checkpoint(models / "gemma4", folder)
    vision = {"patch_size": 4, "mm_embed_dim": 32, "mm_posemb_size": 70}
    tokens = {"boi_token_id": 12, "image_token_id": 13, "eoi_token_id": 14}
    checkpoint.set({"model_type": "gemma4_unified", "vision_config": vision} | tokens)
    modules = {"patch_ln1": (432,), "patch_dense": (32, 432), "patch_ln2": (32,), "pos_norm": (32,)}
    shapes = with_biases("model.vision_embedder.", modules) | {"model.vision_embedder.pos_embedding": (70, 2, 32)}
    width = checkpoint.config["text_config"]["hidden_size"]
    add_random(checkpoint, shapes | {"model.embed_vision.embedding_projection.weight": (width, 32)})
    return checkpoint


def image_requests():
    """The prompts with images have the same tokens, and differ in the pixels of one image."""
    contents = [[TEXT, picture(0), TEXT, picture(second), TEXT] for second in (1, 2)]
    return [chat([content], max_tokens=12, ignore_eos=True) for content in [*contents, STORY]]


@pytest.mark.parametrize(("make", "draft"), [(qwen_with_a_tower, None), (unified_gemma, "gemma4-assistant")])
def test_images(batch, models, tmp_path, make, draft):
    ways = [{"draft_kind": "none"}, {"draft_kind": "mtp", "draft_policy": "fixed"}, {"draft_kind": "none"}]
    plain = check_no_bit_changes(batch, make(models, tmp_path / "model").write(), image_requests(), ways, draft)
    assert plain[0] != plain[1]


def test_a_qwen_tower_as_mlx_converts_it(cpu_batch, models, tmp_path):
    converted = qwen_with_a_tower(models, tmp_path / "converted").rename("model.visual.", "vision_tower.")
    kernel = "vision_tower.patch_embed.proj.weight"
    converted.tensors[kernel] = converted.tensors[kernel].transpose(0, 2, 3, 4, 1)
    folders = converted.write(), qwen_with_a_tower(models, tmp_path / "published").write()
    first, second = (outputs(cpu_batch(folder, image_requests()[:1])) for folder in folders)
    assert first == second


def test_a_qwen_template_writes_the_tokens_around_an_image(cpu_batch, models, tmp_path):
    folder = qwen_with_a_tower(models, tmp_path / "model").write()
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"shortest_edge": 1024}}))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for part in m.content %}<unused0><unused1><unused2>{% endfor %}{% endfor %}"
    )
    request = chat([[picture(0), picture(1)]], max_tokens=1)
    results = cpu_batch(folder, [request, request | {"max_soft_tokens": 5}])
    assert [result["prompt_token_ids"] for result in results] == [[766, *[767] * cells, 768] * 2 for cells in (9, 4)]
