#!/usr/bin/env python3
"""Installs a conda environment file into a folder, unless the folder already holds that version of it.

Uses micromamba where it is installed, and otherwise py-rattler from PyPI, in a temporary virtual environment.
"""

import argparse
import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RATTLER_REQUIREMENTS = ["py-rattler==0.30.0", "pyyaml==6.0.5"]


def run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if result.returncode != 0:
        sys.exit(result.stdout.decode(errors="replace"))


async def install_with_rattler(file: Path, prefix: Path) -> None:
    import rattler
    import yaml

    environment = yaml.safe_load(file.read_text())
    channels = [name for name in environment["channels"] if name != "nodefaults"]
    records = await rattler.solve(
        channels, environment["dependencies"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def install(file: Path, prefix: Path) -> None:
    if micromamba := shutil.which("micromamba"):
        run(micromamba, "create", "--yes", "--prefix", prefix, "--file", file)
        return
    with tempfile.TemporaryDirectory() as venv:
        python = Path(venv, "bin", "python")
        run(sys.executable, "-m", "venv", venv)
        run(python, "-m", "pip", "install", *RATTLER_REQUIREMENTS)
        run(python, __file__, "--in-rattler-venv", file, prefix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--in-rattler-venv", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    file, prefix = arguments.file.resolve(), arguments.prefix.resolve()
    if arguments.in_rattler_venv:
        asyncio.run(install_with_rattler(file, prefix))
        return

    # Beside the prefix, and empty until the install is complete, so that an interrupted one starts again.
    installed = prefix.with_name(prefix.name + ".installed")
    if prefix.exists():
        if not installed.exists():
            sys.exit(f"{prefix} exists and was not made by this script")
        if installed.read_text() == file.read_text():
            return
        shutil.rmtree(prefix)
    print(f"Installing {arguments.file} into {prefix}", file=sys.stderr)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    installed.write_text("")
    install(file, prefix)
    installed.write_text(file.read_text())


if __name__ == "__main__":
    main()
