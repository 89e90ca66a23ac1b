"""Fetching checkpoints, against a mock of the Hub."""

import json
import os
import random
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mock_hub import REPOSITORY, MockHub, etag

WEIGHTS = "model.safetensors"
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"",
    "linear_spec_lora/adapter_config.json": b"{}",
    "linear_spec_lora/adapter_model.safetensors": b"lora",
    WEIGHTS: random.Random(0).randbytes(2_000_000),
}
FILES = NEEDED | dict.fromkeys(["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.bin"], b"no")
TOKEN = "hf_secret"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if not path.is_dir()}


class User:
    """Runs the driver in an environment of its own."""

    def __init__(self, driver, home, hub):
        self.driver, self.home = driver, home
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}
        self.store = home / ".cache/huggingface/hub/models--owner--model"

    def start(self, *options, model=REPOSITORY, popen=None, **environment):
        return subprocess.Popen(
            [self.driver, "fetch", model, *options],
            env=self.environment | environment,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **(popen or {}),
        )

    def finish(self, process):
        output, self.log = process.communicate(timeout=60)
        assert process.returncode == 0, self.log
        folder, self.name, weight_bytes = output.splitlines()
        self.weight_bytes = int(weight_bytes)
        return Path(folder)

    def fetch(self, *options, **settings):
        return self.finish(self.start(*options, **settings))

    def error(self, *options, **settings):
        process = self.start(*options, **settings)
        _, log = process.communicate(timeout=60)
        [line] = [line for line in log.splitlines() if not line.startswith("progress ")]
        assert process.returncode == 1
        return line

    def has_weights(self):
        return (self.store / "blobs" / etag(WEIGHTS, FILES[WEIGHTS])).exists()


@pytest.fixture
def hub():
    hub = MockHub()
    hub.push(FILES)
    yield hub
    hub.close()


@pytest.fixture
def user(build_dir, tmp_path, hub):
    return User((build_dir / "tests/checkpoint_driver").resolve(), tmp_path, hub)


def test_fetches_only_what_is_needed_into_the_standard_layout(hub, user):
    folder = user.fetch()
    assert folder == user.store / "snapshots" / hub.refs["main"]
    assert contents(folder) == NEEDED
    assert (user.name, user.weight_bytes) == (REPOSITORY, 2_000_000)
    assert (user.store / "refs/main").read_text() == hub.refs["main"]
    for path, data in NEEDED.items():
        assert os.readlink(folder / path) == "../" * (2 + path.count("/")) + "blobs/" + etag(path, data)
    done = [int(line.split()[2]) for line in user.log.splitlines() if line.split()[1] == WEIGHTS]
    assert done == sorted(done) and len(set(done)) > 2 and done.count(2_000_000) == 1


def test_a_cached_model_starts_without_a_request_and_is_updated_after_a_day(hub, user):
    first = user.fetch()
    newer = hub.push(FILES | {"config.json": b"{ }"})
    hub.requests.clear()
    assert user.fetch() == user.fetch(HF_HUB_OFFLINE="true") == user.fetch(f"revision={first.name}") == first
    assert not hub.requests
    os.utime(user.store / "refs/main", (0, 0))
    assert user.fetch().name == newer
    assert not hub.downloads()


def test_the_cached_version_survives_an_unfinished_update_and_a_missing_hub(hub, user):
    first = user.fetch()
    hub.push(FILES | {WEIGHTS: FILES[WEIGHTS][::-1]})
    assert user.fetch("revision=main", "weights=no") != first
    assert user.error("revision=main", "cancel_after=1000") == "error: cancelled"
    hub.faults["api"].append(lambda handler: handler.reply(503))
    assert user.fetch("revision=main") == first
    hub.close()
    assert user.fetch("revision=main") == first
    assert "the Hub cannot be reached" in user.error(model="owner/other")


def test_without_weights(hub, user):
    assert set(contents(user.fetch("weights=no"))) == {path for path in NEEDED if not path.endswith(".safetensors")}
    assert user.weight_bytes == 2_000_000
    user.fetch("weights=no", HF_HUB_OFFLINE="1")
    assert user.weight_bytes == 2_000_000
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    assert contents(user.fetch()) == NEEDED


