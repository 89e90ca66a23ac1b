#!/usr/bin/env python3
"""Checks that a change which should move no bit moved none, and slowed no pass.

Two builds answer the same few hundred requests, over every method, on the small checkpoints of the tests. With
--shape, their passes on random weights are then timed in turns.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import ROOT, run_json

Options = dict[str, Any]

MODELS = ROOT / "tests" / "data" / "models"
PROMPTS = [
    "Tell a long story about Chen the owl in Quito.",
    "Count from 10 to 60.",
    "What is the weather in the anchor? 東京 zebra quartz",
    "Repeat: mirror forest silver winter river cloud window " * 6,
]
COMPARED = ("token_ids", "logprobs", "top_logprobs", "text", "finish_reason")


def drafting(*kinds: str) -> list[Options]:
    ways: list[Options] = [{"draft_kind": "none"}]
    ways += [{"draft_kind": kind, "draft_policy": policy} for kind in kinds for policy in ("auto", "adaptive")]
    return ways + ([{"draft_policy": "fixed", "draft_tree_size": 64}] if "dflash" in kinds else [])


MASKED: list[Options] = [
    {"generation_mode": "diffusion"},
    {"generation_mode": "diffusion", "sampler": "bound", "ar_weight": 0.3, "block_length": 13},
]
CANVAS: list[Options] = [
    {"max_denoising_steps": 6},
    {"max_denoising_steps": 6, "diffusion_turbo": True, "turbo_repair": True},
    {"max_denoising_steps": 6, "diffusion_turbo": True, "turbo_compact": True},
]

# The model, its draft model, and the ways to run it.
SETUPS: list[tuple[str, str | None, list[Options]]] = [
    ("nemotron", None, drafting("self", "ngram") + MASKED),
    ("nemotron-mlx-4bit", None, drafting("self") + MASKED[:1]),
    ("qwen3", "qwen3-dflash", drafting("dflash", "ngram")),
    ("qwen3", "qwen3-eagle3", drafting("eagle3")),
    ("gemma4", "gemma4-dflash", drafting("dflash")),
    ("gemma4", "gemma4-assistant", drafting("mtp")),
    ("qwen3.5", None, drafting("mtp", "ngram")),
    ("diffusion-gemma", None, CANVAS),
    ("diffusion-gemma-mlx-4bit", None, CANVAS[:1]),
]


def make_requests(ways: list[Options]) -> Iterator[Options]:
    for way, prompt, temperature in itertools.product(ways, PROMPTS, (0, 0.8)):
        common = {"seed": 11, "top_logprobs": 2, "max_tokens": 48, "temperature": temperature}
        yield {"messages": [{"role": "user", "content": prompt}]} | common | way


def answer(program: Path, flags: list[object], requests: list[Options]) -> list[list[Any]]:
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [str(word) for word in (program, "batch", *flags, "-")]
    done = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    return [[result[key] for key in COMPARED] for result in map(json.loads, done.stdout.splitlines())]


def count_differences(arguments: argparse.Namespace) -> int:
    total = 0
    different = 0
    for model, draft, ways in SETUPS:
        flags: list[object] = ["--model", MODELS / model, "--device", arguments.device, "--threads", 1, "--parallel", 5]
        flags += ["--cache-memory", "500MB", *(["--draft-model", MODELS / draft] if draft else [])]
        requests = list(make_requests(ways))
        old, new = (answer(program, flags, requests) for program in (arguments.old, arguments.new))
        count = sum(a != b for a, b in zip(old, new, strict=True))
        print(f"{draft or model}: {count} of {len(requests)} differ", flush=True)
        total += len(requests)
        different += count
    print(f"In all, {different} of {total} requests differ in a token or a bit of a log-probability.")
    return different


def time_in_turns(arguments: argparse.Namespace, shape: str) -> None:
    times: dict[str, dict[Path, list[float]]] = {}
    for _, program in itertools.product(range(arguments.turns), (arguments.old, arguments.new)):
        results = run_json(program, "bench", "--json", "--device", arguments.device, "--shape", *shape.split())
        for timed in results.get("passes", []) + results.get("steps", []):
            name = f"{timed.get('kind', 'pass')} of {timed['rows']} rows"
            times.setdefault(name, {}).setdefault(program, []).append(timed["ms"])
    for name, by_program in times.items():
        old, new = (statistics.median(by_program[program]) for program in (arguments.old, arguments.new))
        print(f"{shape}, {name}: {old:.3f} ms before, {new:.3f} ms after ({new / old - 1:+.1%})", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="the stretto program before the change")
    parser.add_argument("new", type=Path, help="and after it")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", action="append", default=[], help="for `stretto bench`, with any further flags")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--times-only", action="store_true")
    arguments = parser.parse_args()
    different = 0 if arguments.times_only else count_differences(arguments)
    for shape in arguments.shape:
        time_in_turns(arguments, shape)
    return int(different > 0)


if __name__ == "__main__":
    sys.exit(main())
