#!/usr/bin/env python3
"""Rewrites what is generated from the option table: the tables of docs/options.md, and Python's typed options.

The typed statistics come from that page's own tables. With --check, it only says whether both files are current.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "options.md"
MODULE = ROOT / "python" / "stretto" / "_options.py"
MARK = "<!-- Between these marks: written by scripts/update_options_page.py -->\n"

TYPES = {
    "boolean": "bool",
    "integer": "int",
    "number": "float",
    "string": "str",
    "string or list": "str | Sequence[str]",
}
# The options that also take a word or a list.
WIDER_TYPES = {"id": "Any", "draft_tree_size": "int | str", "turbo_threshold": "float | Sequence[float]"}

HEADER = '''"""The types of a request's options and statistics. Written by scripts/update_options_page.py."""

from collections.abc import Sequence
from typing import Any, TypedDict


class Options(TypedDict, total=False):
    """docs/options.md describes them. None leaves one unset."""

    messages: Sequence[Any] | None
    prompt: str | None
    prompt_token_ids: Any
'''
STATISTICS_HEADER = '''

class Statistics(TypedDict, total=False):
    """docs/options.md says which of them each method gives."""

'''


def typed_names(tables: str) -> Iterator[tuple[str, str]]:
    """From rows that start with names in backquotes, and then a type."""
    for names, kind in re.findall(r"(?m)^\| (`[^|]*) \| ([\w ]+) \|", tables):
        for name in re.findall(r"`(\w+)`", names):
            yield name, WIDER_TYPES.get(name) or TYPES.get(kind, "Any")


def write_module(tables: str, statistics: str) -> str:
    options = "".join(f"    {name}: {kind}{'' if kind == 'Any' else ' | None'}\n" for name, kind in typed_names(tables))
    return (
        HEADER
        + options
        + STATISTICS_HEADER
        + "".join(f"    {name}: {kind}\n" for name, kind in dict(typed_names(statistics)).items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the folder that holds stretto")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    tables = subprocess.check_output([arguments.build / "stretto", "options"], encoding="utf-8")
    before, _, after = PAGE.read_text(encoding="utf-8").split(MARK)
    files = {
        PAGE: MARK.join([before, f"\n{tables.strip()}\n\n", after]),
        MODULE: write_module(tables, after.split("\n## Statistics\n")[1]),
    }
    for file, current in files.items():
        if not arguments.check:
            file.write_text(current, encoding="utf-8")
        elif current != file.read_text(encoding="utf-8"):
            sys.exit(f"{file} is out of date: run {__file__}")


if __name__ == "__main__":
    main()
