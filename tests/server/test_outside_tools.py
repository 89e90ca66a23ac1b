"""Other projects' tools, unchanged, against the server. scripts/release/server_tools.sh installs them."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import CHAT, PATIENCE, STORY, join_chat, tool, user, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@contextlib.contextmanager
def route(replicas):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, metrics_port = (str(free.getsockname()[1]) for free in (first, second))
    command = ["vllm-router", "--host", "127.0.0.1", "--port", port, "--policy", "cache_aware"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port, "--log-level", "warning"]
    with subprocess.Popen([*command, "--worker-urls", *(replica.url for replica in replicas)]) as router:

        def is_up():
            assert router.poll() is None
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                return True

        try:
            wait_for(is_up)
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
                yield client
        finally:
            router.kill()


@needs("vllm-router")
def test_service_outlives_a_replica(serve, models):
    def ask(client, index):
        stream = index % 2 == 1
        reply = client.chat.completions.create(
            model="any", messages=user(f"What is {index % 9 + 1} plus 2?"), stream=stream
        )
        chunks = [chunk.model_dump() for chunk in (reply if stream else [reply])]
        assert join_chat(chunks)["content"] == f"The answer is {index % 9 + 3}."

    model = models / "nemotron"
    with serve(model) as first, serve(model) as second, route([first, second]) as client, ThreadPoolExecutor(8) as pool:
        assert client.models.list().data
        options = {"generation_mode": "diffusion", "block_length": 8}
        reply = client.chat.completions.create(model="any", messages=user(STORY), extra_body=options)
        assert reply.stats["method"] == "diffusion"
        weather = {"messages": user("What is the weather in Lima?"), "tools": [tool("get_weather", "city")]}
        assert client.chat.completions.create(model="any", **weather).choices[0].finish_reason == "tool_calls"
        assert client.completions.create(model="any", prompt="One night", max_tokens=4).usage.completion_tokens == 4

        # Conversations that begin together are spread over the replicas, and each stays where its prefix is.
        def cached_tokens(letter, *later):
            reply = client.chat.completions.create(model="any", messages=[*user(letter * 200), *later], max_tokens=32)
            return reply.usage.prompt_tokens_details.cached_tokens

        letters = "ABCDEFGHIJKLMNOP"
        assert not any(pool.map(cached_tokens, letters))
        assert all(replica.metrics()["prompt_tokens_total"] > 200 for replica in (first, second))
        assert all(cached_tokens(letter, *user("Go on.")) > 150 for letter in letters)

        def serve_many():
            before = {replica: replica.metrics()["prompt_tokens_total"] for replica in alive}
            list(pool.map(lambda index: ask(client, index), range(40)))
            return max(alive, key=lambda replica: replica.metrics()["prompt_tokens_total"] - before[replica])

        alive = {first, second}
        busiest = serve_many()
        busiest.process.kill()
        busiest.process.wait()
        alive.remove(busiest)
        serve_many()


@needs("lm_eval")
def test_lm_eval(shared_server, tmp_path):
    sums = [{"question": f"What is {a} plus {b}?", "answer": f"The answer is {a + b}."} for a in (2, 6) for b in (3, 9)]
    (tmp_path / "sums.json").write_text(json.dumps(sums))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "test_split": "test",
        "output_type": "generate_until",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.json")}},
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["Question:"]},
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    settings = f"model=any,base_url={shared_server('nemotron').url}{CHAT},num_concurrent=4"
    command = ["lm_eval", "--model", "local-chat-completions", "--model_args", settings, "--apply_chat_template"]
    command += ["--include_path", tmp_path, "--tasks", "sums", "--output_path", tmp_path / "out"]
    offline = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True, timeout=5 * PATIENCE)
    [report] = (tmp_path / "out").rglob("results*.json")
    assert json.loads(report.read_text())["results"]["sums"]["exact_match,none"] == 1
