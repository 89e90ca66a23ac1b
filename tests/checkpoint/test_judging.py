"""A checkpoint that will not run is refused from its small files, and `info` says the same."""

import json

import pytest
from gguf_writer import convert_qwen3
from mock_hub import REPOSITORY, MockHub

REQUEST = {"prompt": "Once", "max_tokens": 3}
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
HUGE = {"num_hidden_layers": 500, "hidden_size": 32768, "intermediate_size": 262144}


@pytest.fixture
def hub(stretto, tmp_path):
    hub = MockHub()
    stretto.environment = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url}
    yield hub
    hub.close()


def files_of(folder, **changes):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def assert_refused(stretto, hub, message, model=REPOSITORY, *flags):
    assert message in stretto.refusal(model, *flags)
    described = stretto.run("info", model, *flags)
    assert described.returncode > 0 and message in described.stderr
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("config", "files", "flags", "message"),
    [
        ({"model_type": "gpt_oss"}, {}, [], "model_type 'gpt_oss' is not supported"),
        ({"rope_scaling": {"rope_type": "longrope"}}, {}, [], "RoPE type 'longrope'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, [], "bitsandbytes quantization"),
        ({}, {"hf_quant_config.json": b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'}, [], "ModelOpt W4A8_AWQ"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, ["--quantize", "int4"], "already quantized"),
        ({}, {"tokenizer.json": b'{"model": {"type": "Unigram"}}'}, [], "Unigram"),
        ({}, {"tokenizer.json": None}, [], "tokenizer.json"),
        ({}, {}, ["--draft-quantize", "int8"], "no draft_model"),
        ({}, {}, ["--max-context", 1_000_000], "the model's context"),
    ],
)
def test_refusals_cost_no_weights(stretto, hub, models, config, files, flags, message):
    hub.push({path: data for path, data in (files_of(models / "qwen3", **config) | files).items() if data is not None})
    assert_refused(stretto, hub, message, REPOSITORY, *flags)


def test_a_drafter_that_does_not_fit_costs_no_weights(stretto, hub, models):
    drafter = files_of(models / "qwen3-dflash", hidden_size=256)
    hub.push(files_of(models / "qwen3") | {f"drafter/{path}": data for path, data in drafter.items()})
    for target in (REPOSITORY, models / "qwen3"):
        assert_refused(stretto, hub, "does not fit", target, "--draft-model", f"hf://{REPOSITORY}/drafter")


def test_a_model_that_is_too_large_costs_no_weights(stretto, hub, models):
    hub.push(files_of(models / "qwen3", **HUGE))
    assert "too little memory" in stretto.refusal(REPOSITORY)
    info = stretto.info(REPOSITORY)
    assert not info["fits"] and info["weight_bytes"] > info["free_bytes"] > 0
    assert "no: " in stretto.run("info", REPOSITORY).stdout
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("qwen3", "qwen3-dflash"),
        ("qwen3", "qwen3-eagle3-bin"),
        ("qwen3", "qwen3-eagle3-speculators"),
        ("gemma4", "gemma4-assistant"),
        ("qwen3.5", None),
        ("nemotron", None),
        ("diffusion-gemma-mlx-4bit", None),
    ],
)
def test_what_runs_is_approved_and_described_as_it_is(stretto, hub, models, model, drafter):
    files = {}
    for folder in filter(None, (model, drafter)):
        paths = [path for path in (models / folder).rglob("*") if path.is_file()]
        files |= {str(path.relative_to(models)): path.read_bytes() for path in paths}
    hub.push(files)
    flags = ["--draft-model", f"hf://{REPOSITORY}/{drafter}"] if drafter else []
    before = stretto.info(f"hf://{REPOSITORY}/{model}", *flags)
    assert before["fits"] and not hub.downloads()
    stretto.results(f"hf://{REPOSITORY}/{model}", [REQUEST], *flags)
    after = stretto.info(f"hf://{REPOSITORY}/{model}", *flags)
    assert before["methods"] == after["methods"]
    if model not in ("qwen3.5", "nemotron"):  # No small file gives the size of an MTP head or of a draft LoRA.
        assert before["weight_bytes"] == pytest.approx(after["weight_bytes"], rel=0.1)


def test_info_warns_of_weights_that_do_not_match_the_config(stretto, models, tmp_path):
    for path, data in files_of(models / "qwen3", intermediate_size=64).items():
        (tmp_path / path).write_bytes(data)
    assert "up_proj.weight has the shape [320, 128]" in stretto.run("info", tmp_path).stderr


def test_the_size_of_a_quantized_model_without_its_weights(stretto, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    assert round(stretto.info(tmp_path)["weight_bytes"] / 1e9) == 141
    scheme = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(scheme))
    assert round(stretto.info(tmp_path)["weight_bytes"] / 1e9) == 73


def test_one_gguf_model_is_fetched_from_a_repository(stretto, hub, models, tmp_path):
    convert_qwen3(models / "qwen3", tmp_path / "toy-Q8_0.gguf", "Q8_0", split_max_tensors=50)
    files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    small = convert_qwen3(models / "qwen3", tmp_path / "small.gguf", "Q4_0").read_bytes()
    others = ["toy-Q4_K_S.gguf", "toy-UD-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "mtp-toy-Q8_0.gguf", "config.json"]
    hub.push(files | {"toy.Q4_K_M.gguf": small} | dict.fromkeys(others, b"not read"))

    def cached():
        return {path.name for path in (tmp_path / ".cache").rglob("*.gguf")}

    assert stretto.info(f"{REPOSITORY}:q8_0")["family"] == "qwen3"
    assert "no GGUF file for Q4_K" in stretto.refusal(f"{REPOSITORY}:Q4_K")
    assert not cached()
    stretto.results(f"{REPOSITORY}:q8_0", [REQUEST])
    assert cached() == {"toy-Q8_0-00001-of-00002.gguf", "toy-Q8_0-00002-of-00002.gguf"}
    stretto.results(REPOSITORY, [REQUEST])
    assert len(cached()) == 3 and "toy.Q4_K_M.gguf" in cached()

    hub.requests.clear()
    page = f"https://huggingface.co/{REPOSITORY}"
    for name in (f"{REPOSITORY}:toy.Q4_K_M.gguf", f"hf.co/{REPOSITORY}:Q8_0", f"{page}/tree/main/Q8_0"):
        stretto.results(name, [REQUEST])
    stretto.results(f"{page}/resolve/main/{min(files)}?download=true", [REQUEST])
    assert not hub.downloads()


def test_a_gguf_file_is_judged_by_its_header(stretto, hub, models, tmp_path):
    good = convert_qwen3(models / "qwen3", tmp_path / "toy.gguf").read_bytes()
    hub.push({"toy-BF16.gguf": good.replace(b"attn_k_norm", b"attn_x_norm")})
    # The server stops after the header, so that asking for more would fail.
    hub.faults["toy-BF16.gguf"] += [lambda handler, data: handler.reply(200, data, sent=100_000)] * 9
    assert "has no tensor model.layers.0.self_attn.k_norm.weight" in stretto.refusal(REPOSITORY)
    assert len(hub.downloads()) == 1
