#!/usr/bin/env python3
"""Prints the GPU tables of docs/performance.md, with PyTorch and transformers measured on the same card.

All weights are random, at the published shapes. The full set needs 80 GB of GPU memory.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from harness import Cell, Results, make_parser, run_json, run_sections, stretto_bench, table

FORMATS = {"none": "BF16", "fp8": "FP8", "int8": "int8", "int4": "int4", "block-fp8": "block FP8", "awq": "AWQ"}
DRAFTERS = {"dflash2": "DFlash 2", "dspark": "DSpark"}
LOSSY = {"activations": "activations", "kv_cache": "KV"}
NEMOTRON = {"shape": "nemotron-8b", "rows": "1,8,16,32,64,128,256", "prefill": 2048, "repeats": 20}
GEMMA = {"shape": "diffusion-gemma", "sections": "steps", "rows": "16,32,64,128", "repeats": 20}
QWEN = {"shape": "qwen3-8b", "sections": "speculation", "repeats": 20}
PASSES = {"sections": "passes", "repeats": 20}
STEP_ROWS = [*range(32, 512, 8), *range(512, 1153, 16)]  # The rows after which another tile may start.


def row_steps(most: int) -> dict[str, object]:
    rows = ",".join(f"{n},{n + 1}" for n in STEP_ROWS if n <= most)
    return PASSES | {"shape": "nemotron-8b", "quantize": "fp8", "rows": rows, "repeats": 5}


# The flags of `stretto bench` for each section. Those whose names end in "sm80" run the sm_80 kernels.
RUNS: dict[str, dict[str, object]] = {
    "nemotron": NEMOTRON,
    "nemotron-fp8": NEMOTRON | {"quantize": "fp8"},
    "nemotron-fp8-activations": NEMOTRON | {"quantize": "fp8", "activations": "fp8"},
    "nemotron-int8": NEMOTRON | {"quantize": "int8"},
    "nemotron-int4": NEMOTRON | {"quantize": "int4"},
    "nemotron-block-fp8": NEMOTRON | {"quantize": "block-fp8"},
    "nemotron-awq": NEMOTRON | {"quantize": "awq"},
    "nemotron-int4-sm80": NEMOTRON | {"quantize": "int4", "rows": "1,32,33"},
    "nemotron-long": NEMOTRON | {"context": 32768, "rows": "1,16", "prefill": 20480, "repeats": 3},
    "gemma": GEMMA,
    "gemma-fp8": GEMMA | {"quantize": "fp8", "experts": 84},
    "gemma-fp8-long": GEMMA | {"quantize": "fp8", "experts": 84, "context": "4096,32768", "rows": 32},
    "gemma-fp8-activations": GEMMA
    | {"quantize": "fp8", "activations": "fp8", "experts": 84, "context": 4096, "rows": 32},
    "gemma-int4": GEMMA | {"quantize": "int4", "experts": 84, "rows": 32},
    "gemma-int4-sm80": GEMMA | {"quantize": "int4", "experts": 84, "rows": 32},
    "dflash": QWEN | {"requests": 1, "context": 1000},
    "dflash2": QWEN | {"shape": "qwen3-8b-dflash2", "requests": 1, "context": 1000},
    "dspark": QWEN | {"shape": "qwen3-8b-dspark", "requests": 1, "context": 1000},
    "dflash-long": QWEN | {"requests": 1, "context": 16000},
    "dflash-batch": QWEN | {"requests": 16, "context": 1000},
    "dflash-batch-long": QWEN | {"requests": 16, "context": 16000},
    "dflash-batch-long-fp8-kv": QWEN | {"requests": 16, "context": 16000, "kv_cache": "fp8"},
}
# These sections appear in the summary alone.
SUMMARY_RUNS: dict[str, dict[str, object]] = {
    "one-more-row": row_steps(1152),
    "one-more-row-fp8-activations": row_steps(1152) | {"activations": "fp8"},
    "one-more-row-sm80": row_steps(256) | {"quantize": "int4"},
    "gemma4-int4": PASSES | {"shape": "gemma4-26b", "quantize": "int4", "rows": 1},
    "qwen-small": PASSES | {"shape": "qwen3-0.6b", "rows": 1},
    "llada2": PASSES | {"shape": "llada2-mini", "rows": 32},
    "tree": QWEN | {"requests": 1, "context": 16000, "tokens": 96, "acceptance": 0},
}
SERVED = {"served-qwen": "qwen3-8b", "served-gemma": "diffusion-gemma"}  # Workloads of gpu_serving.py.
PEERS = {"pytorch": "pytorch_nemotron.py", "transformers": "transformers_gemma.py"}


def find(run: Any, table_name: str, key: str = "ms", **wanted: object) -> float:
    """A figure from the first row of a section's table that has the wanted values."""
    return float(next(row[key] for row in run[table_name] if wanted.items() <= row.items()))


