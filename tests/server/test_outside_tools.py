"""Other projects' tools, unchanged, against the server. scripts/release/server_tools.sh installs them."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from huggingface_hub import snapshot_download
from serving import CHAT, PATIENCE, STORY, join_chat, tool, user, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

# The first choice is the right one.
CLOZE = {
    "The capital of France is": ["Paris", "Rome", "a kind of cheese"],
    "Water freezes at zero degrees": ["Celsius", "Fahrenheit", "of separation"],
    "Question: What do bees make?\nAnswer:": ["Honey and wax.", "Milk and cheese.", "Steel."],
    "Seventeen times six is": ["102", "112", "96"],
    "She opened her umbrella because": ["it had begun to rain", "the soup was too salty", "of the piano"],
    "The third largest city of Sweden is": ["Malmö", "Stockholm", "Göteborg"],
    "def add(a, b):\n    return": ["a + b", "a - b", "None"],
    "The opposite of generous is": ["stingy", "kind", "tall"],
}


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


def run_lm_eval(folder, task, items, *model_flags):
    """Runs a task on local items, and gives its scores and what the model said about each item."""
    folder.mkdir()
    (folder / "items.json").write_text(json.dumps(items))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "items.json")}}}
    (folder / "local.yaml").write_text(json.dumps({"task": "local", "test_split": "test"} | data | task))
    command = ["lm_eval", *model_flags, "--include_path", folder, "--tasks", "local"]
    command += ["--output_path", folder / "out", "--log_samples"]
    offline = {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(command, cwd=folder, env=os.environ | offline, check=True, timeout=5 * PATIENCE)
    [report], [samples] = (folder.rglob(pattern) for pattern in ("results*.json", "samples*.jsonl"))
    answers = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
    return json.loads(report.read_text())["results"]["local"], answers


@needs("lm_eval")
def test_lm_eval_generation(shared_server, tmp_path):
    sums = [{"question": f"What is {a} plus {b}?", "answer": f"The answer is {a + b}."} for a in (2, 6) for b in (3, 9)]
    task = {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["Question:"]},
    }
    settings = f"model=any,base_url={shared_server('nemotron').url}{CHAT},num_concurrent=4"
    flags = ["--model", "local-chat-completions", "--model_args", settings, "--apply_chat_template"]
    scores, _ = run_lm_eval(tmp_path / "served", task, sums, *flags)
    assert scores["exact_match,none"] == 1


@needs("lm_eval")
def test_lm_eval_likelihoods_are_those_of_transformers(serve, tmp_path):
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    items = [{"text": text, "choices": choices, "label": 0} for text, choices in CLOZE.items()]
    task = {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    flags = [
        "--model",
        "hf",
        "--model_args",
        f"pretrained={model},dtype=float32",
        "--device",
        "cpu",
        "--batch_size",
        "8",
    ]
    expected_scores, expected = run_lm_eval(tmp_path / "transformers", task, items, *flags)
    with serve(model, "--device", "cpu") as server:
        flags = ["--model", "local-completions", "--model_args", f"model={model},base_url={server.url}/v1/completions"]
        scores, answers = run_lm_eval(tmp_path / "served", task, items, *flags, "--batch_size", "4")
    assert scores == expected_scores

    # Each answer is a choice's log-likelihood, and whether greedy decoding would have written it.
    pairs = list(zip(itertools.chain(*answers), itertools.chain(*expected), strict=True))
    assert [ours[1] for ours, _ in pairs] == [theirs[1] for _, theirs in pairs]
    largest = max(abs(float(ours[0]) - float(theirs[0])) for ours, theirs in pairs)
    print(f"{scores}; the largest difference in {len(pairs)} log-likelihoods is {largest:.2g}")
    assert largest < 1e-3  # Both compute in 32-bit floats, in a different order.
