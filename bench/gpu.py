#!/usr/bin/env python3
"""Prints the GPU tables of docs/performance.md, with PyTorch and transformers measured on the same card.

All weights are random, at the published shapes. The full set needs 80 GB of GPU memory.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from harness import Cell, Results, make_parser, run_json, run_sections, stretto_bench, table

FORMATS = {"none": "BF16", "fp8": "FP8", "int8": "int8", "int4": "int4"}
LOSSY = {"activations": "activations", "kv_cache": "KV"}
NEMOTRON = {"shape": "nemotron-8b", "rows": "1,8,16,32,64,128,256", "prefill": 2048, "repeats": 20}
GEMMA = {"shape": "diffusion-gemma", "sections": "steps", "rows": "16,32,64,128", "repeats": 20}
QWEN = {"shape": "qwen3-8b", "sections": "speculation", "repeats": 20}

# The flags of `stretto bench` for each section.
RUNS: dict[str, dict[str, object]] = {
    "nemotron": NEMOTRON,
    "nemotron-fp8": NEMOTRON | {"quantize": "fp8"},
    "nemotron-fp8-activations": NEMOTRON | {"quantize": "fp8", "activations": "fp8"},
    "nemotron-int8": NEMOTRON | {"quantize": "int8"},
    "nemotron-int4": NEMOTRON | {"quantize": "int4"},
    "nemotron-long": NEMOTRON | {"context": 32768, "rows": "1,16", "prefill": 20480, "repeats": 3},
    "gemma": GEMMA,
    "gemma-fp8": GEMMA | {"quantize": "fp8", "experts": 84},
    "gemma-fp8-long": GEMMA | {"quantize": "fp8", "experts": 84, "context": "4096,32768", "rows": 32},
    "gemma-fp8-activations": GEMMA
    | {"quantize": "fp8", "activations": "fp8", "experts": 84, "context": 4096, "rows": 32},
    "gemma-int4": GEMMA | {"quantize": "int4", "experts": 84, "rows": 32},
    "dflash": QWEN | {"requests": 1, "context": 1000},
    "dflash-long": QWEN | {"requests": 1, "context": 16000},
    "dflash-batch": QWEN | {"requests": 16, "context": 1000},
    "dflash-batch-long": QWEN | {"requests": 16, "context": 16000},
    "dflash-batch-long-fp8-kv": QWEN | {"requests": 16, "context": 16000, "kv_cache": "fp8"},
}
SERVED = {"served-qwen": "qwen3-8b", "served-gemma": "diffusion-gemma"}  # Workloads of gpu_serving.py.
PEERS = {"pytorch": "pytorch_nemotron.py", "transformers": "transformers_gemma.py"}


def rows_of(results: Results, key: str) -> Iterator[dict[str, Any]]:
    """The rows of one table of `stretto bench`, from every section that has it."""
    for name in RUNS:
        run = results.get(name, {})
        lossy = [f"FP8 {text}" for flag, text in LOSSY.items() if flag in RUNS[name]]
        for row in run.get(key, []):
            yield {**row, "section": name, "weights": ", ".join([FORMATS[run["quantize"]], *lossy])}


def pick(row: dict[str, Any], keys: str) -> list[Cell]:
    return [row[key] for key in keys.split()]


def pass_tables(results: Results) -> str:
    peers = [results.get("pytorch", {}).get("ms", {}).get(name, {}) for name in ("graph", "compiled")]
    peer_headings = ["PyTorch, CUDA graph", "and compiled"]
    passes = [
        pick(row, "weights context rows floor_ms ms")
        + [peer.get("passes", {}).get(str(row["rows"])) if row["section"] == "nemotron" else None for peer in peers]
        for row in rows_of(results, "passes")
        if row["rows"] in (1, 16, 32)
    ]
    prefills = [
        pick(row, "weights tokens ms")
        + [peer.get("prefill") if row["section"] == "nemotron" else None for peer in peers]
        for row in rows_of(results, "prefill")
    ]
    return table(
        "Nemotron 8B, ms a pass", ["Weights", "Context", "Rows", "Floor", "Stretto", *peer_headings], passes
    ) + table("Nemotron 8B, ms a prefill", ["Weights", "Tokens", "Stretto", *peer_headings], prefills)


def step_table(results: Results) -> str:
    peer = results.get("transformers", {}).get("ms", {})
    rows = [
        pick(row, "weights context denoiser rows experts_mean floor_ms ms")
        + [
            peer.get(name) if (row["section"], row["denoiser"]) == ("gemma", "standard") else None
            for name in ("eager", "compiled")
        ]
        for row in rows_of(results, "steps")
    ]
    headings = [
        "Weights",
        "Context",
        "Denoiser",
        "Rows",
        "Experts a layer",
        "Floor",
        "Stretto",
        "transformers",
        "and compiled",
    ]
    return table("DiffusionGemma, ms a step", headings, rows)


def speculation_tables(results: Results) -> str:
    rounds = "weights requests context plain_ms round_ms round_in_plain_steps chain_ms tree_ms tree_in_chains"
    rates = "weights requests context acceptance plain best_block fixed auto"
    return table(
        "Qwen3-8B with DFlash, ms a round",
        [
            "Weights",
            "Requests",
            "Context",
            "Plain",
            "Block of 16",
            "In plain steps",
            "Chain",
            "64-node tree",
            "In chains",
        ],
        [pick(row, rounds) for row in rows_of(results, "rounds")],
    ) + table(
        "Qwen3-8B with DFlash and scripted acceptance, tokens a second",
        [
            "Weights",
            "Requests",
            "Context",
            "Acceptance",
            "Plain",
            "Best block",
            "Fixed",
            "`auto`",
            "`auto` over the best",
        ],
        [[*pick(row, rates), f"{row['auto_over_best']:.1%}"] for row in rows_of(results, "speculation")],
    )


def served_table(results: Results) -> str:
    rows: list[list[Cell]] = [
        [model, f"`{row['flags']}`", *pick(row, "clients tokens_per_second first_ms token_ms")]
        for name, model in SERVED.items()
        for row in results.get(name, [])
    ]
    return table("Served", ["Model", "Flags", "Clients", "Tokens/s", "First token, ms", "Later tokens, ms"], rows)


def tables(results: Results) -> str:
    devices = [
        [name, *pick(results[name], "device read_gb_per_second"), *results[name]["memory"][0].values()]
        for name in RUNS
        if name in results
    ]
    headings = ["Section", "Device", "Reads, GB/s", "Weights", "KV in use", "Peak", "Peak over both"]
    memory = table("Devices, and memory in GB", headings, devices)
    return pass_tables(results) + step_table(results) + speculation_tables(results) + served_table(results) + memory


def main() -> int:
    parser = make_parser(__doc__, "gpu", [*RUNS, *SERVED, *PEERS])
    parser.add_argument("--compile", action="store_true", help="also run the peers compiled, which takes minutes")
    arguments = parser.parse_args()
    sections: dict[str, Callable[[], Any]] = {
        name: partial(stretto_bench, arguments.build, device="cuda", **flags) for name, flags in RUNS.items()
    }
    for name, workload in SERVED.items():
        serving = Path(__file__).with_name("gpu_serving.py")
        sections[name] = partial(run_json, sys.executable, serving, arguments.build / "stretto", workload)
    for name, script in PEERS.items():
        flags = ["--compile"] if arguments.compile else []
        sections[name] = partial(run_json, sys.executable, Path(__file__).with_name(script), *flags)
    return run_sections(arguments, sections, tables)


if __name__ == "__main__":
    sys.exit(main())
