#!/usr/bin/env python3
"""Draws the time of a pass against its rows as SVG, from the JSON of gpu.py or cpu.py."""

import argparse
import html
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import Results

WIDTH, HEIGHT = 750, 400
LEFT, RIGHT, TOP, BOTTOM = 56, 540, 44, 352
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#555555", "#e69f00"]


@dataclass
class Line:
    label: str
    colour: str
    points: list[tuple[int, float]]  # Rows and milliseconds.
    peer: bool = False


def read_lines(results: Results, runs: list[Results]) -> Iterator[Line]:
    colours = iter(COLOURS)
    for index, (run, colour) in enumerate(zip(runs, colours, strict=False)):
        passes = run["passes"]
        weights = "BF16" if run["quantize"] == "none" else run["quantize"]
        # A format that is timed again beside another of llama.cpp's is drawn once.
        if "peer" not in run or all(earlier["quantize"] != run["quantize"] for earlier in runs[:index]):
            yield Line(f"Stretto {weights}", colour, [(row["rows"], row["ms"]) for row in passes])
        if "peer" in run:
            kind = run["peer"].partition(", ")[2]
            yield Line(f"llama.cpp {kind}", colour, [(row["rows"], row["peer_ms"]) for row in passes], peer=True)
    for (name, times), colour in zip(results.get("pytorch", {}).get("ms", {}).items(), colours, strict=False):
        yield Line(f"PyTorch BF16, {name}", colour, [(int(rows), ms) for rows, ms in times["passes"].items()], True)


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{html.escape(words)}</text>'


def draw(title: str, lines: list[Line]) -> Iterator[str]:
    """Rows are on a logarithmic scale, and time on a linear one from zero."""
    rows = sorted({count for line in lines for count, _ in line.points})
    slowest = max(ms for line in lines for _, ms in line.points)
    power = 10 ** math.floor(math.log10(slowest / 8))
    step = next(factor * power for factor in (1, 2, 5, 10) if 8 * factor * power >= slowest)
    ticks = math.ceil(slowest / step)

    def x(count: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log2(count) / math.log2(max(rows[-1], 2))

    def y(ms: float) -> float:
        return float(BOTTOM - (BOTTOM - TOP) * ms / (ticks * step))

    def path(line: Line, points: list[tuple[float, float]]) -> str:
        style = f'fill="none" stroke="{line.colour}" stroke-width="2"' + (' stroke-dasharray="5 4"' * line.peer)
        return f'<polyline points="{" ".join(f"{a:.1f},{b:.1f}" for a, b in points)}" {style}/>'

    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" style="font: 13px sans-serif">'
    yield f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>'
    yield text(LEFT, 24, title, "start")
    yield text((LEFT + RIGHT) / 2, HEIGHT - 10, "rows in the pass")
    for ms in (tick * step for tick in range(ticks + 1)):
        yield f'<path d="M{LEFT} {y(ms):.1f}H{RIGHT}" stroke="#dddddd"/>'
        yield text(LEFT - 8, y(ms) + 4, f"{ms:g}", "end")
    for count in rows:
        yield text(x(count), BOTTOM + 18, str(count))
    for index, line in enumerate(lines):
        yield path(line, [(x(count), y(ms)) for count, ms in line.points])
        for count, ms in line.points:
            yield f'<circle cx="{x(count):.1f}" cy="{y(ms):.1f}" r="3" fill="{line.colour}"/>'
        key = TOP + 22 * index
        yield path(line, [(RIGHT + 12, key), (RIGHT + 34, key)])
        yield text(RIGHT + 39, key + 4, line.label, "start")
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.json.read_text())
    runs = [run for run in results.values() if "passes" in run]
    if not runs:
        parser.error(f"{arguments.json} holds no passes")
    context = min(run["passes"][0]["context"] for run in runs)
    runs = [run for run in runs if run["passes"][0]["context"] == context]
    title = f"ms a pass: {runs[0]['model']}, {context:,} tokens of context, {runs[0]['device']}"
    arguments.svg.write_text("\n".join(draw(title, list(read_lines(results, runs)))) + "\n")


if __name__ == "__main__":
    main()