def cell(table_name: str, key: str = "ms", **wanted: object) -> Callable[[Any], float]:
    return lambda run: find(run, table_name, key, **wanted)


def pass_ratio(rows: int) -> Callable[[Any, Any], float]:
    return lambda run, other: find(run, "passes", rows=rows) / find(other, "passes", rows=rows)


def served_rate(clients: int, last_flags: str) -> Callable[[Any], float]:
    return lambda rows: next(
        float(row["tokens_per_second"])
        for row in rows
        if row["clients"] == clients and row["flags"].endswith(last_flags)
    )


def dearest_row(run: Any) -> float:
    ms = {row["rows"]: float(row["ms"]) for row in run["passes"]}
    return max(ms[rows + 1] / ms[rows] for rows in STEP_ROWS if rows in ms)


# Each figure of the summary: what it is, its goal, its sections, and how to find it in their results.
SUMMARY: list[tuple[str, str, str, Callable[..., float]]] = [
    ("DiffusionGemma step, FP8, after 4,096, ms", "10.5", "gemma-fp8-long", cell("steps", context=4096)),
    ("The same with FP8 activations", "9.5", "gemma-fp8-activations", cell("steps")),
    ("FP8, after 32,768", "14.5", "gemma-fp8-long", cell("steps", context=32768)),
    ("int4, after 1,024", "8.0", "gemma-int4", cell("steps")),
    ("BF16, all experts", "20.5", "gemma", cell("steps")),
    ("DiffusionGemma served, FP8, 1 client, tokens/s", "1,500", "served-gemma", served_rate(1, "--quantize fp8")),
    ("16 clients, FP8 activations", "3,000", "served-gemma", served_rate(16, "--activations fp8")),
    ("Nemotron 8B, 1 row, int4, ms", "2.1", "nemotron-int4", cell("passes", rows=1)),
    ("1 row, FP8", "3.2", "nemotron-fp8", cell("passes", rows=1)),
    ("Prefill of 2,048, FP8 activations", "36", "nemotron-fp8-activations", cell("prefill")),
    ("Prefill of 20,480, BF16", "740", "nemotron-long", cell("prefill")),
    ("One more row from 32 up, FP8, at worst, times", "1.12", "one-more-row", dearest_row),
    ("The same with FP8 activations", "", "one-more-row-fp8-activations", dearest_row),
    ("Block FP8 over FP8, 1 row", "1.05", "nemotron-block-fp8 nemotron-fp8", pass_ratio(1)),
    ("Block FP8 over FP8, 32 rows", "1.05", "nemotron-block-fp8 nemotron-fp8", pass_ratio(32)),
    ("AWQ over int4, 1 row", "1.05", "nemotron-awq nemotron-int4", pass_ratio(1)),
    ("AWQ over int4, 32 rows", "1.05", "nemotron-awq nemotron-int4", pass_ratio(32)),
    ("Gemma 26B, 1 row, int4, ms", "1.8", "gemma4-int4", cell("passes")),
    ("Qwen3-0.6B, 1 row, ms", "0.8", "qwen-small", cell("passes")),
    ("A 64-node tree after 16,000, in chains", "1.28", "tree", cell("rounds", "tree_in_chains")),
    ("LLaDA2-mini, 32 rows, share of bandwidth", "0.80", "llada2", cell("passes", "bandwidth_share")),
    ("Qwen3-8B served, BF16, 256 clients, tokens/s", "4,900", "served-qwen", served_rate(256, "none")),
    ("With FP8 weights, activations and KV", "7,500", "served-qwen", served_rate(256, "--kv-cache fp8")),
    ("sm_80 kernels: Nemotron 8B, int4, 1 row, ms", "3.0", "nemotron-int4-sm80", cell("passes", rows=1)),
    ("33 rows", "5.0", "nemotron-int4-sm80", cell("passes", rows=33)),
    ("One more row from 32 to 256, at worst, times", "", "one-more-row-sm80", dearest_row),
    ("Prefill of 2,048", "90", "nemotron-int4-sm80", cell("prefill")),
    ("DiffusionGemma step, int4", "14", "gemma-int4-sm80", cell("steps")),
]


