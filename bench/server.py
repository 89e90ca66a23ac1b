#!/usr/bin/env python3
"""Measures `stretto serve`: speed under load, fairness to a short request, and what HTTP adds to `stretto batch`.

Flags that this script does not know go to both commands, such as --threads 2 or --draft-kind none.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Request = dict[str, Any]
TOPICS = ["rivers", "compilers", "bread", "glaciers", "chess", "bridges", "bees", "radio"]


@dataclass
class Timing:
    tokens: int
    first_token_seconds: float


def make_requests(count: int, tokens: int) -> list[Request]:
    questions = (f"Question {index}: write an essay about {TOPICS[index % len(TOPICS)]}." for index in range(count))
    return [
        {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "ignore_eos": True, "seed": 1}
        for text in questions
    ]


@contextlib.contextmanager
def serving(stretto: str, flags: list[str]) -> Iterator[tuple[int, int]]:
    """Gives the port and the process id."""
    # Nothing reads the log once the port is known, so a line for each request would fill the pipe.
    command = [stretto, "serve", "--port", "0", "--log-level", "error", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if found := re.search(r"at http://\S+:(\d+)$", line):
                    yield int(found[1]), process.pid
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            process.terminate()


def call(port: int, request: Request, stream: bool) -> Timing:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        body = request | {"stream": stream, "stream_options": {"include_usage": True}}
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        # The server sends no chunk before the first text. Parsing only the last keeps the client's own cost low.
        text = response.readline()
        first = time.perf_counter() - start
        while part := response.read1():
            text += part
    last = text.split(b"data: ")[-2] if stream else text
    return Timing(json.loads(last)["usage"]["completion_tokens"], first)


def run_clients(port: int, requests: list[Request], clients: int, stream: bool) -> tuple[float, list[Timing]]:
    """Each client sends its next request when its last has ended. Gives the seconds that all took."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        timings = list(pool.map(lambda request: call(port, request, stream), requests))
    return time.perf_counter() - start, timings


def run_batch(batch: "subprocess.Popen[str]", requests: list[Request]) -> float:
    assert batch.stdin and batch.stdout
    start = time.perf_counter()
    print(*map(json.dumps, requests), sep="\n", file=batch.stdin, flush=True)
    for _ in requests:
        if "error" in (result := json.loads(batch.stdout.readline())):
            raise RuntimeError(result["error"])
    return time.perf_counter() - start


def cpu_ticks(pid: int) -> tuple[int, int]:
    """The CPU time of the threads that have ended, which in the server are the connections', and of all."""

    def ticks(folder: Path) -> int:
        return sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:13]))

    time.sleep(0.5)  # For the last connections to close.
    process = Path(f"/proc/{pid}")
    return ticks(process) - sum(map(ticks, (process / "task").iterdir())), ticks(process)


def measure_load(args: argparse.Namespace, flags: list[str]) -> None:
    print("| Clients | Tokens/s, median (range) | First token, median | First token, slowest |\n|---|---|---|---|")
    with serving(args.stretto, [*flags, "--parallel", str(max(args.clients))]) as (port, _):
        call(port, make_requests(1, args.tokens)[0], stream=True)
        for clients in args.clients:
            requests = make_requests(max(clients, 4), args.tokens)
            rounds = [run_clients(port, requests, clients, stream=True) for _ in range(args.rounds)]
            rates = [sum(timing.tokens for timing in timings) / seconds for seconds, timings in rounds]
            waits = [1000 * timing.first_token_seconds for _, timings in rounds for timing in timings]
            print(
                f"| {clients} | {statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
                f" | {statistics.median(waits):.0f} ms | {max(waits):.0f} ms |",
                flush=True,
            )


def measure_fairness(args: argparse.Namespace, flags: list[str]) -> None:
    """A long prompt runs alone, and then again with a short request arriving part of the way through it."""
    short = make_requests(1, 8)[0]
    long = short | {"messages": [{"role": "user", "content": " word" * 3970}], "max_tokens": 1}
    print("| Short arrives after | Its first token | Alone | The long prompt | Alone | Change |\n" + "|---" * 6 + "|")
    with serving(args.stretto, flags) as (port, _), ThreadPoolExecutor(1) as pool:

        def wait(request: Request) -> float:
            return call(port, request, stream=True).first_token_seconds

        wait(long)
        for turn in range(args.rounds):
            short_alone, long_alone, share = wait(short), wait(long), (turn + 0.5) / args.rounds * 0.9
            running = pool.submit(wait, long)
            time.sleep(share * long_alone)
            short_behind, long_shared = wait(short), running.result()
            print(
                f"| {share:.0%} | {short_behind:.2f} s | {short_alone:.2f} s | {long_shared:.2f} s | {long_alone:.2f} s"
                f" | {long_shared / long_alone - 1:+.1%} |",
                flush=True,
            )


def measure_overhead(args: argparse.Namespace, flags: list[str]) -> None:
    """Both programs stay loaded and take turns, so that loading is left out and drift falls on all alike."""
    clients = 8
    requests, flags = make_requests(clients, args.tokens), [*flags, "--parallel", str(clients)]
    pipe = subprocess.PIPE
    with (
        serving(args.stretto, flags) as (port, server_pid),
        subprocess.Popen([args.stretto, "batch", *flags, "-"], stdin=pipe, stdout=pipe, text=True) as batch,
    ):
        ways = {
            "batch": lambda: run_batch(batch, requests),
            "HTTP": lambda: run_clients(port, requests, clients, stream=False)[0],
            "HTTP, streamed": lambda: run_clients(port, requests, clients, stream=True)[0],
        }
        names = list(ways)
        seconds: dict[str, list[float]] = {name: [] for name in names}
        for name in names[:2]:
            ways[name]()
        before = cpu_ticks(server_pid)  # Loading has threads that end too.
        for turn in range(args.rounds):
            for name in names[turn % 3 :] + names[: turn % 3]:
                seconds[name].append(ways[name]())
        connections, total = (now - then for now, then in zip(cpu_ticks(server_pid), before, strict=True))
    print("| Way | Fastest | Median | Over batch in the same round: median (quartiles) |\n|---|---|---|---|")
    for name, times in seconds.items():
        low, middle, high = statistics.quantiles(a / b - 1 for a, b in zip(times, seconds["batch"], strict=True))
        over = "" if name == "batch" else f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"
        print(f"| {name} | {min(times):.3f} s | {statistics.median(times):.3f} s | {over} |")
    print(f"\nThe connections' threads took {connections / total:.1%} of the server's CPU time.")


def main() -> None:
    measures = {"load": measure_load, "fairness": measure_fairness, "overhead": measure_overhead}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--stretto", default="build/stretto")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32], help="for load")
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 1000), metavar="N")
    args, flags = parser.parse_known_args()
    print(f"Load average before: {os.getloadavg()[0]:.1f}\n")
    # The rounds repeat their prompts, which must not come from the cache.
    measures[args.measure](args, ["--model", args.model, "--no-prefix-cache", *flags])


if __name__ == "__main__":
    main()
