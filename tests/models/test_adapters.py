"""LoRAs in each tool's layout, against checkpoints in which numpy has merged them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

RANK = 4
SCALE = 2.0
PEFT = {"peft_type": "LORA", "r": RANK, "lora_alpha": SCALE * RANK, "init_lora_weights": True, "rank_pattern": {}}
MLX = {"fine_tune_type": "lora", "lora_parameters": {"rank": RANK, "scale": SCALE}}
MLX_VLM = {"rank": RANK, "alpha": SCALE * RANK}
EMBEDDING = "model.embed_tokens"
Q_PROJ = "model.layers.1.self_attn.q_proj"


def peft_tensors(module, up, down):
    if "embed_tokens" in module:
        return {f"base_model.model.{module}.lora_embedding_{n}": x.T for n, x in zip("AB", (up, down), strict=True)}
    return {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}


def mlx_tensors(module, up, down):
    a, b = (up, down) if "embed_tokens" in module else (down, up) if up.ndim == 3 else (down.T, up.T)
    return {f"{module}.lora_a": a, f"{module}.lora_b": b}


def mlx_vlm_tensors(module, up, down):
    module = module.replace("model.language_model.", "language_model.model.")
    return {f"{module}.A": down.T, f"{module}.B": up.T}


def train(checkpoint, modules, layout=peft_tensors, scale=SCALE, exact=False):
    """Adds a random update to each of the checkpoint's modules, and returns the adapter's tensors."""
    random, tensors = np.random.default_rng(0), {}
    for module in modules:
        weight = checkpoint.tensors[module + ".weight"]
        *stack, rows, cols = weight.shape
        up, down = (random.normal(0, 0.04, (*stack, *s)).astype(np.float32) for s in ((rows, RANK), (RANK, cols)))
        if exact:  # Multiples of 1/64 give the same sums in any order.
            up, down = np.round(up * 64) / 64, np.round(down * 64) / 64
        checkpoint.tensors[module + ".weight"] = weight + scale * up @ down
        tensors |= layout(module, up, down)
    return tensors


def linear_layers(checkpoint):
    names = [name for name, values in checkpoint.tensors.items() if values.ndim == 2 and ".layers." in name]
    return [name.removesuffix(".weight") for name in names if not name.startswith("mtp.")]


@pytest.fixture
def adapter(tmp_path):
    def write(config, tensors):
        folder = tmp_path / "adapter"
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        name = "adapter_model.safetensors" if "peft_type" in config else "adapters.safetensors"
        save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / name)
        return folder

    return write


@pytest.fixture
def score(stretto):
    """The log-probabilities of a fixed prompt's tokens."""

    def run(model, *flags):
        request = {"prompt_token_ids": list(range(300, 340)), "prompt_logprobs": 0, "max_tokens": 0}
        done = stretto("batch", "-m", model, *flags, "-", requests=[request])
        assert done.returncode == 0, done.stderr + done.stdout
        return np.array(json.loads(done.stdout)["prompt_logprobs"][1:], float)

    return run


@pytest.fixture
def check(score):
    def run(base, adapter, merged, *flags, share=0.02):
        """The adapter must do what numpy did, to within a small share of its whole effect."""
        expected = score(merged, *flags)
        error = np.linalg.norm(score(base, "--adapter", adapter, *flags) - expected)
        assert error < share * np.linalg.norm(score(base, *flags) - expected)

    return run


@pytest.mark.parametrize(
    ("name", "config", "layout", "scale"),
    [
        ("qwen3", PEFT, peft_tensors, SCALE),
        ("qwen3", PEFT | {"use_rslora": True}, peft_tensors, SCALE * RANK**0.5),
        ("qwen3", MLX, mlx_tensors, SCALE),
        ("qwen3.5", PEFT, lambda module, *pair: peft_tensors(module.replace("language_model.", ""), *pair), SCALE),
        ("gemma4", MLX_VLM, mlx_vlm_tensors, SCALE),
    ],
    ids=["peft", "rslora", "mlx", "text_model_of_multimodal", "mlx_vlm"],
)
def test_every_linear_layer(copy, adapter, check, name, config, layout, scale):
    merged = copy(name)
    folder = adapter(config, train(merged, linear_layers(merged), layout, scale))
    check(copy(name).write(), folder, merged.write())


def test_the_adapter_is_merged_before_quantizing(copy, adapter, check):
    """The update is exact, since quantizing turns a difference in the last bit into a whole step."""
    merged = copy("qwen3")
    folder = adapter(PEFT, train(merged, linear_layers(merged), exact=True))
    check(copy("qwen3").write(), folder, merged.write(), "--quantize", "int4")


