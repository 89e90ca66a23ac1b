"""Hostile and untidy input, given to the real program under a cap on memory and processor time."""

import base64
import io
import json
import os
import shutil
import struct

import pytest
from PIL import Image

CAPPED = ["sh", "-c", 'ulimit -d 1500000 && ulimit -t 30 && exec "$@"', "sh"]
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "seed": 1}


@pytest.fixture
def batch(command, run):
    def call(lines, model="qwen3", status=1):
        text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
        line = command("batch", "--device", "cpu", "--cache-memory", "50MB", "-", model=model)
        return run([*CAPPED, *line], text.encode(), status)

    return call


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models / "qwen3", tmp_path / "model")


def errors(done):
    return [json.loads(line).get("error") for line in done.stdout.splitlines()]


def with_schema(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_images(*files):
    urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in files]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return HELLO | {"messages": [{"role": "user", "content": content}]}


def blank_png(width, height):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG", compress_level=1)
    return file.getvalue()


@pytest.mark.parametrize("unit", ["a", " ", "7", "\n"])
def test_a_megabyte_of_one_character_is_tokenized(batch, unit):
    (error,) = errors(batch([{"prompt": unit * 1_000_000}]))
    assert "no room for a reply" in error


def test_deep_and_repetitive_requests(batch):
    deep = {"type": "integer"}
    for _ in range(70):
        deep = {"type": "array", "items": deep}
    use = {"$ref": "#/$defs/long", "type": "array"}
    repetitive = {"$defs": {"long": {"const": ["x" * 1000] * 100}}, "anyOf": [use] * 5000}
    # Equal uses share their rules, and unequal ones cannot.
    varied = repetitive | {"anyOf": [use | {"maxItems": 100 + i} for i in range(5000)]}
    schemas = map(with_schema, (deep, repetitive, varied))
    nested, schema, repeated, large, good = errors(batch(['{"id":' + "[" * 10**6, *schemas, HELLO]))
    assert "nested deeper than 128" in nested
    assert "64" in schema
    assert repeated is None
    assert "the schema is too large" in large
    assert good is None


def test_an_endless_line_loses_no_earlier_result(batch):
    done = batch([HELLO, HELLO, "x" * (257 << 20)])
    assert errors(done) == [None, None]
    assert "more than 256 MiB" in done.stderr


def test_images_that_are_small_only_as_files(batch):
    requests = [with_images(blank_png(16385, 16384)), with_images(*[blank_png(8192, 8192)] * 9)]
    one, many, count = errors(batch([*requests, with_images(*[blank_png(1, 1)] * 257)], model="diffusion-gemma"))
    assert "over the limit of 268435456" in one
    assert "more than 536870912 pixels in all" in many
    assert "the limit is 256" in count


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "output is longer than"),
        ("x" * (2 << 20), "template"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
    ],
    ids=["steps", "output", "source", "pointer"],
)
def test_templates(batch, folder, source, cause):
    (folder / "chat_template.jinja").write_text(source)
    assert cause in batch([HELLO], model=folder).stderr


def test_a_huge_header(batch, folder):
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 2 << 30))
        file.truncate(3 << 30)
    assert "header" in batch([HELLO], model=folder).stderr


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.json", "chat_template.jinja"])
def test_files_without_an_end(batch, folder, name):
    os.truncate(folder / name, 3 << 30)
    assert f"{name} is larger than 256 MiB" in batch([HELLO], model=folder).stderr
    (folder / name).unlink()
    os.mkfifo(folder / name)
    assert f"{name} is not a regular file" in batch([HELLO], model=folder).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_and_python_save_them(batch, folder, encoding):
    expected = json.loads(batch([HELLO], status=0).stdout)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        config = json.loads((folder / name).read_text()) | {"model_max_length": float("inf")}
        (folder / name).write_bytes(json.dumps(config, indent=1).replace("\n", "\r\n").encode(encoding))
    result = json.loads(batch([HELLO], model=folder, status=0).stdout)
    assert (result["prompt_token_ids"], result["token_ids"]) == (expected["prompt_token_ids"], expected["token_ids"])


def test_quantize_copies_nothing_from_outside_the_checkpoint(build_dir, run, folder, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (folder / "LICENSE").symlink_to("../secret")
    line = [build_dir / "stretto", "quantize", "--model", folder, "--quantize", "int8", "--output", tmp_path / "out"]
    assert "LICENSE is a link that leaves its folder" in run(line, status=1).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "secret"]

    repository = tmp_path / "hub/models--owner--model"
    snapshot = shutil.copytree(folder, repository / "snapshots/0", symlinks=True)
    (snapshot / "LICENSE").unlink()
    (snapshot / "LICENSE").symlink_to("../../blob")
    (repository / "blob").write_text("terms")
    run([snapshot if word == folder else word for word in line])
    assert (tmp_path / "out/LICENSE").read_text() == "terms"