def test_shards_come_from_the_index_and_pickles_are_the_last_resort(hub, user):
    def sharded(*names):
        index = json.dumps({"weight_map": {str(i): name for i, name in enumerate(names)}}).encode()
        return {
            "config.json": b"{}",
            "model.safetensors.index.json": index,
            "a.safetensors": b"a",
            "b.safetensors": b"b",
        }

    hub.push(sharded("a.safetensors", "b.safetensors") | {"consolidated.safetensors": b"no"}, "sharded")
    hub.push(sharded("a.safetensors", "c.safetensors"), "missing")
    hub.push(sharded("../../a.safetensors"), "outside")
    hub.push({"config.json": b"{}", "pytorch_model.bin": b"p"}, "refs/pr/1")
    hub.push({"config.json": b"{}", "pytorch_model.bin": b"p", "adapter_model.safetensors": b"a"}, "adapted")
    assert contents(user.fetch("revision=sharded")) == sharded("a.safetensors", "b.safetensors")
    assert "c.safetensors is missing" in user.error("revision=missing")
    assert "not a file inside its folder" in user.error("revision=outside")
    assert (user.fetch("revision=refs/pr/1") / "pytorch_model.bin").read_bytes() == b"p"
    assert set(contents(user.fetch("revision=adapted"))) == {"config.json", "pytorch_model.bin"}


def test_an_adapter(hub, user):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a"}
    assert "is not an adapter" in user.error("adapter=yes")
    hub.push(adapter | {"checkpoint-5/adapter_model.safetensors": b"old"}, "lora")
    assert set(contents(user.fetch("revision=lora"))) == {"adapter_config.json"}
    assert contents(user.fetch("revision=lora", "adapter=yes")) == adapter
    assert contents(user.fetch("revision=lora", "adapter=yes", HF_HUB_OFFLINE="1")) == adapter


@pytest.mark.parametrize(
    "address",
    [
        "https://huggingface.co/owner/model/tree/refs%2Fpr%2F3/runs/step%205",
        "huggingface.co/owner/model/tree/refs/pr/3/runs/step%205/",
        "https://hf.co/owner/model/blob/refs%2Fpr%2F3/runs/step%205/config.json",
        "hf://owner/model@refs/pr/3/runs/step 5",
        "hf://models/owner/model@refs%2Fpr%2F3/runs/step 5/model.safetensors",
    ],
)
def test_the_address_of_a_folder_gives_that_folder(hub, user, address):
    inner = {"config.json": b"{ }", WEIGHTS: b"inner"}
    commit = hub.push(FILES | {f"runs/step 5/{path}": data for path, data in inner.items()}, "refs/pr/3")
    folder = user.fetch(model=address)
    assert (folder, contents(folder)) == (user.store / "snapshots" / commit / "runs/step 5", inner)
    assert (user.name, user.weight_bytes) == ("owner/model/runs/step 5", 5)
    assert not user.has_weights()
    assert user.fetch(model=address, HF_HUB_OFFLINE="1") == folder


def test_addresses_of_folders_that_hold_no_model(user):
    assert "owner/model has no folder nowhere" in user.error(model="hf://owner/model/nowhere")
    assert "owner/model/onnx has no config.json" in user.error(model="hf.co/owner/model/tree/main/onnx")
    assert "leaves its repository" in user.error(model="hf.co/owner/model/tree/main/%2E%2E/x")


def test_a_stale_login_does_not_block_a_public_model(hub, user):
    hub.stale_token = TOKEN
    assert contents(user.fetch(HF_TOKEN=TOKEN)) == NEEDED
    assert user.log.count("refused the token") == 1
    assert sum(request.authorization is not None for request in hub.requests) == 1
    assert "refused the token" in user.error(model="owner/private", HF_TOKEN=TOKEN)


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HOME", "hub"), ("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_cache_variables(user, variable, below):
    assert user.fetch("weights=no", **{variable: "~/é dir"}).parents[2] == user.home / "é dir" / below


def test_variables_within_variables(user):
    folder = user.fetch("weights=no", HF_HUB_CACHE="$HOME/${DISK}x/$UNSET/${DISK", DISK="big")
    assert folder.parents[2] == user.home / "bigx/$UNSET/${DISK"


def test_a_copy_that_lacks_a_small_file_works_without_the_hub(hub, user):
    folder = user.fetch()
    (folder / "linear_spec_lora/adapter_config.json").resolve().unlink()
    gone = MockHub()
    gone.close()
    assert user.fetch(HF_ENDPOINT=gone.url) == folder


def test_waits_for_a_used_up_quota(hub, user):
    hub.faults["api"].append(lambda handler: handler.reply(429, headers={"RateLimit": '"api";r=0;t=200'}))
    with user.start() as process:
        # Its own first pause is over after five reports.
        assert [process.stderr.readline() for _ in range(20)] == [f"progress {REPOSITORY} 0 1\n"] * 20
        process.kill()
    assert len(hub.requests) == 1


