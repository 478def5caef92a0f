"""The examples of the README and the manual, as they are printed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmshard
from tests.support import ROOT, conversations, library_texts, run, write, write_jsonl


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)


def shell(commands, folder):
    """What they print."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.check_output(["sh", "-e", "-c", commands], cwd=folder, env=environment, text=True)


@pytest.mark.slow
def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus/a.jsonl", library_texts(3000))
    (commands,) = (block for block in blocks("README.md", "sh") if block.startswith("lmshard"))
    shell(commands, tmp_path)
    names = {}
    for code in blocks("README.md", "python"):
        exec(code, names)
    assert names["batch"]["input_ids"].shape == (32, 2048)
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
def test_the_python_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus/a.jsonl", library_texts(600))
    exec("".join(blocks("docs/commands.md", "python")), names := {})
    assert [document.text for document in names["small"].documents()] == [f"{t}<|endoftext|>" for t in names["texts"]]
    assert (len(names["data"].documents()) > 500, names["packed"].seq_len) == (True, 2048)
    assert [path.name for path in names["files"]] == ["train.bin", "train.idx", "val.bin", "val.idx"]


@pytest.mark.slow
def test_the_walk_through(tmp_path):
    page = (ROOT / "docs/walkthrough.md").read_text()
    for name, code in zip(
        re.findall(r"this as\s+`(\w+\.py)`", page), blocks("docs/walkthrough.md", "python"), strict=True
    ):
        (tmp_path / name).write_text(code)
    printed = [shell(commands, tmp_path) for commands in blocks("docs/walkthrough.md", "sh")]
    _, summary, stopped, resumed, ranks, shown = (text.splitlines() for text in printed)
    assert any(line.endswith("written + 0 skipped") for line in summary)
    assert (len(stopped), len(resumed), stopped[3:]) == (5, 4, resumed[:2])
    assert samples(ranks[0]) + samples(ranks[1]) == samples(resumed[3])
    assert f"sample {samples(stopped[4])[0]} of" in shown[0]


def samples(line):
    return json.loads(line.partition("samples ")[2])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"](docs/{page.name})" not in readme] == []


def test_the_source_names_only_pages_that_exist():
    files = [path for folder in ("lmshard", "configs", "scripts") for path in (ROOT / folder).rglob("*")]
    texts = (path.read_text() for path in files if path.is_file() and path.suffix in ("", ".py", ".yaml"))
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def follow(name, folder):
    """Save a page's YAML files, run its commands and then its Python blocks, and return their variables."""
    for file, text in zip(re.findall(r"this as `(\w+\.yaml)`", (ROOT / name).read_text()), blocks(name, "yaml")):
        write(folder / file, text)
    shell("\n".join(blocks(name, "sh")), folder)
    names = {}
    for code in blocks(name, "python"):
        exec(code, names)
    return names


@pytest.mark.slow
def test_the_page_on_selecting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [
        {"id": n, "url": f"https://spam.example/{n}", "score": n % 5, "meta": {"lang": "en"}, "text": text}
        for n, text in enumerate(library_texts(1500))
    ]
    write_jsonl(tmp_path / "crawl/a.jsonl", records[:1400])
    write_jsonl(tmp_path / "crawl-new/a.jsonl", records[1300:])
    write_jsonl(tmp_path / "math.jsonl", conversations(270)[:50])
    write_jsonl(tmp_path / "general.jsonl", conversations(270)[50:])
    write(tmp_path / "copies.txt", "3\n4\n")
    pq.write_table(pa.table({"id": range(1400), "quality": [n % 10 / 10 for n in range(1400)]}), "quality.parquet")
    follow("docs/select.md", tmp_path)
    for folder, field in (("web", "copy"), ("by-quality", "quality"), ("both", "_part"), ("mix-2k", "_part")):
        assert len(set(lmshard.open(folder).table()[field].to_pylist())) > 1


@pytest.mark.slow
def test_the_page_on_plans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = library_texts(3000)
    for number, name in enumerate(("web", "code", "math")):
        run("tokenize", write_jsonl(tmp_path / f"{name}.jsonl", texts[number::3]), "-o", f"data/{name}")
    write_jsonl(tmp_path / "test.jsonl", texts[:5])
    names = follow("docs/plans.md", tmp_path)
    assert (names["loader"].step, names["loader"].stage) == (names["plan"].steps, "decay")
