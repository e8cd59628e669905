"""Each page's Python blocks run, in order, as a reader would paste them into a new interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import convdispatch as cd

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\b.*\n((?:.*\n)*?)\1```", re.MULTILINE)


def extract_script(markdown):
    """The page's code, on the lines that it has in the page, so that tracebacks point there."""
    script = ""
    for block in BLOCK.finditer(markdown):
        script += "\n" * (markdown.count("\n", 0, block.start(2)) - script.count("\n"))
        script += re.sub(f"(?m)^{block[1]}", "", block[2])
    return script


def run_page(markdown, directory):
    script = directory / "page.py"
    script.write_text(extract_script(markdown), encoding="utf-8")
    return subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", script],
        cwd=directory,
        env=os.environ | {"KERAS_HOME": str(directory), "MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )


PAGES = {
    page.name: text
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(text := page.read_text(encoding="utf-8"))
}


@pytest.mark.parametrize("name", PAGES)
def test_the_page_runs(name, tmp_path):
    process = run_page(PAGES[name], tmp_path)
    assert process.returncode == 0, process.stderr


def test_blocks_share_names_and_a_failure_gives_its_line(tmp_path):
    page = (
        "```python\na = 1\n```\n```py\nskipped(\n```\n- item\n  ```python\n  assert a == 2\n  ```"
    )
    error = run_page(page, tmp_path).stderr
    assert "line 9" in error and "AssertionError" in error


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?m)^::: convdispatch\.(\w+)$", reference)) >= set(cd.__all__)
