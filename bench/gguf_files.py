"""Writes BF16 GGUF files, so that llama.cpp runs the same models as Stretto."""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Tensors = Iterable[tuple[str, np.ndarray]]  # By their names in transformers; the values are BF16 bits.

QWEN3_0_6B = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}


def to_bf16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def start(path: Path, config: dict[str, Any]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, config["model_type"])
    head_size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    return writer


def finish(writer: gguf.GGUFWriter, config: dict[str, Any], tensors: Tensors) -> None:
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config["model_type"])
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, bits in tensors:
        renamed = names.get_name(name, try_suffixes=[".weight"])
        if bits.ndim == 1:
            writer.add_tensor(renamed, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(renamed, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_qwen3_tensors(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    hidden, intermediate, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    pool = to_bf16(np.random.default_rng(0).normal(0, 0.02, 1_000_003))
    for name, shape in shapes.items():
        yield f"model.{name}.weight", to_bf16(np.ones(shape)) if len(shape) == 1 else np.resize(pool, shape)


def write_random_qwen3(path: Path) -> None:
    """The shape that `stretto bench` calls qwen3-0.6b, with no tokenizer."""
    writer = start(path, QWEN3_0_6B)
    writer.add_tokenizer_model("none")
    finish(writer, QWEN3_0_6B, random_qwen3_tensors(QWEN3_0_6B))


def llama_tensors(file: Path, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    data = np.memmap(file, mode="r")
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size].tobytes())
    header.pop("__metadata__", None)
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}, not BF16")
        shape = entry["shape"]
        bits = np.frombuffer(data, np.uint16, math.prod(shape), 8 + size + entry["data_offsets"][0]).reshape(shape)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's RoPE turns neighbouring values of a head, where transformers' turns its two halves.
            bits = bits.reshape(-1, 2, head_size // 2, shape[1]).swapaxes(1, 2).reshape(shape)
        yield name, bits


def write_smollm(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    writer = start(path, config)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    finish(writer, config, llama_tensors(folder / "model.safetensors", config))
