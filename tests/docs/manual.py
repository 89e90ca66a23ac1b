"""Reads the pages of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page: str, language: str) -> list[str]:
    return [text for tag, text in FENCE.findall((ROOT / page).read_text()) if tag == language]


def commands(page: str) -> list[str]:
    """The shell commands, in order. One that goes on over several lines indents all but the first."""
    return [command for text in blocks(page, "sh") for command in re.findall(r"(?m)^\S.*(?:\n[ \t]+.*)*", text)]


def prose(page: str) -> str:
    return FENCE.sub("", (ROOT / page).read_text())
