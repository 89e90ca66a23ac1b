"""What the pages link to and name exists."""

import re
import subprocess

import pytest
from manual import FENCE, PAGES, ROOT, prose


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES)
def test_named_files_exist(page):
    paths = re.findall(r"`((?:apps|bench|cmake|include|python|scripts|src|tests)/[\w./*-]+)[ `]", prose(page))
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_block_says_what_it_holds(page):
    """A command in a block of another kind would never be run."""
    tags = {tag for tag, _ in FENCE.findall((ROOT / page).read_text())}
    assert tags <= {"sh", "python", "output", "cmake", "json", "text"}


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in prose("README.md")] == []


def test_commands_in_the_text_have_real_flags(build_dir):
    """These hold placeholders, so they cannot be run."""
    spans = [span for page in PAGES for span in re.findall(r"`stretto ([a-z]+)([^`]*)`", prose(page))]
    assert spans
    for command in {command for command, _ in spans}:
        help_text = subprocess.check_output([build_dir / "stretto", command, "--help-all"], text=True)
        assert f"stretto {command} " in help_text
        flags = {flag for name, rest in spans if name == command for flag in re.findall(r"--[\w-]+", rest)}
        assert flags <= set(re.findall(r"--[\w-]+", help_text))
