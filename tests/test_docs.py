"""Runs each page's Python blocks in order, on the CPU, and follows its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import machine

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])}


def script(page):
    """The page with all but its Python blocks blanked, so that tracebacks give its line numbers."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        fence = line.startswith("```")
        lines.append(line if inside and not fence else "")
        inside = line == "```python" if fence else inside
    return "\n".join(lines)


@pytest.mark.skipif(machine.ON_GPU, reason="the samples run on the CPU")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if script(page).strip()])
def test_samples_run(name, tmp_path):
    # In a process of its own: samples start process groups, register functions and save files.
    sample = tmp_path / "sample.py"
    sample.write_text(script(PAGES[name]))
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, sample]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
