"""Runs the `sh` and `python` blocks of each page, and finds its `output` blocks in what they print.

The commands run as they are written, but on free ports, with a small checkpoint under each name on the Hub, and with
benchmarks cut short. The tables below hold the only exceptions.
"""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from manual import PAGES, ROOT, blocks, commands
from mock_hub import REPOSITORY, MockHub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = {
    SMOLLM: "qwen3",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "qwen3",
    "Qwen/Qwen3-8B-FP8": "qwen3",
    "z-lab/Qwen3-8B-DFlash-b16": "qwen3-dflash",
}

# Commands that another check runs, by how they begin, with the file of that check and words that it must hold.
RUN_ELSEWHERE = {
    "make run": ("scripts/release/first_run.sh", "make run"),
    "cmake --install build": ("tests/embedding/test_installed.py", '"cmake", "--install"'),
    "make test": (".ci/run", "make test"),
    "vllm-router ": ("tests/server/test_outside_tools.py", '"--policy", "cache_aware"'),
    "pip install vllm-router==0.1.17": ("requirements/server-tools.txt", "vllm-router==0.1.17"),
    "lm_eval --model local-completions": ("tests/server/test_outside_tools.py", '"--model", "local-completions"'),
    "python bench/verify.py": ("tests/reference/test_verify.py", "verify.py"),
    "bench/plot.py": ("tests/bench/test_bench.py", "plot.py"),
}

# Commands that no test runs, by how they begin. They are reported as skipped.
NOT_RUN = {
    "bench/": "is a whole benchmark, which needs a quiet machine or a GPU, and its peers",
    "pip install -r requirements/bench.txt": "compiles a peer of the benchmarks",
    "make library": "would compile again what the tests have built",
    "docker ": "needs a container engine",
}

# `serve` returns once the server is up, and `bench` times as little as it can.
PROGRAM = """#!/bin/bash
case $1 in
serve)
  log=$(mktemp -p .)
  [[ $* == *--port* ]] || set -- "$@" --port {port}
  {program} "$@" --threads 1 >$log 2>&1 &
  until grep -q http:// $log; do kill -0 $! || {{ cat $log; exit 1; }}; sleep 0.05; done ;;
bench)
  [[ $* == *--shape* ]] && set -- "${{@/nemotron-8b/qwen3-0.6b}}" --layers 1
  exec {program} "$@" --context 32 --prefill 32 --repeats 1 --tokens 16 ;;
*) exec {program} "$@" ;;
esac
"""


def beginning(command, table):
    return next((start for start in table if command.startswith(start)), None)


def runnable(page):
    return [command for command in commands(page) if not beginning(command, RUN_ELSEWHERE | NOT_RUN)]


@pytest.fixture(scope="module")
def toy_cache(build_dir, models, tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    for name, toy in STAND_INS.items():
        with contextlib.closing(MockHub()) as hub:
            hub.push({file.name: file.read_bytes() for file in (models / toy).iterdir()})
            env = os.environ | {"HF_HUB_CACHE": str(cache), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
            command = (
                ["pull", REPOSITORY] if toy == "qwen3" else ["info", models / "qwen3", "--draft-model", REPOSITORY]
            )
            subprocess.run([build_dir / "stretto", *command], env=env, check=True, capture_output=True)
        (cache / f"models--{REPOSITORY.replace('/', '--')}").rename(cache / f"models--{name.replace('/', '--')}")
    return cache


def run_page(page, build_dir, cache, folder):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [listener.getsockname()[1] for listener in listeners]

    def on_free_ports(text):
        return re.sub(r"\b808([012])\b", lambda match: str(ports[int(match[1])]), text)

    program = folder / "build" / "stretto"
    program.parent.mkdir()
    program.write_text(PROGRAM.format(program=build_dir / "stretto", port=ports[0]))
    program.chmod(0o755)
    for name in ("examples", "tests"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "page.py").write_text(on_free_ports("\n".join(blocks(page, "python"))))
    script = on_free_ports("\n".join([*(command.removesuffix(" &") for command in runnable(page)), "python page.py"]))
    env = os.environ | {
        "PATH": os.pathsep.join([str(program.parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(build_dir / "python"),
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    env.pop("STRETTO_API_KEY", None)
    for tool in ("curl", "jq"):
        if re.search(rf"(?m)^\s*{tool} ", script) and not shutil.which(tool):
            pytest.skip(f"needs {tool}")

    # In a session of its own, so that its servers end with it.
    with open(folder / "printed", "w+") as printed:
        settings = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed, "start_new_session": True}
        with subprocess.Popen(["bash", "-euo", "pipefail", "-c", script], cwd=folder, env=env, **settings) as shell:
            try:
                status = shell.wait(600)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
    output = (folder / "printed").read_text(errors="replace")
    assert status == 0, output
    lines = iter(output.splitlines())
    assert all(line in lines for text in blocks(page, "output") for line in text.splitlines()), output
    return output


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page) or blocks(page, "python")])
def test_the_examples_run(page, build_dir, toy_cache, tmp_path):
    run_page(page, build_dir, toy_cache, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/cli.md", "docs/python-and-c.md", "docs/server.md"])
def test_the_examples_run_on_published_weights(page, build_dir, tmp_path):
    subprocess.run([build_dir / "stretto", "pull", SMOLLM], check=True, capture_output=True)
    run_page(page, build_dir, Path(snapshot_download(SMOLLM, allow_patterns="config.json")).parents[2], tmp_path)


@pytest.mark.parametrize("command", [text for page in PAGES for text in commands(page) if text not in runnable(page)])
def test_the_other_commands_are_accounted_for(command):
    if start := beginning(command, RUN_ELSEWHERE):
        file, words = RUN_ELSEWHERE[start]
        assert words in (ROOT / file).read_text()
        return
    program, *words = command.split()
    if program.startswith("bench/"):
        source = (ROOT / program).read_text() + (ROOT / "bench" / "harness.py").read_text()
        assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []
    pytest.skip(f"`{command.splitlines()[0]}` {NOT_RUN[beginning(command, NOT_RUN)]}")
