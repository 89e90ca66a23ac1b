"""Adapters that PEFT and mlx-lm write, against the same libraries running them unmerged."""

import importlib
import json

import numpy as np
import pytest
from test_random_checkpoints import SMALL

pytestmark = pytest.mark.slow

REQUEST = {"prompt_token_ids": list(range(40, 100)), "max_tokens": 16}


@pytest.fixture
def base(reference, models, tmp_path):
    """Saved in F32, so that merging rounds nothing."""
    config = reference.transformers.Qwen2Config(**SMALL | {"hidden_size": 256}, tie_word_embeddings=True)
    model = reference.random_model(reference.transformers.Qwen2ForCausalLM, config)
    return model, reference.save(model, tmp_path / "base", models / "qwen3", reference.torch.float32)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "keys",
    [
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"o_proj": 3},
        },
        {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "bias": "all", "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "up_proj"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    ],
    ids=["patterns", "dora", "embedding", "tied"],
)
def test_peft(reference, batch, base, tmp_path, keys):
    peft, (model, folder) = importlib.import_module("peft"), base
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **keys)).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * reference.torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "adapter")
    [result] = batch(folder, [REQUEST], "--adapter", tmp_path / "adapter")
    reference.Comparison(tuned, [result], lambda: reference.reply_logits(tuned, result)).check()


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx_lm(reference, batch, base, tmp_path, kind):
    if reference.DEVICE != "cpu":
        pytest.skip("The bound is for F32.")
    mx, trees, utils, tuner = map(
        importlib.import_module, ["mlx.core", "mlx.utils", "mlx_lm.utils", "mlx_lm.tuner.utils"]
    )
    _, folder = base
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": config["rope_parameters"]["rope_theta"]}))
    model, _ = utils.load_model(folder)
    model.freeze()
    parameters = {
        "rank": 4,
        "scale": 3.0,
        "dropout": 0.0,
        "keys": ["self_attn.k_proj", "mlp.up_proj", "model.embed_tokens"],
    }
    tuner.linear_to_lora_layers(model, 3, parameters, use_dora=kind == "dora")
    mx.random.seed(0)
    model.update(trees.tree_map(lambda x: x + 0.02 * mx.random.normal(x.shape), model.trainable_parameters()))
    tensors = dict(trees.tree_flatten(model.trainable_parameters()))
    assert "model.embed_tokens.lora_a" in tensors
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), tensors)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"fine_tune_type": kind, "lora_parameters": parameters}))

    [result] = batch(folder, [REQUEST], "--adapter", tmp_path)
    logits = np.array(model(mx.array([result["prompt_token_ids"] + result["token_ids"][:-1]])))[0, -16:]
    reference.Comparison(None, [result], lambda: reference.torch.from_numpy(logits)).check()
