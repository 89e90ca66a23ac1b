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
    for seeds in (pickle_seeds, reply_parser_seeds, safetensors_seeds, template_seeds, tokenizer_seeds):
        folder = Path(sys.argv[1], seeds.__name__.removesuffix("_seeds"))
        folder.mkdir(parents=True)
        for index, seed in enumerate(seeds()):
            (folder / f"seed-{index}").write_bytes(seed)
