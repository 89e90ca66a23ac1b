"""Writes each fuzzer's first inputs into FOLDER/<fuzzer>/: the tests' own files, cut down so that they run quickly."""

import io
import json
import math
import struct
import sys
import zipfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
MODELS = TESTS / "data" / "models"


def gguf_value(value):
    """Returns the number of its type, and its bytes."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    number, code = {bool: (7, "?"), int: (4, "<I"), float: (6, "<f")}[type(value)]
    return number, struct.pack(code, value)


def gguf_seeds():
    """See gguf_fuzz.cc for the tensors that are read."""
    sizes = {"block_count": 2, "context_length": 8, "embedding_length": 4, "feed_forward_length": [4, 8]}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 1, "rope.dimension_count": 2}
    experts = {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 4}
    sliding = {"attention.sliding_window": 4, "attention.sliding_window_pattern": [True, False]}
    delta_net = {"ssm.conv_kernel": 4, "ssm.state_size": 1, "ssm.group_count": 2, "ssm.time_step_rank": 4}
    architectures = {
        "llama": ("llama", {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}),
        "qwen35moe": ("gpt2", experts | delta_net | {"ssm.inner_size": 256, "nextn_predict_layers": 1}),
        "gemma4": ("gemma4", experts | sliding | {"attention.key_length_swa": 2}),
        "dflash": ("gpt2", sliding | {"target_layers": [1, 2]}),
    }
    vocabulary = {"tokens": ["<s>", "a", "b", "ab"], "token_type": [3, 1, 1, 1], "scores": [0.0] * 4, "merges": ["a b"]}
    vocabulary |= {"pre": "gpt-2", "bos_token_id": 0, "mask_token_id": 0}
    # By number: the bytes of 256 weights.
    types = {0: 1024, 2: 144, 3: 160, 6: 176, 7: 192, 8: 272, 10: 84, 11: 110, 12: 144, 13: 176, 14: 210, 30: 512}
    for index, (kind, row_bytes) in enumerate(types.items()):
        architecture, (tokenizer, own) = list(architectures.items())[index % len(architectures)]
        metadata = {"general.architecture": architecture, "tokenizer.ggml.model": tokenizer}
        metadata |= {f"{architecture}.{key}": value for key, value in (sizes | own).items()}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        tensors = ["blk.0.attn_q.weight", "blk.0.ssm_out.weight", "blk.0.ssm_beta_alpha.weight"]
        file = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
        for key, value in metadata.items():
            number, data = gguf_value(value)
            file += gguf_value(key)[1] + struct.pack("<I", number) + data
        for i, name in enumerate(tensors):
            file += gguf_value(name)[1] + struct.pack("<IQQIQ", 2, 256, 8 if i == 2 else 2, kind, i * 2 * row_bytes)
        yield file + bytes(-len(file) % 32 + 12 * row_bytes)


def safetensors_seeds():
    for model in ("qwen3", "nemotron-mlx-4bit"):
        file = (MODELS / model / "model.safetensors").read_bytes()
        tensors = json.loads(file[8 : 8 + struct.unpack_from("<Q", file)[0]])
        tensors.pop("__metadata__", None)
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name, tensor in list(tensors.items())[:3]:
            first, last = tensor["data_offsets"]
            size = (last - first) // math.prod(tensor["shape"]) * 2 ** len(tensor["shape"])
            header[name] = tensor | {"shape": [2] * len(tensor["shape"]), "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header, separators=(",", ":")).encode()
        yield struct.pack("<Q", len(text)) + text + bytes(end)


def pickle_seeds():
    with zipfile.ZipFile(MODELS / "qwen3-eagle3-bin" / "pytorch_model.bin") as archive:
        yield archive.read("pytorch_model/data.pkl")

    def string(text):
        return b"X" + struct.pack("<I", len(text)) + text

    storage = b"(" + string(b"storage") + b"ctorch\nBFloat16Storage\n" + string(b"0") + string(b"cpu") + b"K\x06tQ"
    # A matrix of 2 by 3, stored by rows and by columns.
    for strides, zip64 in ((b"K\x03K\x01\x86", False), (b"K\x01K\x02\x86", True)):
        tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\x00K\x02K\x03\x86" + strides + b"\x89}tR"
        entries = {
            "data.pkl": b"\x80\x02}" + string(b"w") + tensor + b"s.",
            "byteorder": b"little",
            "data/0": bytes(12),
        }
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in entries.items():
                with archive.open(zipfile.ZipInfo(f"m/{name}"), "w", force_zip64=zip64) as entry:
                    entry.write(content)
        yield file.getvalue()


def tokenizer_seeds():
    text = "the hat's 12 é"
    variants = {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"}]},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"<s>": {"ids": [1]}},
        },
    }
    for name in ("qwen3", "gemma4"):
        tokenizer = json.loads((MODELS / name / "tokenizer.json").read_bytes())
        model = tokenizer["model"]
        del model["merges"][4:], tokenizer["added_tokens"][2:]
        kept = {"<unk>", "<0xC3>", "<0xA9>", *text, *(token["content"] for token in tokenizer["added_tokens"])}
        kept |= {token for left, right in model["merges"] for token in (left, right, left + right)}
        model["vocab"] = {token: index for index, token in enumerate(filter(kept.__contains__, model["vocab"]))}
        for change in ({}, variants):
            yield f"{json.dumps(tokenizer | change, ensure_ascii=False, separators=(',', ':'))}\0{text}".encode()


def template_seeds():
    cases = (TESTS / "template" / "language_cases.txt").read_text(encoding="utf-8").split("\n")
    sources = [line.removeprefix("!").replace("⏎", "\n") for line in cases if line and not line.startswith("#")]
    sources += [path.read_text(encoding="utf-8") for path in sorted(MODELS.glob("*/chat_template.jinja"))]
    for source in sources:
        # The cases' variable `data` is not among the fuzzer's.
        yield f"{source.replace('data', 'messages[0]')}\0 a,é\n".encode()


def reply_parser_seeds():
    """See reply_parser_fuzz.cc for the first byte and the markers."""
    call = b'{"name": "f", "arguments": {"s": "\\u00e9", "n": 1}}'
    yield b"\x0b\xf8a\xc3\xa9\xf9 b aab"
    yield b"\x06\xfathought\na\xfb\xfccall:f{s:\xfea\xfe,n:[1,{k:true}]}\xfd"
    yield b"\x16\xf8a\xf9<tool_call>\n" + call + b"\n</tool_call>"
    yield b"\x16<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
    yield b"\x24\xff" + call.replace(b"arguments", b"parameters")


if __name__ == "__main__":
    for seeds in (gguf_seeds, pickle_seeds, reply_parser_seeds, safetensors_seeds, template_seeds, tokenizer_seeds):
        folder = Path(sys.argv[1], seeds.__name__.removesuffix("_seeds"))
        folder.mkdir(parents=True)
        for index, seed in enumerate(seeds()):
            (folder / f"seed-{index}").write_bytes(seed)