def test_a_quantized_base(copy, adapter, check, models):
    """The reference holds the adapted matrices dequantized, and the others as they were."""
    merged = copy("nemotron-mlx-4bit")
    modules = [name.removesuffix(".scales") for name in merged.tensors if name.endswith("_proj.scales")]
    for module in modules:
        packed, scales, biases = (merged.tensors.pop(f"{module}.{part}") for part in ("weight", "scales", "biases"))
        codes = (packed[..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15).reshape(*scales.shape, -1)
        weight = codes.astype(np.float32) * scales[..., None] + biases[..., None]
        merged.tensors[module + ".weight"] = weight.reshape(len(packed), -1)
    folder = adapter(MLX, train(merged, modules, mlx_tensors))
    for module in modules:
        bits = merged.tensors[module + ".weight"].view(np.uint32)
        bits[:] = bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000  # To BF16.
    check(models / "nemotron-mlx-4bit", folder, merged.write())


def test_stacks_of_experts(copy, adapter, check):
    def with_experts():
        checkpoint = copy("qwen3")
        checkpoint.set({"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 4})
        for name in [name for name in checkpoint.tensors if ".mlp." in name]:
            weight = checkpoint.tensors.pop(name)
            stack = np.stack(np.split(weight, 4, axis=1 if "down" in name else 0))
            checkpoint.tensors[name.replace(".mlp.", ".mlp.switch_mlp.")] = stack
            if "up_proj" in name:
                checkpoint.tensors[name.replace("up_proj", "gate")] = weight[:4]
                checkpoint.set({"moe_intermediate_size": stack.shape[1]})
        return checkpoint

    merged = with_experts()
    stacks = [name.removesuffix(".weight") for name in merged.tensors if "switch_mlp" in name]
    check(with_experts().write(), adapter(MLX, train(merged, stacks, mlx_tensors)), merged.write())


@pytest.mark.parametrize(
    ("config", "layout", "module", "unties"),
    [
        (PEFT, peft_tensors, EMBEDDING, True),
        (PEFT, peft_tensors, "lm_head", True),
        (MLX, mlx_tensors, EMBEDDING, False),
    ],
)
def test_one_of_two_tied_matrices(copy, adapter, check, config, layout, module, unties):
    merged = copy("qwen3")
    if unties:
        merged.set({"tie_word_embeddings": False}).tensors["lm_head.weight"] = merged.tensors[EMBEDDING + ".weight"]
    check(copy("qwen3").write(), adapter(config, train(merged, [module], layout)), merged.write())


def test_dora_patterns_and_modules_trained_in_full(copy, adapter, check):
    merged = copy("qwen3")
    tensors = train(merged, [Q_PROJ], scale=3 * SCALE)
    weight = merged.tensors[Q_PROJ + ".weight"]
    lengths = np.linspace(0.5, 1.5, len(weight), dtype=np.float32)
    weight *= (lengths / np.linalg.norm(weight, axis=1))[:, None]
    tensors[f"base_model.model.{Q_PROJ}.lora_magnitude_vector"] = lengths
    for name in ("model.norm.weight", "model.layers.0.mlp.up_proj.weight"):
        tensors["base_model.model." + name] = merged.tensors[name] = merged.tensors[name] * np.float32(0.98)
    config = PEFT | {"use_dora": True, "alpha_pattern": {"proj": 1, "self_attn.q_proj": 3 * SCALE * RANK}}
    check(copy("qwen3").write(), adapter(config, tensors), merged.write())


def test_an_adapter_as_the_model_and_beside_it(copy, adapter, score, stretto):
    base = copy("qwen3").write()
    folder = adapter(PEFT | {"base_model_name_or_path": str(base)}, train(copy("qwen3"), [Q_PROJ]))
    plain = score(base)
    assert list(score(folder)) == list(score(base, "--adapter-path", folder)) != list(plain)

    shutil.copytree(folder, base, dirs_exist_ok=True)
    assert list(score(base)) == list(plain)
    assert "--adapter" in stretto("generate", "-m", base, "-p", "Hi", "--max-tokens", "1").stderr
    assert "--adapter" not in stretto("generate", "-m", base, "--adapter", base, "-p", "Hi", "--max-tokens", "1").stderr


@pytest.mark.parametrize(
    ("changes", "spoil", "cause"),
    [
        ({"peft_type": "IA3"}, None, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, None, "changes the base model"),
        ({"alora_invocation_tokens": [5]}, None, "alora_invocation_tokens"),
        ({"lora_alpha": None}, None, "no lora_alpha"),
        ({"alpha_pattern": {".*": 2}}, None, "pattern '.*'"),
        ({"use_dora": True}, None, "no magnitudes"),
        ({}, lambda name, x: (name.replace("layers.1", "layers.80"), x), "model.layers.80.self_attn.q_proj"),
        ({}, lambda name, x: (name, x[:, :-1]), "does not fit the model"),
        ({}, lambda name, x: (name.replace("lora_B", "other"), x), "both of its matrices"),
        ({}, lambda name, x: (name, x * np.nan), "NaN"),
        ({}, lambda name, x: (name, x.astype(np.int32)), "BF16, F16 or F32"),
    ],
)
def test_a_bad_adapter_is_refused(copy, adapter, refusal, models, changes, spoil, cause):
    tensors = train(copy("qwen3"), [Q_PROJ])
    folder = adapter(PEFT | changes, dict(map(spoil, tensors, tensors.values())) if spoil else tensors)
    assert cause in refusal("generate", "-m", models / "qwen3", "--adapter", folder, "-p", "Hi")
