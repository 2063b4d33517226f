"""Runs every ```sh and ```python block of the manual, each page in its own empty directory."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name)
def test_code_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, source in extract_code_blocks(page):
        if language == "python":
            exec(compile(source, page.name, "exec"), namespace)
            continue
        for arguments in filter(
            None, (shlex.split(line, comments=True) for line in source.replace("\\\n", " ").splitlines())
        ):
            assert arguments[0] == "tomoscope"
            process = cli(*arguments[1:])
            assert process.status == 0, f"{shlex.join(arguments)}: {process.err}"


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("models/*.md")], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
