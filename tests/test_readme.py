"""The examples of the README and the manual, as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lmshard
from tests.support import ROOT, library_texts, write_jsonl


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)


@pytest.mark.slow
def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus/a.jsonl", library_texts(3000))
    (commands,) = (block for block in blocks("README.md", "sh") if block.startswith("lmshard"))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["sh", "-e", "-c", commands], check=True, env=os.environ | {"PATH": path}, stdout=subprocess.DEVNULL)
    for code in blocks("README.md", "python"):
        exec(code, names := {})
    data = lmshard.open("out")
    assert names["tokens"][:999].tolist() == data.tokens("train")[:999].tolist()
    for code in blocks("docs/format.md", "python"):
        exec(code, names := {})
    document = data.documents("train")[7]
    assert (names["document"].tolist(), names["source"], names["row"]) == (
        document.tokens.tolist(),
        document.source,
        document.row,
    )


@pytest.mark.slow
def test_the_python_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus/a.jsonl", library_texts(600))
    (code,) = blocks("docs/python.md", "python")
    exec(code, names := {})
    assert (len(names["data"].documents()) > 500, names["packed"].seq_len) == (True, 2048)
    assert [path.name for path in names["files"]] == ["train.bin", "train.idx", "val.bin", "val.idx"]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == [], page
