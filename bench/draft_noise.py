#!/usr/bin/env python3
"""Prints tokens per round at temperature 1 for each drafter of the small checkpoints, by `draft_noise`."""

import argparse
import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
NOISES = (0, 0.25, 0.5, 0.75, 1)
SEEDS = 3

# A name, the model, its draft model, the cases whose prompts it gets, and the block size.
DRAFTERS = [
    ("Nemotron's self-draft", "nemotron", None, "nemotron", 16),
    ("DFlash, Qwen3", "qwen3", "qwen3-dflash", "dflash", 16),
    ("DFlash, Gemma 4", "gemma4", "gemma4-dflash", "dflash", 8),
    ("EAGLE-3", "qwen3", "qwen3-eagle3", "eagle3", 6),
    ("Gemma's assistant", "gemma4", "gemma4-assistant", "mtp", 6),
    ("Qwen3.5's head", "qwen3.5", None, "qwen3.5", 6),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the folder that holds stretto")
    program = parser.parse_args().build / "stretto"

    print("| Drafter | Block |", " | ".join(map(str, NOISES)), "|\n|" + "---|" * (2 + len(NOISES)))
    for name, model, draft, cases, block in DRAFTERS:
        lines = (DATA / "cases" / f"{cases}.jsonl").read_text(encoding="utf-8").splitlines()[:14]
        prompts = [json.loads(line)["request"]["messages"] for line in lines]
        requests = "".join(json.dumps({"messages": m, "seed": seed}) + "\n" for m in prompts for seed in range(SEEDS))
        command = [program, "batch", "--model", DATA / "models" / model, "--threads", "1", "--max-tokens", "128"]
        command += ["--draft-model", DATA / "models" / draft] if draft else []
        command += ["--temperature", "1", "--draft-policy", "fixed", "--draft-block-size", str(block)]
        cells = []
        for noise in NOISES:
            output = subprocess.check_output([*command, "--draft-noise", str(noise), "-"], input=requests, text=True)
            stats = [json.loads(line)["stats"] for line in output.rstrip("\n").split("\n")]
            cells.append(f"{1 + sum(s['draft_n_accepted'] for s in stats) / sum(s['draft_rounds'] for s in stats):.2f}")
        print(f"| {name} | {block} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
