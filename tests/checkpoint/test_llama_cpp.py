"""Every architecture as llama.cpp's own converter writes it, and its tokenizers' test vectors.

STRETTO_LLAMA_CPP names a checkout of llama.cpp. Its converter also needs the sentencepiece package.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(os.environ.get("STRETTO_LLAMA_CPP", ""))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT.name, reason="STRETTO_LLAMA_CPP is not set")]

CHAT = {"messages": [{"role": "user", "content": "Count from 10 to 60."}], "temperature": 0, "logprobs": True}
SMALL = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALING = {"rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 64}
MINISTRAL3 = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
VARIANTS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": SCALING | LLAMA3},
    "mistral": {"sliding_window": None},
    "ministral3": {"rope_parameters": SCALING | MINISTRAL3},
    "smollm3": {},
    "qwen2": {"rope_parameters": SCALING | {"rope_type": "yarn"}},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_moe_text": EXPERTS
    | {"shared_expert_intermediate_size": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
}


@pytest.fixture
def convert(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.syspath_prepend(CHECKOUT / "gguf-py")
    if not sys.modules.get("conversion"):  # The converter needs its own, newer copy of the gguf package.
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            monkeypatch.delitem(sys.modules, name)
    from conversion.base import TextModel
    from conversion.qwen import Qwen3_5TextModel
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # The converter knows a pre-tokenizer by the hash of a published vocabulary.
    monkeypatch.setattr(TextModel, "get_vocab_base_pre", lambda *_: "qwen2")
    # A family's own tokenizer class would add tokens that the small vocabularies lack.
    monkeypatch.setattr(
        AutoTokenizer, "from_pretrained", lambda folder, **_: PreTrainedTokenizerFast.from_pretrained(folder)
    )

    def run(folder, *flags):
        Qwen3_5TextModel.no_mtp = Qwen3_5TextModel.mtp_only = False  # An earlier run leaves its flags there.
        path = tmp_path / f"{folder.name}{len(list(tmp_path.glob('*.gguf')))}.gguf"
        monkeypatch.setattr(
            sys, "argv", [*map(str, ["convert", folder, "--outtype", "f32", "--outfile", path, *flags])]
        )
        runpy.run_path(str(CHECKOUT / "convert_hf_to_gguf.py"), run_name="__main__")
        return path

    return run


def assert_same(stretto, original, converted, flags=(), converted_flags=(), **options):
    request = CHAT | {"max_tokens": 60, "draft_policy": "fixed"} | options
    [theirs] = stretto.results(original, [request], *flags)
    [ours] = stretto.results(converted, [request], *converted_flags)
    assert ours["token_ids"] == theirs["token_ids"]
    # The converter does not mark the small Gemma vocabulary's spare tokens as special.
    assert re.sub(r"<unused\d+>", "", ours["text"]) == theirs["text"]
    # Only RoPE's factors and Qwen3.5's decay rates are rounded on the way.
    assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)
    for key in ("method", "draft_n_accepted"):
        assert ours["stats"].get(key) == theirs["stats"].get(key)


@pytest.mark.parametrize("flags", [[], ["--fuse-qkv", "--fuse-gate-up-exps"]], ids=["apart", "fused"])
@pytest.mark.parametrize("model_type", VARIANTS)
def test_random_models(stretto, convert, models, tmp_path, model_type, flags):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **json.loads(json.dumps(VARIANTS[model_type])))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    folder = tmp_path / "model"
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(models / ("gemma4" if "gemma" in model_type else "qwen3") / name, folder)
    no_mtp = ["--no-mtp"] if "qwen3_5" in model_type else []
    assert_same(stretto, folder, convert(folder, *flags, *no_mtp), ignore_eos=True)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4"])
def test_trained_models(stretto, convert, models, name):
    assert_same(stretto, models / name, convert(models / name), max_tokens=300)


def test_an_mtp_head_in_a_file_of_its_own(stretto, convert, models):
    source = models / "qwen3.5"
    assert_same(stretto, source, convert(source, "--no-mtp"), [], ["--draft-model", convert(source, "--mtp")])


@pytest.mark.parametrize(
    "name", ["qwen3-dflash", "qwen3-eagle3", "qwen3-eagle3-speculators", "gemma4-dflash", "gemma4-assistant"]
)
def test_drafters(stretto, convert, models, tmp_path, name):
    from editable import Checkpoint

    target = models / name.partition("-")[0]
    drafter = Checkpoint(models / name, tmp_path / name)
    if name.endswith("assistant"):  # The converter drops its centroids.
        drafter.set({"use_ordered_embeddings": False})
        drafter.tensors = {key: values for key, values in drafter.tensors.items() if "masked_embedding" not in key}
    folder = drafter.write()
    for file in target.glob("tokenizer*"):
        shutil.copy(file, folder)
    converted = convert(folder, "--target-model-dir", target)
    assert_same(stretto, target, target, ["--draft-model", folder], ["--draft-model", converted])


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "gpt-2", "starcoder"])
def test_published_vocabularies(driver, build_dir, tmp_path, name):
    vocabulary = CHECKOUT / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [[int(word) for word in line.split()] for line in Path(f"{vocabulary}.out").read_text().splitlines()]
    (tmp_path / "tokenizer.json").write_bytes(driver("tokenizer", vocabulary))
    requests = "".join(json.dumps({"encode": text, "add_special_tokens": False}) + "\n" for text in texts)
    output = subprocess.check_output(
        [build_dir / "tests/text_driver", tmp_path / "tokenizer.json"], input=requests, text=True
    )
    assert len(texts) > 40 and [json.loads(line) for line in output.splitlines()] == expected
