#!/usr/bin/env python3
"""Speculative decoding on published weights: SmolLM2-1.7B-Instruct in 8 bits with the 135M drafting, on the CPU.

    greedy, sampled   Stretto's plain and drafted tokens per second, and whether their bits are equal
    llama.cpp         the same pair in Q8_0 through llama-server, plain and at each of --draft-lengths
    transformers      its assisted generation in BF16, with its default settings
    free              passes that a prediction saves on an edit, and that earlier replies save on a repeated task

Every rate is of the tokens after the first. Results are kept by prompt, so --prompts can split a run into parts. The
peers need the packages gguf, torch and transformers.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness import Cell, Results, make_parser, table

TARGET, DRAFTER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.7

# Chat, code, maths and prose in turn. None asks for a copy.
PROMPTS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "A shop sells pens at 3 for $2. What do 18 pens cost? Think step by step.",
    "Write a short story about a lighthouse keeper.",
    "What should I consider before adopting a dog?",
    "Write a JavaScript function that checks whether a string is a palindrome.",
    "Solve 3x + 7 = 25, and explain each step.",
    "Write a poem about autumn in the city.",
    "How does a vaccine train the immune system?",
    "Write a SQL query for the five customers who spent the most last year, and explain it.",
    "A train covers 150 km in 2.5 hours. How long does it need for 390 km? Show your work.",
    "Write an email that asks a landlord to repair a broken heater.",
    "Give me some tips for a first job interview.",
    "Implement binary search in C.",
    "What is the derivative of x^3 sin(x)? Explain the rule that you use.",
    "Describe a busy market on a summer morning.",
    "What were the main causes of the French Revolution?",
    "Write a bash script that counts the lines of every text file in a folder.",
    "What is the probability of a sum of 7 with two dice? Explain.",
    "Write the opening paragraph of a mystery novel.",
]

Rates = dict[str, dict[int, float]]  # By configuration, and then by prompt.


def chat(prompt: str, **options: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "seed": 1, **options}


def int8_copy(arguments: argparse.Namespace, name: str) -> Path:
    folder: Path = arguments.files / f"{name.split('/')[1]}-int8"
    if not folder.exists():
        command = [arguments.build / "stretto", "quantize", "--model", name, "--quantize", "int8", "--output", folder]
        subprocess.run(command, check=True)
    return folder


def run_stretto(arguments: argparse.Namespace, requests: Sequence[object], *flags: str | Path) -> list[Any]:
    command = [arguments.build / "stretto", "batch", "--model", int8_copy(arguments, TARGET), "--device", "cpu"]
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.check_output(
        [*command, "--threads", str(arguments.threads), *flags, "-"], input=lines, text=True
    )
    return [json.loads(line) for line in output.splitlines()]


def time_stretto(arguments: argparse.Namespace, temperature: float) -> Rates:
    """Plain and drafted requests take turns. Without the prefix cache, none drafts from an earlier reply."""
    requests = [
        chat(PROMPTS[index], temperature=temperature, logprobs=True, max_tokens=arguments.tokens, **way)
        for index in arguments.prompts
        for way in ({"draft_kind": "none"}, {})
    ]
    flags = ("--draft-model", int8_copy(arguments, DRAFTER), "--parallel", "1", "--no-prefix-cache")
    results = run_stretto(arguments, requests, *flags)
    label = f"Stretto, temperature {temperature}"
    rates: Rates = {f"{label}: plain": {}, f"{label}: drafted": {}}
    for index, plain, drafted in zip(arguments.prompts, results[::2], results[1::2], strict=True):
        if any(drafted[key] != plain[key] for key in ("token_ids", "logprobs")):
            raise SystemExit(f"drafting changed the reply to: {PROMPTS[index]}")
        rates[f"{label}: plain"][index] = plain["stats"]["generation_tps"]
        rates[f"{label}: drafted"][index] = drafted["stats"]["generation_tps"]
    return rates


def q8_0_file(arguments: argparse.Namespace, name: str) -> Path:
    path: Path = arguments.files / f"{name.split('/')[1]}-Q8_0.gguf"
    if not path.exists():
        from gguf_files import write_smollm
        from huggingface_hub import snapshot_download

        source = path.with_suffix(".bf16")
        write_smollm(
            Path(snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])), source
        )
        subprocess.run([arguments.llama / "llama-quantize", source, path, "Q8_0"], check=True, capture_output=True)
        source.unlink()
    return path


@contextlib.contextmanager
def llama_server(arguments: argparse.Namespace, *flags: object) -> Iterator[Callable[[object], Any]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = (
        "--model",
        q8_0_file(arguments, TARGET),
        "--port",
        port,
        "--threads",
        arguments.threads,
        "--ctx-size",
        1024,
    )
    command = [
        str(word) for word in (arguments.llama / "llama-server", *common, "--parallel", 1, "--device", "none", *flags)
    ]

    def post(body: object) -> Any:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
            return json.load(response)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    post({"prompt": "Hi", "n_predict": 1})
                    break
                time.sleep(0.2)
            yield post
        finally:
            server.terminate()


def templated(prompt: str) -> str:
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


def time_llama(arguments: argparse.Namespace) -> Rates:
    rates: Rates = {}
    for setting in arguments.draft_lengths:
        length, _, confidence = setting.partition("@")
        drafting = ["--spec-type", "draft-simple", "--model-draft", str(q8_0_file(arguments, DRAFTER))]
        drafting += ["--device-draft", "none", "--spec-draft-n-max", length, "--spec-draft-p-min", confidence or "0"]
        options = {"n_predict": arguments.tokens if int(length) else arguments.peer_plain_tokens, "temperature": 0}
        with llama_server(arguments, *(drafting if int(length) else ())) as post:
            timings = {i: post({"prompt": templated(PROMPTS[i]), **options})["timings"] for i in arguments.prompts}
        name = f"llama.cpp: up to {setting} drafts" if int(length) else "llama.cpp: plain"
        rates[name] = {i: 1e3 * (each["predicted_n"] - 1) / each["predicted_ms"] for i, each in timings.items()}
    return rates


def time_transformers(arguments: argparse.Namespace) -> Rates:
    import torch
    import transformers

    torch.set_num_threads(arguments.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    target, drafter = (
        transformers.AutoModelForCausalLM.from_pretrained(n, dtype=torch.bfloat16) for n in (TARGET, DRAFTER)
    )

    def rate(index: int, **options: object) -> float:
        """From the end of the first round on, which holds the prefill."""
        arrivals: list[tuple[float, int]] = []
        streamer = argparse.Namespace(put=lambda ids: arrivals.append((time.perf_counter(), ids.numel())), end=list)
        inputs = tokenizer(templated(PROMPTS[index]), return_tensors="pt")
        target.generate(**inputs, do_sample=False, streamer=streamer, **options)
        return sum(count for _, count in arrivals[2:]) / (arrivals[-1][0] - arrivals[1][0])

    return {
        "transformers: plain": {i: rate(i, max_new_tokens=arguments.peer_plain_tokens) for i in arguments.prompts},
        "transformers: assisted": {
            i: rate(i, max_new_tokens=arguments.tokens, assistant_model=drafter) for i in arguments.prompts
        },
    }


def count_free_passes(arguments: argparse.Namespace) -> list[list[Cell]]:
    """Plain decoding takes a pass for each token."""
    units = ("meters", "feet", "miles", "inches", "yards")
    pairs = [(a, b) for a in units for b in units if a != b]
    source = "".join(
        f'def {a}_to_{b}(value):\n    """Convert {a} to {b}."""\n    return value * {2 + 7 * i % 19}.{i}\n\n\n'
        for i, (a, b) in enumerate(pairs)
    )
    # The prediction is a stale version of the file that the model writes out, with a line changed, added and removed.
    lines = source.splitlines(keepends=True)
    stale = [
        *lines[:17],
        "    return round(value * 4)\n",
        *lines[18:41],
        *lines[42:77],
        "    print(value)\n",
        *lines[77:],
    ]
    ask = f"Write this file out again, exactly and completely.\n\n```python\n{source}```"
    edit = chat(ask, max_tokens=1200, draft_kind="none", prediction="".join(stale))

    task = "Write a JSON tool call to open_ticket with a title, a priority and a one-sentence description for: {}"
    faults = ("the printer is offline", "the VPN is slow", "the disk is full", "the wifi is down", "email is delayed")
    tasks = [chat(task.format(fault), max_tokens=64) for fault in faults]

    def row(name: str, results: list[Any]) -> list[Cell]:
        tokens = sum(result["stats"]["generation_tokens"] for result in results)
        return [
            name,
            tokens,
            round(sum(r["stats"]["generation_tokens"] / r["stats"]["tokens_per_pass"] for r in results)),
        ]

    edited, *stored = run_stretto(arguments, [edit, *tasks], "--parallel", "1")
    alone = run_stretto(arguments, tasks[1:], "--parallel", "1", "--no-prefix-cache")
    return [
        row("A file of 100 lines with three edits, as `prediction`", [edited]),
        row("Four more tool calls, with lookup in each request", alone),
        row("The same, with lookup in earlier replies too", stored[1:]),
    ]


def tables(results: Results) -> str:
    rows: list[list[Cell]] = []
    for name, rates in results["rates"].items():
        plain = results["rates"].get(name.split(":")[0] + ": plain", {})
        gains = [rate / plain[index] for index, rate in rates.items() if index in plain]
        summary = [statistics.geometric_mean(gains), min(gains)] if gains else [None, None]
        rows.append([name, len(rates), statistics.geometric_mean(rates.values()), *summary])
    headings = ["Engine", "Prompts", "Tokens/s", "Times plain", "On its worst prompt"]
    return table("Geometric means", headings, rows) + table(
        "Free drafts", ["Task", "Tokens", "Passes"], results["free"]
    )


def main() -> None:
    timings: dict[str, Callable[[argparse.Namespace], Rates]] = {
        "greedy": partial(time_stretto, temperature=0),
        "sampled": partial(time_stretto, temperature=TEMPERATURE),
        "llama.cpp": time_llama,
        "transformers": time_transformers,
    }
    parser = make_parser(__doc__, "draft_model", [*timings, "free"])
    parser.add_argument(
        "--prompts", type=int, nargs="+", default=range(len(PROMPTS)), help="their indices (default: all)"
    )
    parser.add_argument("--tokens", type=int, default=64, help="of each reply")
    parser.add_argument("--peer-plain-tokens", type=int, default=16, help="of each of a peer's plain replies")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--files", type=Path, help="the folder that keeps the 8-bit models (default: --build)")
    parser.add_argument("--llama", type=Path, default=Path(), help="the folder of llama.cpp's programs (default: PATH)")
    parser.add_argument(
        "--draft-lengths",
        nargs="+",
        default=["0", "3", "7", "8@0.5", "16@0.75"],
        help="for llama.cpp: 0 is plain, and @ gives the confidence below which it stops",
    )
    arguments = parser.parse_args()
    arguments.files = arguments.files or arguments.build

    results: Results = json.loads(arguments.json.read_text()) if arguments.json.exists() else {"rates": {}, "free": []}
    for section in [] if arguments.tables_only else arguments.sections or [*timings, "free"]:
        if section == "free":
            results["free"] = count_free_passes(arguments)
        else:
            for name, rates in timings[section](arguments).items():
                results["rates"].setdefault(name, {}).update({str(index): rate for index, rate in rates.items()})
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(tables(results), end="")


if __name__ == "__main__":
    main()
