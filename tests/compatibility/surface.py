#!/usr/bin/env python3
"""Collects the names that a build offers. Run on a release's build folder, it adds them to released.json.

surface.py BUILD_FOLDER
"""

import json
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODELS = HERE.parent / "data" / "models"
RECORD = HERE / "released.json"
COMMANDS = ["generate", "chat", "batch", "serve", "bench", "info", "quantize", "options"]

HELLO = {"messages": [{"role": "user", "content": "Count from 3 to 9."}], "max_tokens": 12}
SCHEMA = {"response_format": {"type": "json_object"}}
REQUESTS = {
    "plain": ("qwen3", HELLO | {"draft_kind": "none", "id": 1, "top_logprobs": 1}),
    "self": ("nemotron", HELLO),
    "masked": ("nemotron", HELLO | SCHEMA | {"generation_mode": "diffusion", "sampler": "bound"}),
    "canvas": ("diffusion-gemma", HELLO | SCHEMA | {"max_denoising_steps": 2}),
    "turbo": ("diffusion-gemma", HELLO | {"max_denoising_steps": 2, "diffusion_turbo": True}),
}


def output(*line, stdin=None):
    return subprocess.run([*map(str, line)], input=stdin, capture_output=True, text=True, check=True).stdout


def paths(value, prefix=""):
    """Each field of a JSON value with its type, as `stats.passes: number`. A list stands for all its items."""
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in paths(item, f"{prefix}.{key}".lstrip("."))}
    if isinstance(value, list):
        return {prefix + "[]"} | {path for item in value for path in paths(item, prefix + "[]")}
    kind = {bool: "boolean", int: "number", float: "number", str: "string"}.get(type(value))
    return {prefix} | ({f"{prefix}: {kind}"} if kind else set())


def flags(build):
    found = {}
    for command in COMMANDS:
        entries = re.findall(r"(?m)^ {1,12}(-.*?)(?: {2,}\w|$)", output(build / "stretto", command, "--help"))
        found[command] = {flag for entry in entries for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", entry)}
    return found


def results(build):
    found = {"info": paths(json.loads(output(build / "stretto", "info", MODELS / "qwen3", "--json")))}
    for name, (model, request) in REQUESTS.items():
        line = output(build / "stretto", "batch", "-m", MODELS / model, "--threads", 1, "-", stdin=json.dumps(request))
        found[name] = paths(json.loads(line))
    return found


def routes(build):
    import urllib.request

    from serving import Server

    with Server(build, MODELS / "qwen3") as server:

        def call(path, body=None):
            data = body and json.dumps(body).encode()
            request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"})
            try:
                with urllib.request.urlopen(request, timeout=120) as response:
                    return response.read().decode()
            except urllib.error.HTTPError as error:
                return error.read().decode()

        def fields(path, body=None):
            text = call(path, body)
            events = re.findall(r"(?m)^data: (\{.*)$", text)
            return paths([json.loads(event) for event in events] if events else json.loads(text))

        chat = HELLO | {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}
        text = {"prompt": "Count", "max_tokens": 4, "return_token_ids": True}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        found = {
            "chat": fields("/v1/chat/completions", chat | {"n": 2}),
            "chat stream": fields("/v1/chat/completions", chat | streamed),
            "text": fields("/v1/completions", text | {"logprobs": 0}),
            "text stream": fields("/v1/completions", text | streamed),
            "error": fields("/v1/chat/completions", HELLO | {"temperature": -1}),
            "/v1/models": fields("/v1/models"),
            "/v1/models/qwen3": fields("/v1/models/qwen3"),
            "/tokenize": fields("/tokenize", {"prompt": "Count"}),
            "/detokenize": fields("/detokenize", {"tokens": [300]}),
            "/health": fields("/health"),
            "/": set(re.findall(r"<html", call("/"))),
            "/metrics": set(re.findall(r"(?m)^# TYPE (.*)$", call("/metrics"))),
        }
    # The alternatives of a text completion are keyed by their own text.
    return {
        name: {path for path in names if "top_logprobs[]." not in path or "chat" in name}
        for name, names in found.items()
    }


def main():
    sys.path.insert(0, str(HERE.parent / "server"))
    build = Path(sys.argv[1]).resolve()
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for collect in (flags, results, routes):
        part = record.setdefault(collect.__name__, {})
        for name, names in collect(build).items():
            part[name] = sorted(names | set(part.get(name, [])))
    RECORD.write_text(json.dumps(record, indent=0, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
