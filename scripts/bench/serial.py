"""The part of a run that more cores would not shorten."""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from scripts.bench.harness import LMSHARD, Bench, Results, output

CORES = 64


def measure(bench: Bench) -> Results:
    """Ten times the corpus. Serial is all time outside the stages, and the longest task of each stage."""

    def once(tokenizer: Path) -> dict[str, float]:
        log = bench.scratch / "tasks.jsonl"
        log.unlink(missing_ok=True)
        bench.clear()
        arguments = bench.tokenize(bench.copies(10), tokenizer)[len(LMSHARD) :]
        began, before = time.time(), os.times()
        output(sys.executable, "-m", "scripts.bench.logged_run", log, *arguments)
        ended, after = time.time(), os.times()
        spans = defaultdict(list)
        for stage, start, stop in map(json.loads, log.read_text().splitlines()):
            spans[stage].append((start, stop))
        in_stages = sum(max(stop for _, stop in its) - min(its)[0] for its in spans.values())
        start_up = min(spans["encode"])[0] - began
        parts = {"start-up": start_up, "driver": ended - began - in_stages - start_up}
        parts |= {f"longest {stage}": max(stop - start for start, stop in its) for stage, its in spans.items()}
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        serial = sum(parts.values())
        speed_up = cpu / (serial + (cpu - serial) / CORES)
        return {"seconds": ended - began, "CPU": cpu, **parts, "serial / CPU": serial / cpu, f"on {CORES}": speed_up}

    for name, tokenizer in (("GPT-2", bench.gpt2), ("Qwen", bench.qwen)):
        runs = [once(tokenizer) for _ in range(bench.repeats)]
        yield {"tokenizer": name} | {key: statistics.median(run[key] for run in runs) for key in runs[0]}
