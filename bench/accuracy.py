#!/usr/bin/env python3
"""Prints what each weight format costs in accuracy on SmolLM2, beside llama.cpp's formats.

Each engine reads the same windows of a text with its own CPU kernels and gives all its logits. Those of each format
are compared with the same engine's in BF16, at every position. Needs the packages of requirements/bench.txt.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path

import llama_peer
import numpy as np
from harness import ROOT, Results, make_parser, run_sections, table

WINDOW = 512
FORMATS = ("BF16", "BF16, f16 cache", "fp8", "int8", "int4", "int4, f32 cache", "int4-calibrated")

Logits = Callable[[str, Sequence[int]], np.ndarray]  # From a format and tokens to [tokens, vocabulary].


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def compare(windows: list[list[int]], reference: Logits, logits: Logits, formats: Iterable[str]) -> list[Results]:
    """Means over all positions but the last of each window, whose next token is not known."""
    sums = {name: np.zeros(3) for name in formats}
    for window in windows:
        exact = log_softmax(reference("BF16", window)[:-1])
        for name, total in sums.items():
            rough = exact if (logits, name) == (reference, "BF16") else log_softmax(logits(name, window)[:-1])
            divergence = (np.exp(exact) * (exact - rough)).sum(dtype=np.float64)
            agreed = (exact.argmax(-1) == rough.argmax(-1)).sum()
            total += divergence, agreed, -rough[np.arange(WINDOW - 1), window[1:]].sum(dtype=np.float64)
    positions = len(windows) * (WINDOW - 1)
    means = {name: total / positions for name, total in sums.items()}
    return [
        {"format": name, "positions": positions, "kl": kl, "top1": top1, "perplexity": np.exp(loss)}
        for name, (kl, top1, loss) in means.items()
    ]


class Engines:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.folder = llama_peer.smollm_folder(arguments.build, arguments.size)
        with self.peer("BF16") as peer:
            tokens = peer.tokenize("\n".join(file.read_text() for file in arguments.text))
        self.windows = [tokens[first : first + WINDOW] for first in range(0, len(tokens) - WINDOW + 1, WINDOW)]
        if not self.windows:
            raise OSError(f"the text has {len(tokens)} tokens, fewer than one window of {WINDOW}")

    def file(self, engine: str, name: str) -> Path:
        """The weights in a format, which are converted unless an earlier run did so."""
        arguments, weights = self.arguments, name.partition(", ")[0]
        if engine == "llama":
            return llama_peer.smollm_file(arguments, arguments.size, weights)
        if weights == "BF16":
            return self.folder / "model.safetensors"
        folder = llama_peer.converted_path(arguments, f"smollm2-{arguments.size.lower()}-{weights}")
        if not folder.exists():
            command = [arguments.build / "stretto", "quantize", "--model", self.folder, "--quantize", weights]
            subprocess.run(
                [*command, "--output", folder, "--threads", str(arguments.threads)], check=True, stdout=sys.stderr
            )
        return folder / "model.safetensors"

    def peer(self, kind: str) -> llama_peer.Model:
        return llama_peer.Model(self.file("llama", kind), self.arguments.threads, WINDOW)

    def llama(self, kind: str, tokens: Sequence[int]) -> np.ndarray:
        with self.peer(kind) as peer:
            peer.decode(tokens, 0, len(tokens))
            return peer.logits(len(tokens))

    def stretto(self, name: str, tokens: Sequence[int]) -> np.ndarray:
        cache_type = name.removesuffix(" cache").partition(", ")[2] or "auto"
        command = [self.arguments.build / "write_logits", self.file("stretto", name).parent, "none", "cpu", cache_type]
        done = subprocess.run(command, input=" ".join(map(str, tokens)).encode(), stdout=subprocess.PIPE, check=True)
        return np.frombuffer(done.stdout, np.float32).reshape(len(tokens), -1)


def tables(size: str, results: Results) -> str:
    engines = {"stretto": "Stretto", "llama": "llama.cpp", "across": "llama.cpp, against Stretto's BF16"}
    rows = [
        [
            engine,
            row["format"],
            round(row["bytes"] / 1e6),
            f"{row['kl']:.6f}",
            f"{row['top1']:.1%}",
            row["perplexity"],
            row["positions"],
        ]
        for name, engine in engines.items()
        for row in results.get(name, [])
    ]
    headings = ["Engine", "Weights", "MB", "KL divergence, nats", "Top-1 agreement", "Perplexity", "Positions"]
    return table(f"SmolLM2-{size} against BF16", headings, rows)


def main() -> int:
    parser = make_parser(__doc__, "accuracy", ["stretto", "llama", "across"])
    llama_peer.add_flags(parser)
    parser.add_argument("--size", choices=llama_peer.SMOLLM_SIZES, default="135M", help="give each its own --json")
    parser.add_argument("--text", type=Path, action="append", help="may be repeated (default: LICENSE)")
    parser.add_argument(
        "--format", action="append", choices=[*FORMATS, *llama_peer.FILE_TYPES], help="may be repeated (default: all)"
    )
    arguments = parser.parse_args()
    arguments.text = arguments.text or [ROOT / "LICENSE"]
    engines = cache(partial(Engines, arguments))

    def measure(reference: str, engine: str, *formats: str) -> list[Results]:
        chosen = [name for name in formats if name in (arguments.format or formats)]
        rows = (
            compare(engines().windows, getattr(engines(), reference), getattr(engines(), engine), chosen)
            if chosen
            else []
        )
        return [row | {"bytes": engines().file(engine, row["format"]).stat().st_size} for row in rows]

    sections = {
        "stretto": partial(measure, "stretto", "stretto", *FORMATS),
        "llama": partial(measure, "llama", "llama", *llama_peer.FILE_TYPES),
        "across": partial(measure, "stretto", "llama", "BF16"),
    }
    return run_sections(arguments, sections, partial(tables, arguments.size))


if __name__ == "__main__":
    sys.exit(main())
