#!/usr/bin/env python3
"""Checks the syntax of each C++ file that a configured build folder would compile, and writes no object."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("flags", nargs="*", help="more flags for the compiler, after --")
    parser.add_argument("--only", default="", help="a text that a file's path must hold")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    launcher = os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", "").split()  # The database leaves it out.

    def passes(entry: dict[str, str]) -> bool:
        command = [*launcher, *shlex.split(entry["command"]), "-fsyntax-only", *arguments.flags]
        done = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True, check=False)
        print(done.stderr, end="", flush=True)
        return done.returncode == 0

    database = json.loads((arguments.build / "compile_commands.json").read_text())
    entries = [entry for entry in database if arguments.only in entry["file"]]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = sum(pool.map(passes, entries))
    print(f"syntax: {passed} of {len(entries)} files pass")
    return 0 if entries and passed == len(entries) else 1


if __name__ == "__main__":
    sys.exit(main())
