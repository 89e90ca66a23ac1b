#!/usr/bin/env python3
"""Rewrites the tables of docs/options.md from the option table. With --check, only says whether they are current."""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "options.md"
MARK = "<!-- Between these marks: written by scripts/update_options_page.py -->\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the folder that holds stretto")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    tables = subprocess.check_output([arguments.build / "stretto", "options"], encoding="utf-8")
    text = PAGE.read_text(encoding="utf-8")
    before, _, after = text.split(MARK)
    current = MARK.join([before, f"\n{tables.strip()}\n\n", after])
    if not arguments.check:
        PAGE.write_text(current, encoding="utf-8")
    elif current != text:
        sys.exit(f"{PAGE} is out of date: run {__file__}")


if __name__ == "__main__":
    main()
