"""A running `stretto serve`, and what the server's tests share."""

import base64
import contextlib
import http.client
import io
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import openai
from PIL import Image

CHAT = "/v1/chat/completions"
STORY = "Tell a long story about Hana the whale in Αθήνα."
PATIENCE = 120  # Seconds. Only a failing test waits this long.

# The small checkpoint of each family, and its drafter if that is a checkpoint of its own.
FAMILIES = {
    "nemotron": None,
    "qwen3": "qwen3-dflash",
    "qwen3.5": None,
    "gemma4": "gemma4-assistant",
    "diffusion-gemma": None,
}


def drafter_flags(models, family):
    return ["--draft-model", models / FAMILIES[family]] if FAMILIES[family] else []


def user(content):
    return [{"role": "user", "content": content}]


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string", "description": argument}}}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def png(colour, size=(96, 96)):
    """In base64."""
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def picture(colour, size=(96, 96)):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + png(colour, size), "detail": "auto"}}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def with_long_context(source, folder):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 1 << 17
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def events(response):
    """The chunks of a stream, which must end properly."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])
    raise AssertionError("the stream was cut off")


def named_events(text):
    """The events of a stream in which each is named after its type."""
    found = [(name, json.loads(data)) for name, data in re.findall(r"^event: (.*)\ndata: (.*)\n\n", text, re.MULTILINE)]
    assert [name for name, _ in found] == [event["type"] for _, event in found]
    assert len(found) == text.count("\ndata: ")
    return [event for _, event in found]


def join_chat(chunks, index=0):
    """Adds up the pieces of one choice."""
    whole = {"content": "", "reasoning_content": "", "calls": [], "logprobs": [], "finish_reason": None}
    for choice in (choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index):
        assert whole["finish_reason"] is None
        message = choice.get("delta", choice.get("message"))
        whole["content"] += message.get("content") or ""
        whole["reasoning_content"] += message.get("reasoning_content") or ""
        calls = [call["function"] for call in message.get("tool_calls") or []]
        whole["calls"] += [(call["name"], json.loads(call["arguments"])) for call in calls]
        whole["logprobs"] += (choice["logprobs"] or {}).get("content") or []
        whole["finish_reason"] = choice["finish_reason"]
    return whole


class Server:
    def __init__(self, build_dir, model, *flags, env=None, launcher=()):
        self.expects_failures = False
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        command = [build_dir / "stretto", "serve", "--model", model, "--port", "0", "--threads", "1", *map(str, flags)]
        inherited = {name: value for name, value in os.environ.items() if name != "STRETTO_API_KEY"}
        with open(self.log.name, "a") as log:
            self.process = subprocess.Popen([*launcher, *command], stderr=log, env=inherited | (env or {}))
        self.port = int(wait_for(self._announced_port)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def _announced_port(self):
        assert self.process.poll() is None, self.output()
        return re.search(r"at http://\S+:(\d+)\n", self.output())

    def output(self):
        self.log.seek(0)
        return self.log.read()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.log:
            killed = self.process.poll() == -9
            self.process.terminate()
            try:
                status = self.process.wait(5 if failure else PATIENCE)
            except subprocess.TimeoutExpired:
                self.process.kill()
                status = self.process.wait()
            assert failure or killed or status == 0, self.output()
            assert self.expects_failures or "A request failed" not in self.output()

    def client(self, api_key="unused"):
        """The official client, made to check every reply against its own types."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=PATIENCE,
            _strict_response_validation=True,
        )

    @contextlib.contextmanager
    def send(self, path, body=None, headers=None, method=None):
        """Gives the connection, without waiting for the response."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            yield connection

    def fetch(self, *request, **settings):
        with self.send(*request, **settings) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        if response.text and response.headers["Content-Type"] == "application/json":
            response.json = json.loads(response.text)
        return response

    def post(self, path, **body):
        response = self.fetch(path, body)
        assert response.status == 200, response.text
        return response.json

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def memory_kb(self, name="VmRSS"):
        return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def metrics(self):
        lines = [line.rsplit(" ", 1) for line in self.fetch("/metrics").text.splitlines() if not line.startswith("#")]
        return {name.removeprefix("stretto_"): float(value) for name, value in lines}

    def wait_for_load(self, running, waiting=0):
        def reached():
            metrics = self.metrics()
            return (metrics["requests_running"], metrics["requests_waiting"]) == (running, waiting) and metrics

        return wait_for(reached)