def test_a_file_system_without_locks(user, tmp_path):
    source = "#include <errno.h>\nint flock(int file, int how) { errno = ENOSYS; return -1; }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "no_locks.so"], input=source.encode(), check=True
    )
    assert contents(user.fetch(LD_PRELOAD=str(tmp_path / "no_locks.so"))) == NEEDED


def test_names_as_people_type_them(hub, user):
    tagged = hub.push(FILES | {"config.json": b"{ }"}, "refs/pr/2")
    for name in ["owner/model/", "hf://owner/model", "hf.co/owner/model", f"{hub.url}/owner/model", "owner/old-name"]:
        assert user.fetch("weights=no", model=name).name == hub.refs["main"]
    page = "https://huggingface.co/owner/model/blob/refs%2Fpr%2F2/config.json?x=1"
    assert user.fetch("weights=no", model=page).name == tagged
    assert "names the revision" in user.error("revision=main", model=page)

    (user.home / "my model").mkdir()
    (user.home / "my model" / WEIGHTS).write_bytes(b"12345")
    assert user.fetch(model="~/my model/") == user.home / "my model"
    assert (user.name, user.weight_bytes) == ("my model", 5)
    assert "has revisions" in user.error("revision=main", model="my model")
    assert "is a file" in user.error(model=f"my model/{WEIGHTS}")
    hub.requests.clear()
    for name in ["./modle", "~/modle", "/modle", "a/b/c", "my modle", "../owner/model", "a--b/c"]:
        assert "there is no folder" in user.error(model=name)
    assert "GGUF" in user.error(model="owner/model.gguf")
    assert "not a valid revision" in user.error("revision=../../x")
    assert not hub.requests
    assert "neither a folder here nor a model on the Hub" in user.error(model="models/modle")
    assert "has no revision v9" in user.error("revision=v9")


@pytest.mark.parametrize("in_file", [False, True])
def test_the_token_goes_to_the_hub_only(hub, user, in_file):
    hub.gate_token = TOKEN
    assert "is gated" in user.error()
    if in_file:
        (user.home / ".cache/huggingface/token").write_text(TOKEN + "\r\n")
    hub.requests.clear()
    user.fetch(**({} if in_file else {"HF_TOKEN": TOKEN}))
    assert {(r.at_hub, r.authorization) for r in hub.requests} == {(True, f"Bearer {TOKEN}"), (False, None)}
    assert TOKEN not in user.log


def test_a_token_cannot_add_headers(hub, user):
    assert TOKEN not in user.error(HF_TOKEN=f"{TOKEN}\r\nX-More: 1")
    assert not hub.requests


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY"])
def test_proxy(hub, user, variable):
    gone = MockHub()
    gone.close()
    user.fetch("weights=no", HF_ENDPOINT=gone.url, **{variable: hub.url})
    assert "cannot be reached" in user.error(HF_ENDPOINT=gone.url, no_proxy="127.0.0.1", **{variable: hub.url})


def cut_after(count):
    return lambda handler, data: handler.reply(200, data, sent=count)


def stall(handler, data):
    handler.reply(200, data, sent=0)
    handler.rfile.read(1)


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        ([cut_after(700_000)], [None, "bytes=700000-"]),
        ([cut_after(700_000), lambda handler, data: handler.reply(200, data)], [None, "bytes=700000-"]),
        ([lambda handler, _: handler.reply(429, b"busy", {"Retry-After": 0})], [None, None]),
        ([lambda handler, data: handler.reply(200, data[::-1])], [None, None]),
        ([stall], [None, None]),
    ],
    ids=["dropped", "ranges ignored", "rate limit", "damaged once", "stalled"],
)
def test_recovers(hub, user, faults, ranges):
    hub.faults["api"].append(lambda handler: handler.reply(502))
    hub.faults[WEIGHTS] += faults
    assert contents(user.fetch(HF_HUB_DOWNLOAD_TIMEOUT="1")) == NEEDED
    assert [request.range for request in hub.downloads() if request.path.endswith("/" + WEIGHTS)] == ranges


