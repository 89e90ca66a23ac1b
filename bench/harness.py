"""What the benchmark scripts share: their flags, `stretto bench`, and tables that come out as Markdown and JSON."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

Results = dict[str, Any]
Cell = str | int | float | None


def make_parser(description: str | None, name: str, sections: Sequence[str]) -> argparse.ArgumentParser:
    def section(text: str) -> str:
        if text not in sections:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(sections)}")
        return text

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", type=section, help=f"of {', '.join(sections)} (default: all)")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the folder that holds stretto")
    parser.add_argument(
        "--json", type=Path, default=ROOT / "build" / f"{name}.json", help="keeps the results, and those it had"
    )
    parser.add_argument("--tables-only", action="store_true", help="print the results that --json holds")
    return parser


def run_json(*command: object) -> Any:
    """The JSON on the last line of a command's output."""
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def stretto_bench(build: Path, **flags: object) -> Any:
    words = (word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", value))
    return run_json(build / "stretto", "bench", "--json", *words)


def table(title: str, headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """Markdown; nothing if there are no rows."""

    def show(cell: Cell) -> str:
        if isinstance(cell, float):
            return f"{cell:,.0f}" if cell >= 1000 else f"{cell:.1f}" if cell >= 20 else f"{cell:.2f}"
        return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else cell

    lines = [headings, ["---"] * len(headings), *([show(cell) for cell in row] for row in rows)]
    return f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n" if rows else ""


def run_sections(
    arguments: argparse.Namespace, sections: Mapping[str, Callable[[], Any]], tables: Callable[[Results], str]
) -> int:
    """Saves after each section, goes on after one that fails, and returns the exit status."""
    results: Results = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    status = 0
    for name in [] if arguments.tables_only else arguments.sections or sections:
        started = time.monotonic()
        results.pop(name, None)
        try:
            results[name] = sections[name]()
            print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr)
        except (subprocess.CalledProcessError, OSError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            status = 1
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(tables(results), end="")
    return status
