import json
import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def command(build_dir, models):
    """Makes the command line that runs a small checkpoint, given by name or by path."""

    def make(name, *flags, model="qwen3"):
        return [build_dir / "stretto", name, "--model", models / model, "--threads", "1", *map(str, flags)]

    return make


@pytest.fixture(scope="session")
def run():
    """Runs a command line to its end, and checks its exit status."""

    def call(line, stdin=b"", status=0, **settings):
        done = subprocess.run(line, input=stdin, capture_output=True, timeout=120, check=False, **settings)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, done.stderr
        return done

    return call


@pytest.fixture(scope="session")
def generate(command, run):
    """Gives the result of `generate --json`."""

    def call(*flags, model="qwen3", **settings):
        return json.loads(run(command("generate", "--json", *flags, model=model), **settings).stdout)

    return call


@pytest.fixture
def roomy(models, tmp_path):
    """Copies a checkpoint with a context so long that a reply of 100,000 tokens is sure to be interrupted first."""

    def copy(name):
        folder = shutil.copytree(models / name, tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        config.get("text_config", config)["max_position_embeddings"] = 1 << 17
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return copy


@pytest.fixture
def scripted(models, tmp_path):
    """Copies a checkpoint, and gives it with the flags that make it reply with the given distinct pieces."""

    def copy(name, *pieces):
        folder = shutil.copytree(models / name, tmp_path / name)
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        added = {token["content"]: token for token in tokenizer["added_tokens"]}
        bias = {}
        for place, piece in enumerate(pieces):
            token = added.get(piece) or added[f"<unused{place}>"]
            token.update(content=piece, special=False)
            bias[token["id"]] = 9000 - 1000 * place
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        # The penalty knocks each piece out once it has been written, which leaves the next in front.
        return folder, ("--logit-bias", json.dumps(bias), "--repetition-penalty", 100, "--max-tokens", len(pieces))

    return copy
