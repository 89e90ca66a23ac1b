#!/usr/bin/env python3
"""Checks that includes point down the layers, and that no folder under src has grown too large."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"/]+)/[^"]*"', re.MULTILINE)
MAX_SOURCES = 20  # In one folder, headers aside.


def read_layers(root: Path) -> list[Path]:
    """From the bottom up, as the top CMakeLists.txt lists them."""
    listing = re.search(r"foreach\(layer IN ITEMS (.*?)\)", (root / "CMakeLists.txt").read_text(), re.DOTALL)
    assert listing is not None
    return [root / name for name in listing[1].split()]


def find_faults(root: Path) -> Iterator[str]:
    layers = read_layers(root)
    height = {layer.name: index for index, layer in enumerate(layers)}
    for folder in sorted((root / "src").iterdir()):
        if folder not in layers:
            yield f"{folder.relative_to(root)} is not among the layers of CMakeLists.txt"

    # The public headers lie below every layer, and so include none.
    for index, layer in [(-1, root / "include"), *enumerate(layers)]:
        for file in sorted(file for file in layer.rglob("*") if file.suffix in {".h", ".cc", ".cuh", ".cu"}):
            for included in INCLUDE.findall(file.read_text(encoding="utf-8")):
                if height.get(included, -1) > index:
                    yield f"{file.relative_to(root)} includes a header of {included}, which lies above it"

    sources = Counter(file.parent for file in (root / "src").rglob("*") if file.suffix in {".cc", ".cu"})
    for folder, count in sorted(sources.items()):
        if count > MAX_SOURCES:
            yield f"{folder.relative_to(root)} holds {count} source files; split it by kind"


def main() -> int:
    faults = list(find_faults(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT))
    for fault in faults:
        print(f"layers: {fault}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
