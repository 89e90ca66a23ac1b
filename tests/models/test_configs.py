"""Targets as other tools write them, and with configs that are wrong."""

import json
import subprocess

import numpy as np
import pytest

TEXT = "text_config."
NEMOTRON_3B = {
    "num_hidden_layers": 26,
    "hidden_size": 3072,
    "intermediate_size": 9216,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 131072,
}
DIFFUSION_GEMMA_26B = {
    "text_config": {
        "vocab_size": 262144,
        "hidden_size": 2816,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "intermediate_size": 2112,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "sliding_window": 1024,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
    },
    "vision_config": {
        "hidden_size": 1152,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "intermediate_size": 4304,
        "standardize": True,
    },
}


@pytest.fixture
def same_replies(decode):
    def check(folder, other, **options):
        first, second = (
            [(r["token_ids"], r["logprobs"]) for r in decode(f, max_tokens=12, **options)] for f in (folder, other)
        )
        assert first == second

    return check


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nemotron", {"dlm_paradigm": ..., "rms_norm_eps": ..., "vision_config": {}}),
        ("qwen3.5", {TEXT + "layer_types": ..., TEXT + "rope_parameters.partial_rotary_factor": ...}),
        ("qwen3.5", {TEXT + "rope_parameters": ..., TEXT + "rope_theta": 1e7, "tie_word_embeddings": ...}),
        ("gemma4", {TEXT + "rope_parameters": ..., TEXT + "max_position_embeddings": ...}),
        ("gemma4", {TEXT + "global_head_dim": ..., TEXT + "per_layer_config": {i: {"head_dim": 128} for i in "135"}}),
        ("gemma4", {"vision_config": {"hidden_size": 768}}),
        ("diffusion-gemma", {TEXT + "final_logit_softcapping": ..., TEXT + "use_bidirectional_attention": ...}),
    ],
)
def test_other_spellings(copy, same_replies, name, changes):
    same_replies(copy(name).set(changes).write(), copy(name).write())


def test_tensors_that_are_knowingly_skipped(copy, same_replies):
    checkpoint = copy("diffusion-gemma")
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.decoder.embed_tokens.weight"]
    for name in (
        "model.encoder.language_model.norm.weight",
        "model.encoder.vision_tower.encoder.layers.1.mlp.up_proj.input_max",
    ):
        checkpoint.tensors[name] = np.ones(1, np.float32)
    same_replies(checkpoint.write(), copy("diffusion-gemma").write())


def split_stacks(checkpoint, old, new):
    """MLX keeps the experts' gate and up projections in separate stacks."""
    for name in [name for name in checkpoint.tensors if name.endswith(old + "gate_up_proj")]:
        parent = name.removesuffix(old + "gate_up_proj")
        gate, up = np.split(checkpoint.tensors.pop(name), 2, axis=1)
        down = checkpoint.tensors.pop(parent + old + "down_proj")
        for kind, values in {"gate": gate, "up": up, "down": down}.items():
            checkpoint.tensors[f"{parent}{new}{kind}_proj.weight"] = values
    return checkpoint


def test_gemma_4_with_experts_as_mlx_converts_it(copy, same_replies):
    def gemma_4():
        changes = {"model_type": "gemma4", TEXT + "enable_moe_block": True, TEXT + "attention_k_eq_v": True}
        checkpoint = copy("diffusion-gemma").set(changes)
        checkpoint.tensors = {
            name: values
            for name, values in checkpoint.tensors.items()
            if "self_conditioning" not in name and "encoder.language_model" not in name
        }
        return checkpoint

    published = gemma_4().rename("model.decoder.", "model.language_model.").rename("model.encoder.", "model.")
    converted = gemma_4().rename("model.decoder.", "language_model.model.").rename("model.encoder.", "")
    same_replies(split_stacks(converted, "experts.", "experts.switch_glu.").write(), published.write())