def summary_table(results: Results) -> str:
    rows: list[list[Cell]] = []
    for title, goal, sections, figure in SUMMARY:
        runs = [results.get(name) for name in sections.split()]
        rows.append([title, goal, figure(*runs) if all(runs) else None])
    return table("Summary", ["Work", "Goal", "Stretto"], rows)


def rows_of(results: Results, key: str) -> Iterator[dict[str, Any]]:
    """The rows of one table of `stretto bench`, from every section that has it."""
    for name in RUNS:
        run = results.get(name, {})
        lossy = [f"FP8 {text}" for flag, text in LOSSY.items() if flag in RUNS[name]]
        kernels = ["sm_80 kernels"] if name.endswith("sm80") else []
        for row in run.get(key, []):
            weights = ", ".join([FORMATS[run["quantize"]], *lossy, *kernels])
            yield {**row, "section": name, "weights": weights, "drafter": DRAFTERS.get(name, "DFlash")}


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
    rounds = (
        "drafter weights requests context plain_ms block round_ms round_in_plain_steps chain_ms tree_ms tree_in_chains"
    )
    rates = "drafter weights requests context acceptance plain best_block fixed auto"
    return table(
        "Qwen3-8B with a drafter, ms a round",
        [
            "Drafter",
            "Weights",
            "Requests",
            "Context",
            "Plain",
            "Block",
            "Round",
            "In plain steps",
            "Chain",
            "64-node tree",
            "In chains",
        ],
        [pick(row, rounds) for row in rows_of(results, "rounds")],
    ) + table(
        "Qwen3-8B with a drafter and scripted acceptance, tokens a second",
        [
            "Drafter",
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


def run_bench(build: Path, name: str, flags: dict[str, object]) -> Any:
    with mock.patch.dict(os.environ, {"STRETTO_CUDA_KERNELS": "sm80"} if name.endswith("sm80") else {}):
        return stretto_bench(build, device="cuda", **flags)


def main() -> int:
    parser = make_parser(__doc__, "gpu", [*RUNS, *SUMMARY_RUNS, *SERVED, *PEERS])
    parser.add_argument("--summary", action="store_true", help="run only what one table of the main figures needs")
    parser.add_argument("--compile", action="store_true", help="also run the peers compiled, which takes minutes")
    arguments = parser.parse_args()
    sections: dict[str, Callable[[], Any]] = {
        name: partial(run_bench, arguments.build, name, flags) for name, flags in (RUNS | SUMMARY_RUNS).items()
    }
    for name, workload in SERVED.items():
        serving = Path(__file__).with_name("gpu_serving.py")
        flags = ["--summary"] if arguments.summary else []
        sections[name] = partial(run_json, sys.executable, serving, arguments.build / "stretto", workload, *flags)
    for name, script in PEERS.items():
        flags = ["--compile"] if arguments.compile else []
        sections[name] = partial(run_json, sys.executable, Path(__file__).with_name(script), *flags)
    if not arguments.summary:
        return run_sections(arguments, sections, tables)
    needed = {name for _, _, names, _ in SUMMARY for name in names.split()}
    arguments.sections = arguments.sections or [name for name in sections if name in needed]
    return run_sections(arguments, sections, summary_table)


if __name__ == "__main__":
    sys.exit(main())
