#!/usr/bin/env python3
"""Prints the CPU tables of docs/performance.md, with llama.cpp measured in turns on the same threads.

Needs the packages of requirements/bench.txt.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import llama_peer
from gguf_files import write_random_qwen3
from harness import Cell, Results, make_parser, run_sections, stretto_bench, table

# Stretto's format and llama.cpp's, for each section.
FORMATS = {
    "bf16": ("none", "BF16"),
    "int8": ("int8", "Q8_0"),
    "int4": ("int4", "pure Q4_0"),
    "q4_k_m": ("int4", "Q4_K_M"),
}
LONG_PEERS = ("pure Q4_0", "Q4_K_M")
ROWS = (1, 2, 4, 8, 16, 32)
TABLE_ROWS = (1, 8, 16)
VERIFIED_ROWS = (1, 8)
PREFILL = 512
PROMPT = "The capital of France is"
START_TURNS = 25


def time_format(arguments: argparse.Namespace, quantize: str, kind: str) -> Results:
    """Each turn is a run of Stretto and then one of llama.cpp. Each engine's best turn counts."""
    file = llama_peer.gguf_file(arguments, "qwen3-0.6b", write_random_qwen3, kind)
    context, repeats = arguments.context, arguments.repeats
    flags = {"shape": "qwen3-0.6b", "device": "cpu", "threads": arguments.threads, "quantize": quantize}
    flags |= {"context": context, "rows": ",".join(map(str, ROWS)), "prefill": PREFILL, "repeats": repeats}
    ours, theirs = [], []
    for _ in range(arguments.turns):
        ours.append(stretto_bench(arguments.build, **flags))
        with llama_peer.Model(file, arguments.threads, context + PREFILL) as peer:
            peer.fill(context)
            passes = [peer.median_ms(rows, context, rows, 3, repeats) for rows in ROWS]
            theirs.append([*passes, peer.median_ms(PREFILL, 0, 1, 1, min(repeats, 5))])

    # The floors are those of the turn that measured the highest bandwidth.
    result: Results = max(ours, key=lambda run: run["read_gb_per_second"])
    result["peer"] = f"{llama_peer.VERSION}, {kind}"
    for i, row in enumerate(result["passes"] + result["prefill"]):
        row["ms"] = min((run["passes"] + run["prefill"])[i]["ms"] for run in ours)
        row["peer_ms"] = min(times[i] for times in theirs)
        if "floor_ms" in row:
            row["bandwidth_share"] = row["floor_ms"] / row["ms"]
        else:
            row["tokens_per_second"] = row["tokens"] / row["ms"] * 1e3
    return result


def time_long_context(arguments: argparse.Namespace) -> Results:
    """One row of 4-bit weights where the KV cache is most of what is read. llama.cpp's cache is F16."""
    context, repeats = arguments.long_context, arguments.repeats
    flags = {"shape": "qwen3-0.6b", "device": "cpu", "threads": arguments.threads, "quantize": "int4"}
    flags |= {"sections": "passes", "context": context, "rows": 1, "repeats": repeats}
    times = {}
    for kv_cache in ("f16", "f32"):
        run = stretto_bench(arguments.build, kv_cache=kv_cache, **flags)
        times[f"Stretto, int4, {kv_cache} cache"] = run["passes"][0]["ms"]
    for kind in LONG_PEERS:
        file = llama_peer.gguf_file(arguments, "qwen3-0.6b", write_random_qwen3, kind)
        with llama_peer.Model(file, arguments.threads, context + 1) as peer:
            peer.fill(context)
            times[f"llama.cpp, {kind}"] = peer.median_ms(1, context, 1, 3, repeats)
    return {"context": context, "ms": times}


def time_verification(arguments: argparse.Namespace) -> list[Results]:
    """A plain step and a drafter's verify pass on published 8-bit weights. Each engine's best turn counts."""
    file = llama_peer.smollm_file(arguments, "1.7B", "Q8_0")
    context, repeats = arguments.context, arguments.repeats
    flags = {"model": llama_peer.smollm_folder(arguments.build, "1.7B"), "device": "cpu", "quantize": "int8"}
    flags |= {"threads": arguments.threads, "sections": "passes", "context": context, "repeats": repeats}
    ours, theirs = [], []
    for _ in range(arguments.turns):
        ours.append(stretto_bench(arguments.build, rows=",".join(map(str, VERIFIED_ROWS)), **flags)["passes"])
        with llama_peer.Model(file, arguments.threads, context + max(VERIFIED_ROWS)) as peer:
            peer.fill(context)
            theirs.append([peer.median_ms(rows, context, rows, 3, repeats) for rows in VERIFIED_ROWS])
    return [
        {"rows": rows, "ms": min(run[i]["ms"] for run in ours), "peer_ms": min(times[i] for times in theirs)}
        for i, rows in enumerate(VERIFIED_ROWS)
    ]