def test_qwen3_5_moe_as_mlx_converts_it(copy, same_replies):
    def with_experts():
        """Each MLP is cut into four experts."""
        checkpoint = copy("qwen3.5")
        checkpoint.set({TEXT + "num_experts": 4, TEXT + "num_experts_per_tok": 3, TEXT + "moe_intermediate_size": 64})
        tensors = checkpoint.tensors
        for mlp in [name.removesuffix("up_proj.weight") for name in tensors if name.endswith("up_proj.weight")]:
            gate, up, down = (tensors.pop(f"{mlp}{kind}_proj.weight") for kind in ("gate", "up", "down"))
            tensors[mlp + "gate.weight"] = gate[:4]
            tensors[mlp + "experts.gate_up_proj"] = np.hstack([gate.reshape(4, 64, -1), up.reshape(4, 64, -1)])
            tensors[mlp + "experts.down_proj"] = np.stack(np.hsplit(down, 4))
        return checkpoint

    converted = with_experts().rename("model.language_model.", "language_model.model.")
    converted.tensors = {name: values for name, values in converted.tensors.items() if not name.startswith("mtp.")}
    for name, values in converted.tensors.items():
        if "conv1d" in name:
            converted.tensors[name] = values.swapaxes(1, 2)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            converted.tensors[name] = values + 1
    same_replies(split_stacks(converted, "experts.", "switch_mlp.").write(), with_experts().write())


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3", {"model_type": "mamba"}, "'mamba' is not supported"),
        ("qwen3", {"model_type": "a\nb\x1b[2J"}, "is not supported"),
        ("qwen3", {"model_type": ...}, "no model_type"),
        ("qwen3", {"hidden_size": ...}, "no hidden_size"),
        ("qwen3", {"hidden_size": "128"}, "hidden_size"),
        ("qwen3", {"num_key_value_heads": 3}, "among 3 key-value heads"),
        ("qwen3", {"head_dim": 60}, "head size 60"),
        ("qwen3", {"hidden_act": "relu\n"}, "activation 'relu"),
        ("qwen3", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("qwen3", {"rope_parameters": {"rope_type": "longrope\n"}}, "RoPE type 'longrope"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "rope_theta"),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 1e-300}}, "rope_parameters"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": -1}, "sliding_window"),
        ("qwen3", {"model_type": "smollm3", "no_rope_layers": [1, 0]}, "2 entries for 8 layers"),
        ("qwen3", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4' is not supported"),
        ("qwen3-dflash", {}, "is a drafter"),
        ("nemotron", {"dlm_paradigm": "block_diff\n"}, "dlm_paradigm"),
        ("nemotron", {"mask_token_id": 5000}, "mask_token_id"),
        ("qwen3.5", {TEXT + "layer_types": ["linear_attention"] * 6}, "no full_attention"),
        ("qwen3.5", {TEXT + "linear_key_head_dim": 48}, "linear head size 48"),
        ("gemma4", {TEXT + "layer_types": ["full_attention"]}, "1 entries for 6 layers"),
        ("gemma4", {TEXT + "layer_types": ["chunked\n"] * 6}, "layer type 'chunked"),
        ("gemma4", {TEXT + "num_kv_shared_layers": 5}, "shares keys"),
        ("gemma4", {TEXT + "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {TEXT + "final_logit_softcapping": -30}, "final_logit_softcapping"),
        ("diffusion-gemma", {TEXT + "top_k_experts": 9}, "only 8 experts"),
        ("diffusion-gemma", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("diffusion-gemma", {"image_token_id": ...}, "image_token_id"),
        ("diffusion-gemma", {"vision_config.position_embedding_size": 2}, "position_embedding_size"),
    ],
)
def test_a_bad_config_is_refused_without_its_weights(copy, refusal, name, changes, cause):
    assert cause in refusal("info", copy(name).set(changes).write())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 64}, "up_proj.weight has the shape"),
        ({"num_hidden_layers": 9}, "no tensor model.layers.8."),
        ({"num_hidden_layers": 7}, "does not call for: model.layers.7."),
    ],
)
def test_a_config_that_contradicts_the_tensors(copy, refusal, changes, cause):
    assert cause in refusal("generate", "-m", copy("qwen3").set(changes).write(), "-p", "Hi")


@pytest.mark.parametrize(
    ("name", "changes", "parameters"),
    [
        ("nemotron", NEMOTRON_3B, 3_831_659_520),
        ("diffusion-gemma", DIFFUSION_GEMMA_26B, 25_823_781_228),
    ],
)
def test_published_configs_call_for_the_published_number_of_parameters(copy, stretto, name, changes, parameters):
    done = stretto("info", copy(name).set(changes).write(), "--json")
    assert json.loads(done.stdout)["parameters"] == parameters


def integer_keys(config):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from integer_keys(value)
        elif type(value) is int:
            yield config, key


@pytest.mark.parametrize("name", ["nemotron", "qwen3.5", "gemma4", "diffusion-gemma"])
def test_no_absurd_size_crashes_or_exhausts_memory(build_dir, copy, name):
    """`info` has no tensors to check the config against, so only the limits on sizes bound its work."""
    checkpoint = copy(name)
    folder = checkpoint.write()
    limited = ["sh", "-c", 'ulimit -d 200000 && ulimit -t 10 && exec "$@"', "sh", build_dir / "stretto"]
    for holder, key in list(integer_keys(checkpoint.config)):
        original = holder[key]
        for size in (-1, 2**24):
            holder[key] = size
            (folder / "config.json").write_text(json.dumps(checkpoint.config))
            command = [*limited, "info", folder, "--device", "cpu", "--threads", "1"]
            done = subprocess.run(command, capture_output=True, text=True)
            refused = done.returncode == 1 and done.stderr.count("\n") == 1 and "config.json" in done.stderr
            assert done.returncode == 0 or refused, (key, size, done.stderr)
        holder[key] = original
