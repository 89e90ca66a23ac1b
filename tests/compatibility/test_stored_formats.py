"""What users stored with a release opens, whole. tests/data/README.md says how these folders were written."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest

VERSION_1 = Path(__file__).resolve().parents[1] / "data" / "stored" / "version-1"


@pytest.fixture(scope="module")
def expected(build_dir):
    """The release's replies. In int4 their log-probabilities depend on the instruction set."""
    replies = json.loads((VERSION_1 / "expected.json").read_text())
    flags = ["--device", "cpu", "--threads", "1", "--sections", "passes", "--rows", "1", "--context", "8", "--json"]
    report = subprocess.check_output([build_dir / "stretto", "bench", "--model", VERSION_1 / "int4", *flags])
    if "(AVX2," in json.loads(report)["device"]:
        replies |= json.loads((VERSION_1 / "expected-avx2.json").read_text())
    return replies


def expect_released_replies(build_dir, model, replies, **environment):
    lines = "".join(json.dumps(reply["request"]) + "\n" for reply in replies)
    line = [build_dir / "stretto", "batch", "--model", model, "--device", "cpu", "--threads", "1", "-"]
    done = subprocess.run(line, input=lines, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert done.returncode == 0, done.stderr + done.stdout
    for result, reply in zip(map(json.loads, done.stdout.splitlines()), replies, strict=True):
        assert (result["text"], result["token_ids"]) == (reply["text"], reply["token_ids"])
        # Last bits may move between releases, and with them the 8-bit rounding of activations.
        assert result["logprobs"] == pytest.approx(reply["logprobs"], abs=0.05)


@pytest.mark.parametrize("name", ["fp8", "int8", "int4"])
def test_a_quantized_checkpoint(build_dir, expected, name):
    expect_released_replies(build_dir, VERSION_1 / name, expected[name])


def test_the_download_cache(build_dir, expected, tmp_path):
    """The layout is spelled out here, since git cannot be trusted with its links on every system."""
    commit = "1" * 40
    folder = tmp_path / "models--owner--model"
    for part in ("blobs", "refs", "trees", f"snapshots/{commit}"):
        (folder / part).mkdir(parents=True)
    listing = {"README.md": {"size": 10, "blob_id": "2" * 40}}  # Listed, and never fetched.
    for file in (VERSION_1 / "int4").iterdir():
        data = file.read_bytes()
        blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        listing[file.name] = {"size": len(data), "blob_id": blob}
        if file.suffix == ".safetensors":
            blob = hashlib.sha256(data).hexdigest()
            listing[file.name] |= {"lfs_sha256": blob, "lfs_size": len(data)}
        (folder / "blobs" / blob).write_bytes(data)
        (folder / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{blob}")
    (folder / "refs" / "main").write_text(commit)
    (folder / "trees" / f"{commit}.json").write_text(json.dumps({"format_version": 1, "files": listing}))
    expect_released_replies(build_dir, "owner/model", expected["int4"], HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