@pytest.mark.parametrize(
    ("path", "fault", "message"),
    [
        (WEIGHTS, lambda handler, data: handler.reply(200, data[::-1]), "checksum"),
        ("config.json", lambda handler, data: handler.reply(200, data[::-1]), "checksum"),
        (WEIGHTS, lambda handler, data: handler.reply(200, data + b"more"), "longer than"),
        (WEIGHTS, lambda handler, _: handler.reply(403, headers={"X-Error-Message": "No\x1b[2J"}), "403 (No?[2J)"),
        (WEIGHTS, lambda handler, _: handler.reply(302, headers={"Location": handler.path}), "too many redirects"),
        (WEIGHTS, lambda handler, _: handler.reply(302, headers={"Location": f"file://{__file__}"}), "not HTTPS"),
    ],
)
def test_gives_up(hub, user, path, fault, message):
    hub.faults[path] += [fault] * 30
    assert message in user.error()
    assert not (user.store / "blobs" / etag(path, FILES[path])).exists()
    hub.faults.clear()
    assert contents(user.fetch()) == NEEDED


@pytest.mark.parametrize("stop", ["cancel", "full disk"])
def test_an_unfinished_download_is_resumed(hub, user, stop):
    if stop == "cancel":
        assert user.error("cancel_after=100000") == "error: cancelled"
    else:
        # Python ignores SIGXFSZ, and the child keeps that, so its write fails as on a full disk.
        limit = (500_000, 500_000)
        popen = {"restore_signals": False, "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)}
        assert "cannot write" in user.error(popen=popen)
    assert not user.has_weights()
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    assert contents(user.fetch()) == NEEDED
    assert hub.downloads()[-1].range is not None


def test_bad_bytes_left_by_an_earlier_run_are_dropped(user):
    (user.store / "blobs").mkdir(parents=True)
    (user.store / "blobs" / f"{etag(WEIGHTS, FILES[WEIGHTS])}.incomplete").write_bytes(b"junk")
    assert contents(user.fetch()) == NEEDED


def test_a_second_process_waits_and_takes_over_from_one_that_is_killed(hub, user):
    halfway = threading.Event()

    def send_half(handler, data):
        handler.reply(200, data, sent=1_000_000)
        halfway.set()
        handler.rfile.read(1)

    hub.faults[WEIGHTS].append(send_half)
    with user.start() as first:
        assert halfway.wait(30)
        others = [user.start() for _ in range(2)]
        for other in others:
            assert f"progress {WEIGHTS} 1000000 2000000\n" in other.stderr
        first.kill()
    assert [contents(user.finish(other)) for other in others] == [NEEDED] * 2
    assert [r.range for r in hub.downloads() if r.path.endswith("/" + WEIGHTS)] == [None, "bytes=1000000-"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lfs": {"oid": "../../../x"}}, "bad hash"),
        ({"lfs": {"oid": "*" * 64}}, "is gated"),
        ({"size": 2**60}, "not enough disk space"),
        ({"size": "big"}, "unknown form"),
    ],
)
def test_bad_listings(hub, user, change, message):
    hub.edit_listing = lambda entries: [entry | change if entry["path"] == WEIGHTS else entry for entry in entries]
    assert message in user.error()


def test_names_from_the_server_cannot_leave_the_cache(hub, user):
    hub.push(NEEDED | {"additional_chat_templates/../../../../../x.jinja": b"x", "../x.safetensors": b"x"})
    assert contents(user.fetch()) == NEEDED
    assert not list(user.home.rglob("x.*"))
    hub.faults["api"].append(lambda handler: handler.reply(200, b'{"sha": "../.."}'))
    assert "names no commit" in user.error("revision=other")


def test_shares_its_cache_with_huggingface_hub(hub, user):
    def run(call, **environment):
        code = f"from huggingface_hub import *; print({call})"
        settings = user.environment | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"} | environment
        return subprocess.check_output([sys.executable, "-c", code], env=settings, text=True).strip()

    snapshot = f"snapshot_download({REPOSITORY!r}, allow_patterns={list(NEEDED)})"
    ours = user.fetch()
    assert run(f"{snapshot}, scan_cache_dir().warnings", HF_HUB_OFFLINE="1") == f"{ours} []"

    theirs = run(snapshot, HF_HOME=str(user.home / "theirs"))
    hub.requests.clear()
    assert str(user.fetch(HF_HOME="~/theirs")) == theirs
    assert not hub.requests


@pytest.mark.slow
def test_the_real_hub(build_dir, tmp_path):
    from huggingface_hub import hf_hub_download

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [build_dir / "tests/checkpoint_driver", "fetch", model]
    output = subprocess.check_output(command, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}, text=True)
    weights = Path(output.splitlines()[0]) / WEIGHTS
    assert hf_hub_download(model, WEIGHTS, cache_dir=tmp_path, local_files_only=True) == str(weights)
    assert weights.stat().st_size == int(output.splitlines()[2]) > 200_000_000
