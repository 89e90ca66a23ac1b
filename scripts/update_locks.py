#!/usr/bin/env python3
"""Writes the lock files from the environments in a build folder, which should have been installed without them.

To move to newer versions, delete the lock files and the build folder, run `make test lint`, and then run this.
"""

import argparse
import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOTICE = "# Written by scripts/update_locks.py.\n"


def conda_lock(prefix: Path) -> str:
    records = [json.loads(file.read_text()) for file in sorted((prefix / "conda-meta").glob("*.json"))]
    pins = "".join(f"  - {record['name']}={record['version']}={record['build']}\n" for record in records)
    header = f"# environment.yml as it was solved for x86-64 Linux.\n{NOTICE}"
    return f"{header}channels: [conda-forge, nodefaults]\ndependencies:\n{pins}"


def pip_lock(environments: list[Path]) -> str:
    frozen = (
        subprocess.check_output([folder / "bin" / "python", "-m", "pip", "freeze"], text=True)
        for folder in environments
    )
    pins = sorted({line.lower() for text in frozen for line in text.splitlines()})
    return "# Every package in the environments of the tests and the linters.\n" + NOTICE + "\n".join(pins) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    build = parser.parse_args().build
    (ROOT / "environment.lock.yml").write_text(conda_lock(build / "deps"))
    (ROOT / "requirements" / "lock.txt").write_text(pip_lock([build / "venv" / "test", build / "venv" / "lint"]))


if __name__ == "__main__":
    main()
