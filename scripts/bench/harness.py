"""Timing whole commands, and the inputs that the sections share."""

import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tests import vocabularies

Results = Iterator[dict[str, Any]]
LMSHARD = [sys.executable, "-m", "lmshard"]
PEERS = [sys.executable, "-m", "scripts.bench.peers"]


def clocked(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def output(*command: object) -> Any:
    """The JSON on the last line that a command prints."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    last = done.stdout.strip().rpartition("\n")[2]
    return json.loads(last) if last.startswith("{") else None


def private_mb(pid: int | str = "self") -> float:
    """Anonymous resident memory. It counts the pages that a worker shares with its driver too."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1000 for line in lines if line.startswith("RssAnon")), 0)


@dataclass
class Bench:
    corpus: Path
    scratch: Path
    repeats: int
    baseline: Path | None
    llama2: Path | None
    web: Path | None = None

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    def files(self, form: str = "jsonl") -> list[Path]:
        return sorted(self.folder(form).iterdir())

    def folder(self, form: str) -> Path:
        """The corpus in that form. The gzip files are made from the JSON Lines."""
        if form != "gz":
            return self.corpus / form
        if not (self.scratch / form).exists():
            (self.scratch / form).mkdir()
            for path in self.files():
                (self.scratch / form / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 6))
        return self.scratch / form

    def copies(self, count: int, form: str = "jsonl") -> str:
        """A list that names each file so many times. A folder of copies would give each once."""
        listing = self.scratch / f"{count}-copies-{form}.txt"
        listing.write_text("".join(f"{path.resolve()}\n" for path in self.files(form)) * count)
        return f"@{listing}"

    def texts(self) -> Iterator[str]:
        for path in self.files():
            with open(path, "rb") as file:
                yield from (json.loads(line)["text"] for line in file)

    def clear(self) -> None:
        """No run pays for removing, or flushing, what the one before wrote."""
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()

    def seconds(self, *command: object) -> float:
        self.clear()
        return clocked(lambda: output(*command))

    def cpu_seconds(self, *command: object) -> float:
        before = os.times()
        self.seconds(*command)
        after = os.times()
        return after.children_user + after.children_system - before.children_user - before.children_system

    def medians(self, *commands: list[Any], of_cpu: bool = False) -> list[float]:
        """The commands take turns, so that a slow spell of the machine falls on all of them."""
        measure = self.cpu_seconds if of_cpu else self.seconds
        rounds = [[measure(*command) for command in commands] for _ in range(self.repeats)]
        return [statistics.median(times) for times in zip(*rounds)]

    def tokenize(self, source: Path | str, tokenizer: object, *flags: object) -> list[Any]:
        return [*LMSHARD, "tokenize", source, "-o", self.out, "--tokenizer", tokenizer, *flags]

    def warmed(self, tokenizer: Any) -> Any:
        """The first use of a tokenizer fills lmshard's cache, and is left out."""
        self.seconds(*self.tokenize(self.files()[0], tokenizer, "--max-docs", 9))
        return tokenizer

    @cached_property
    def gpt2(self) -> Path:
        from huggingface_hub import hf_hub_download

        return self.warmed(
            Path(shutil.copy(hf_hub_download(vocabularies.GPT2, "tokenizer.json"), self.scratch / "gpt2.json"))
        )

    @cached_property
    def qwen(self) -> Path:
        return self.warmed(vocabularies.qwen(self.scratch / "qwen.json"))

    @cached_property
    def dataset(self) -> Path:
        """The corpus with GPT-2."""
        self.seconds(*self.tokenize(self.corpus / "jsonl", self.gpt2, "--val-tokens", 0))
        return self.out.rename(self.scratch / "dataset")
