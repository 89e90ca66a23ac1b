"""A model in each published format runs as its dequantized weights do, and keeps the promise of the same tokens."""

import shutil

import gguf_writer
import numpy as np
import packed_weights
import pytest

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
SHAPES = {
    "self_attn.q_proj": (256, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 256),
    "mlp.gate_proj": (512, 256),
    "mlp.up_proj": (512, 256),
    "mlp.down_proj": (256, 512),
}
MODULES = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in SHAPES.items()}
MODULES["lm_head"] = (1024, 256)


def unquantized_tensors(random):
    norms = [f"model.layers.{i}.{name}_layernorm" for i in range(2) for name in ("input", "post_attention")]
    tensors = {f"{name}.weight": np.ones(256, np.float32) for name in [*norms, "model.norm"]}
    return tensors | {"model.embed_tokens.weight": random.normal(0, 1, (1024, 256)).astype(np.float32)}


def save(folder, tensors, models, **config):
    shutil.copy(models / "qwen3/tokenizer.json", packed_weights.save(folder, tensors, CONFIG | config))
    return folder


def check(batch, model, dequantized):
    prompts = np.random.default_rng(1).integers(300, 1024, (6, 20)).tolist()
    request = {"temperature": 0, "logprobs": True, "prompt_logprobs": 0, "ignore_eos": True, "draft_kind": "none"}
    requests = [request | {"prompt_token_ids": prompt * 2, "max_tokens": 8} for prompt in prompts]
    plain = batch(model, requests, "--no-prefix-cache")

    # Log-probabilities spread by 0.8 over the vocabulary, and activations of 8 bits move them by a few hundredths.
    ours, exact = (np.array([r["prompt_logprobs"][1:] for r in rs]) for rs in (plain, batch(dequantized, requests)))
    assert exact.std() > 0.6 and np.sqrt(np.mean((ours - exact) ** 2)) < 0.04

    drafting = {"draft_kind": "ngram", "draft_policy": "fixed"}
    varied = [each | drafting | {"prefill_step_size": 3 + 7 * i} for i, each in enumerate(requests)]
    for alone, together in zip(plain, batch(model, varied, "--parallel", 4, "--threads", 2), strict=True):
        assert (alone["token_ids"], alone["logprobs"]) == (together["token_ids"], together["logprobs"])


@pytest.mark.parametrize(
    "name", ["block-fp8", "tensor-fp8", "awq", "gptq", "gptq-act-order", "gptq-2", "w4a16", "w8a8"]
)
def test_safetensors(batch, models, tmp_path, name):
    packer, options, scheme = packed_weights.FORMATS[name]
    random = np.random.default_rng(0)
    tensors = unquantized_tensors(random)
    exact = dict(tensors)
    for module, shape in MODULES.items():
        planes, exact[f"{module}.weight"] = packer(random, *shape, **options)
        tensors |= {f"{module}.{plane}": values for plane, values in planes.items()}
    model = save(tmp_path / name, tensors, models, quantization_config=scheme)
    check(batch, model, save(tmp_path / "exact", exact, models))


@pytest.mark.parametrize("types", [*gguf_writer.TYPES[3:], "Q4_K Q4_K Q6_K", "Q3_K Q5_K F16 Q8_0"])
def test_gguf(batch, models, tmp_path, types):
    """Matrices take the types in turn, so that a mix puts several into one matmul."""
    random = np.random.default_rng(0)
    tensors = unquantized_tensors(random)
    exact = dict(tensors)
    for i, (module, shape) in enumerate(MODULES.items()):
        name = types.split()[i % len(types.split())]
        tensors[f"{module}.weight"], exact[f"{module}.weight"] = gguf_writer.random_matrix(random, *shape, name)
    model = gguf_writer.write(tmp_path / "model.gguf", "llama", CONFIG, tensors, models / "qwen3")
    check(batch, model, save(tmp_path / "exact", exact, models))
