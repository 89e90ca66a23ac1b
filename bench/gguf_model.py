#!/usr/bin/env python3
"""Stretto and llama.cpp on the same GGUF files: token ids, perplexity, decoding speed and memory, on the CPU.

Both read the start of a text. The peer needs requirements/bench.txt.
"""

import argparse
import json
import math
import subprocess
import sys
from itertools import zip_longest
from pathlib import Path

import numpy as np
from harness import ROOT, Cell, stretto_bench, table
from llama_peer import Model, add_threads_flag

CONTEXT = 128  # Tokens before the pass that is timed.
TURNS, REPEATS = 2, 10


def score_with_stretto(arguments: argparse.Namespace, file: Path, text: str) -> tuple[list[int], float]:
    """The text's tokens, and the mean log-probability of all but the first."""
    request = {"prompt": text, "max_tokens": 0, "prompt_logprobs": 0}
    command = [arguments.build / "stretto", "batch", "-", "--model", file, "--device", "cpu"]
    output = subprocess.check_output(
        [*command, "--threads", str(arguments.threads)], input=json.dumps(request).encode()
    )
    result = json.loads(output)
    return result["prompt_token_ids"], float(np.mean(result["prompt_logprobs"][1:]))


def score_with_llama(peer: Model, tokens: list[int]) -> float:
    """The mean log-probability of the same tokens."""
    peer.decode(tokens, 0, len(tokens))
    logits = peer.logits(len(tokens))[:-1]
    return float(np.mean(logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)))


def compare(arguments: argparse.Namespace, file: Path, text: str) -> list[Cell]:
    flags = {"model": file, "device": "cpu", "threads": arguments.threads, "sections": "passes", "repeats": REPEATS}
    with Model(file, arguments.threads, 2048) as peer:
        tokens = peer.tokenize(text)
        their_logprob = score_with_llama(peer, tokens)
        runs, their_ms = [], []
        for _ in range(TURNS):
            runs.append(stretto_bench(arguments.build, rows=1, context=CONTEXT, **flags))
            their_ms.append(peer.median_ms(1, CONTEXT, 1, 3, REPEATS))
    our_tokens, our_logprob = score_with_stretto(arguments, file, text)
    return [
        file.name,
        f"{sum(ours == theirs for ours, theirs in zip_longest(our_tokens, tokens))} of {len(tokens)}",
        f"{math.exp(-our_logprob):.3f}",
        f"{math.exp(-their_logprob):.3f}",
        min(run["passes"][0]["ms"] for run in runs),
        min(their_ms),
        runs[0]["memory"][0]["peak_gb"] * 1e9 / file.stat().st_size,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the folder that holds stretto")
    add_threads_flag(parser)
    parser.add_argument(
        "--text", type=Path, default=ROOT / "docs" / "architecture.md", help="one that is new to the model"
    )
    arguments = parser.parse_args()
    text = " ".join(arguments.text.read_text().split())[:3500]
    headings = ["File", "Equal ids", "Perplexity", "llama.cpp's", "ms a token", "llama.cpp's", "Peak memory, in files"]
    sys.stdout.write(table("GGUF", headings, [compare(arguments, file, text) for file in arguments.files]))


if __name__ == "__main__":
    main()
