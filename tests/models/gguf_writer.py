"""GGUF files for tests, written with llama.cpp's `gguf` library as its converter would write them."""

import json

import gguf
import numpy as np
from editable import read_tensors
from gguf import GGMLQuantizationType as Type

# For the types that the library cannot quantize to: where a block's F16 steps are, and a size for each.
K_STEPS = {
    "Q2_K": {80: 4e-3, 82: 6e-3},
    "Q3_K": {108: 1e-3},
    "Q4_K": {0: 2e-4, 2: 1.5e-3},
    "Q5_K": {0: 1e-4, 2: 1.55e-3},
    "Q6_K": {208: 4e-5},
}
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *K_STEPS]


def random_matrix(random, rows, cols, name):
    """Returns the stored matrix with its type, and the library's dequantization of it."""
    kind = Type[name]
    if name in K_STEPS:
        blocks = random.integers(0, 256, (rows * cols // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        for offset, size in K_STEPS[name].items():
            steps = random.uniform(0.8, 1.2, (len(blocks), 1)) * size
            blocks[:, offset : offset + 2] = steps.astype(np.float16).view(np.uint8)
        stored = blocks.reshape(rows, -1)
    else:
        stored = gguf.quantize(random.normal(0, 0.05, (rows, cols)).astype(np.float32), kind)
    return (stored, kind), gguf.dequantize(stored, kind)


def add_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    types = {token["content"]: 3 if token["special"] else 4 for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, 1) for token in tokens])
    writer.add_token_merges([" ".join(merge) for merge in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids["<s>"])
    writer.add_eos_token_id(ids["</s>"])  # Not the end of a turn, as in many published files.
    writer.add_chat_template((folder / "chat_template.jinja").read_text())


def write(path, architecture, config, tensors, vocabulary=None, extra=None, **options):
    """`tensors` has transformers' names; a value is an array, or one with its type. `extra` is further metadata."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if vocabulary:
        add_vocabulary(writer, vocabulary)
    for key, value in (extra or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, value in tensors.items():
        stored, kind = value if isinstance(value, tuple) else (value, None)
        if architecture in ("llama", "eagle3") and name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = stored.reshape(-1, 2, config["head_dim"] // 2, stored.shape[1])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]) or name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_qwen3(source, path, kind="BF16", **options):
    """The trained small Qwen3. Its weights are BF16, so that type loses nothing."""
    tensors = {
        name: (gguf.quantize(values, Type[kind]), Type[kind]) if values.ndim == 2 else values
        for name, values in read_tensors(source / "model.safetensors").items()
    }
    return write(path, "qwen3", json.loads((source / "config.json").read_text()), tensors, source, **options)
