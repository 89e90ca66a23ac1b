#!/usr/bin/env python3
"""Prints tokens per round on the small checkpoints: by `draft_noise` at temperature 1, and by `draft_tree_size`."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness import ROOT, Cell, table

DATA = ROOT / "tests" / "data"
NOISES = (0, 0.25, 0.5, 0.75, 1)
TREE_SIZES = (0, 15, 31, 64)
PROMPTS = 14


class Drafter(NamedTuple):
    name: str
    model: str
    draft_model: str | None
    cases: str  # Whose prompts it gets.
    block: int


DRAFTERS = [
    Drafter("Nemotron's self-draft", "nemotron", None, "nemotron", 16),
    Drafter("DFlash, Qwen3", "qwen3", "qwen3-dflash", "dflash", 16),
    Drafter("DFlash, Gemma 4", "gemma4", "gemma4-dflash", "dflash", 8),
    Drafter("DFlash 2", "qwen3", "qwen3-dflash2", "dflash", 8),
    Drafter("DSpark", "qwen3", "qwen3-dspark", "dflash", 8),
    Drafter("EAGLE-3", "qwen3", "qwen3-eagle3", "eagle3", 6),
    Drafter("Gemma's assistant", "gemma4", "gemma4-assistant", "mtp", 6),
    Drafter("Qwen3.5's head", "qwen3.5", None, "qwen3.5", 6),
]


def tokens_per_round(program: Path, drafter: Drafter, seeds: int, **options: float) -> float:
    lines = (DATA / "cases" / f"{drafter.cases}.jsonl").read_text(encoding="utf-8").splitlines()[:PROMPTS]
    common = {"max_tokens": 128, "draft_policy": "fixed", "draft_block_size": drafter.block, **options}
    requests = "".join(
        json.dumps({"messages": json.loads(line)["request"]["messages"], "seed": seed, **common}) + "\n"
        for line in lines
        for seed in range(seeds)
    )
    command: list[str | Path] = [program, "batch", "--model", DATA / "models" / drafter.model, "--threads", "1"]
    if drafter.draft_model:
        command += ["--draft-model", DATA / "models" / drafter.draft_model]
    output = subprocess.check_output([*command, "-"], input=requests, encoding="utf-8")
    stats = [json.loads(line)["stats"] for line in output.rstrip("\n").split("\n")]
    return float(1 + sum(s["draft_n_accepted"] for s in stats) / sum(s["draft_rounds"] for s in stats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the folder that holds stretto")
    program = parser.parse_args().build / "stretto"

    trees: list[list[Cell]] = [
        [d.name, d.block, *(tokens_per_round(program, d, 1, draft_tree_size=size) for size in TREE_SIZES)]
        for d in DRAFTERS
        if d.cases == "dflash"
    ]
    print(table("By draft_tree_size", ["Drafter", "Block", *map(str, TREE_SIZES)], trees), end="", flush=True)
    noises: list[list[Cell]] = [
        [d.name, d.block, *(tokens_per_round(program, d, 3, temperature=1, draft_noise=noise) for noise in NOISES)]
        for d in DRAFTERS
    ]
    print(table("By draft_noise", ["Drafter", "Block", *map(str, NOISES)], noises), end="")


if __name__ == "__main__":
    main()