def time_start(arguments: argparse.Namespace) -> Results:
    """Stretto's time runs from starting its process to the token. llama.cpp's runs from loading, inside this one."""
    folder = llama_peer.smollm_folder(arguments.build, "135M")
    file = llama_peer.smollm_file(arguments, "135M", "BF16")
    command = [arguments.build / "stretto", "generate", "--model", folder, "--raw", "--prompt", PROMPT]
    command += ["--max-tokens", 1, "--device", "cpu", "--threads", arguments.threads]
    words = [str(word) for word in command]
    ours, theirs = [], []
    for _ in range(START_TURNS):
        started = time.perf_counter()
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            ours.append(time.perf_counter() - started)
            process.communicate()
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, words)
        started = time.perf_counter()
        with llama_peer.Model(file, arguments.threads, 512) as peer:
            peer.decode(peer.tokenize(PROMPT), 0, 1)
            peer.logits(1).argmax()
            theirs.append(time.perf_counter() - started)
    return {"ms": statistics.median(ours) * 1e3, "peer_ms": statistics.median(theirs) * 1e3}


def time_turbo(arguments: argparse.Namespace) -> Any:
    shape = {"shape": "diffusion-gemma", "layers": 6, "sections": "steps", "rows": 32, "repeats": 2}
    return stretto_bench(arguments.build, device="cpu", threads=arguments.threads, context=arguments.context, **shape)


def tables(results: Results) -> str:
    def compare(weights: str, work: str, row: Results) -> list[Cell]:
        share = f"{row['bandwidth_share']:.0%}" if row.get("rows") == 1 else None
        return [weights, work, row["ms"], row["peer_ms"], row["peer_ms"] / row["ms"], share]

    speeds, memory = [], []
    for name, run in ((name, results[name]) for name in FORMATS if name in results):
        weights = "BF16" if name == "bf16" else ", ".join(FORMATS[name])
        for row in (row for row in run["passes"] if row["rows"] in TABLE_ROWS):
            speeds.append(compare(weights, "1 row" if row["rows"] == 1 else f"{row['rows']} rows", row))
        speeds.append(compare(weights, f"prefill of {PREFILL}", run["prefill"][0]))
        memory.append([name, run["device"], run["read_gb_per_second"], *run["memory"][0].values()])
    if "start" in results:
        speeds.append(compare("BF16", "start to first token, SmolLM2-135M", results["start"]))

    long = results.get("long", {"context": 0, "ms": {}})
    long_rows = [[name, ms, ms / next(iter(long["ms"].values()))] for name, ms in long["ms"].items()]

    verify = results.get("verify", [])
    verify_rows = [
        [row["rows"], *(cell for key in ("ms", "peer_ms") for cell in (row[key], row[key] / verify[0][key]))]
        for row in verify
    ]

    steps = results.get("turbo", {}).get("steps", [])
    turbo = [
        [step["denoiser"], step["rows"], step["experts_mean"], step["ms"], step["ms"] / steps[1]["ms"]]
        for step in steps
    ]
    return (
        table("Qwen3-0.6B, ms", ["Weights", "Work", "Stretto", "llama.cpp", "Speed-up", "Share of bandwidth"], speeds)
        + table(
            f"Qwen3-0.6B, one row after {long['context']:,} tokens", ["Engine", "ms", "Against the first"], long_rows
        )
        + table(
            "SmolLM2-1.7B in int8 and Q8_0, ms",
            ["Rows", "Stretto", "Of one row", "llama.cpp", "Of one row"],
            verify_rows,
        )
        + table(
            "DiffusionGemma with six layers", ["Denoiser", "Rows", "Experts a layer", "ms", "Of a turbo step"], turbo
        )
        + table(
            "Devices, and memory in GB",
            ["Section", "Device", "Reads, GB/s", "Weights", "KV in use", "Peak", "Peak over both"],
            memory,
        )
    )


def main() -> int:
    parser = make_parser(__doc__, "cpu", [*FORMATS, "long", "verify", "start", "turbo"])
    llama_peer.add_flags(parser)
    parser.add_argument("--context", type=int, default=128, help="tokens in the cache before each pass")
    parser.add_argument("--long-context", type=int, default=4096, help="the same for the long section")
    parser.add_argument("--turns", type=int, default=2, help="runs of each engine")
    parser.add_argument("--repeats", type=int, default=3, help="timed passes in each run")
    arguments = parser.parse_args()
    sections: dict[str, Callable[[], Any]] = {
        name: partial(time_format, arguments, *pair) for name, pair in FORMATS.items()
    }
    sections["long"] = partial(time_long_context, arguments)
    sections["verify"] = partial(time_verification, arguments)
    sections |= {"start": partial(time_start, arguments), "turbo": partial(time_turbo, arguments)}
    return run_sections(arguments, sections, tables)


if __name__ == "__main__":
    sys.exit(main())
