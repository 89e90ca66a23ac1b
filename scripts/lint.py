#!/usr/bin/env python3
"""Runs clang-format, clang-tidy, ruff and mypy on the project, or on the given files.

clang-tidy takes seconds a file, so a pass is remembered in the user's cache folder under a hash of all that decided it.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stretto" / "clang-tidy"
FORMATTED = {".h", ".cc", ".cuh", ".cu", ".c"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
# One SIMD target is enough, since Highway compiles the same source for each.
TIDY_FLAGS = ["-std=c++20", "-w", "-DHWY_COMPILE_ONLY_STATIC"]


def find_tool(name: str, build: Path) -> str:
    folders = [str(Path(sys.executable).parent), str(build / "venv" / "lint" / "bin"), os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(folders)) or sys.exit(f"lint: {name} is not installed")


def passes(*command: str | Path) -> bool:
    """Runs a tool, and shows its output in one piece if it fails."""
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode != 0:
        print(re.sub(r"(?m)^\d+ warnings? generated\.\n", "", result.stdout), end="", flush=True)
    return result.returncode == 0


def project_files() -> list[Path]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return sorted({ROOT / name for name in names if (ROOT / name).is_file()})


def preprocessor_flags(command: str) -> list[str]:
    """The flags that decide what the compiler reads, each as one word."""
    words = shlex.split(command.replace(" -isystem ", " -isystem"))
    return [word for word in words if word.startswith(("-I", "-isystem", "-D", "-U"))]


@functools.cache
def included_names(file: Path) -> list[str]:
    return INCLUDE.findall(file.read_text(encoding="utf-8"))


class ClangTidy:
    def __init__(self, build: Path) -> None:
        self.build = build
        self.tool = find_tool("clang-tidy", build)
        database = build / "compile_commands.json"
        if not database.exists():
            sys.exit(f"lint: {database} is missing; `make lint` creates it")
        self.known_flags = {
            Path(entry["file"]).resolve(): preprocessor_flags(entry["command"])
            for entry in json.loads(database.read_text())
        }
        # A file that this build leaves out sees every folder that the others see, CUDA's and the tests'.
        folders = {flag for flags in self.known_flags.values() for flag in flags if flag.startswith(("-I", "-isystem"))}
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        if nvcc:
            folders.add(f"-isystem{Path(nvcc).resolve().parent.parent / 'include'}")
        self.other_flags = sorted(folders | {f"-I{ROOT / 'tests'}"})
        self.has_cuda = nvcc is not None
        version = subprocess.check_output([self.tool, "--version"], text=True)
        settings = [(ROOT / name).read_text() for name in (".clang-tidy", "environment.yml")]
        self.settings = [*re.findall(r"version \S+", version), *settings]

    def flags(self, source: Path) -> list[str]:
        return TIDY_FLAGS + self.known_flags.get(source, self.other_flags)

    def inputs(self, source: Path) -> set[Path]:
        """The source and every header of the project that it may include."""
        folders = [Path(flag.removeprefix("-I")) for flag in self.flags(source) if flag.startswith("-I")]
        found, pending = {source}, [source]
        while pending:
            file = pending.pop()
            candidates = (folder / name for name in included_names(file) for folder in (file.parent, *folders))
            headers = {path.resolve() for path in candidates if path.is_file()} - found
            found |= headers
            pending += headers
        return found

    def sources_for(self, files: Sequence[Path]) -> list[Path]:
        """The sources among `files`, and one more for each header that none of them includes."""
        sources = [file for file in files if file.suffix == ".cc"]
        unseen = {file for file in files if file.suffix == ".h"}.difference(*map(self.inputs, sources))
        for source in self.known_flags:
            if unseen and source.suffix == ".cc" and source.exists() and unseen & self.inputs(source):
                sources.append(source)
                unseen -= self.inputs(source)
        return sources

    def key(self, source: Path) -> str:
        def portable(text: str | Path) -> str:
            return str(text).replace(str(self.build), "<build>").replace(str(ROOT), "<root>")

        # environment.yml stands for the libraries, wherever they are installed.
        flags = [portable(flag) for flag in self.flags(source) if not flag.startswith("-isystem")]
        contents = sorted((portable(file), file.read_text(encoding="utf-8")) for file in self.inputs(source))
        return hashlib.sha256(json.dumps([self.settings, portable(source), flags, contents]).encode()).hexdigest()

    def check(self, source: Path) -> bool:
        if not self.has_cuda and "cuda" in source.relative_to(ROOT).parts:
            print(f"lint: clang-tidy skips {source.relative_to(ROOT)}, which needs the CUDA toolkit")
            return True
        marker = CACHE / self.key(source)
        if marker.exists():
            return True
        if not passes(self.tool, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", source, "--", *self.flags(source)):
            return False
        CACHE.mkdir(parents=True, exist_ok=True)
        marker.touch()
        return True


def lint_cpp(files: Sequence[Path], build: Path, jobs: int) -> Iterable[bool]:
    yield passes(find_tool("clang-format", build), "--dry-run", "--Werror", *files)
    tidy = ClangTidy(build)
    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(tidy.check, tidy.sources_for(files))


def lint_python(files: Sequence[Path], build: Path) -> Iterable[bool]:
    ruff = find_tool("ruff", build)
    yield passes(ruff, "check", *files)
    yield passes(ruff, "format", "--diff", *files)
    typed = [file for file in files if "tests" not in file.relative_to(ROOT).parts]
    # A folder at a time, since scripts in different folders may share a name.
    for folder in sorted({file.parent for file in typed}):
        yield passes(find_tool("mypy", build), *(file for file in typed if file.parent == folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: every file that git does not ignore")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a configured build folder")
    parser.add_argument("--jobs", type=int, help="default: one per core, or one if files are given")
    arguments = parser.parse_args()
    files = [file.resolve() for file in arguments.files] or project_files()
    for file in files:
        if not file.is_file() or not file.is_relative_to(ROOT):
            parser.error(f"{file} is not a file of the project")

    build = arguments.build.resolve()
    results: list[bool] = []
    if python := [file for file in files if file.suffix in {".py", ".pyi"}]:
        results += lint_python(python, build)
    if cpp := [file for file in files if file.suffix in FORMATTED]:
        results += lint_cpp(cpp, build, arguments.jobs or (1 if arguments.files else os.cpu_count() or 1))
    print(f"lint: {len(cpp)} C++ and {len(python)} Python files, {results.count(False) or 'no'} failed checks")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
