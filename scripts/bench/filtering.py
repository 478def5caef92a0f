"""Keeping a tenth of a parquet corpus with --where, beside keeping all of it."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scripts.bench.harness import Bench, Results

ROWS_A_GROUP = 1000  # as in FineWeb
CONDITIONS = ("int_score >= 9", "score > 0.8 and meta.lang in ('en', 'de')")


def measure(bench: Bench) -> Results:
    source = _scored(bench)
    everything = bench.tokenize(source, bench.gpt2)
    for condition in CONDITIONS:
        start, whole, part = bench.medians(
            [*everything, "--max-docs", 9], everything, [*everything, "--where", condition]
        )
        accounting = json.loads((bench.out / "manifest.json").read_text())["accounting"]
        yield {
            "where": condition,
            "share kept": accounting["documents"] / accounting["records"],
            "seconds": part,
            "keeping all": whole,
            "ratio": part / whole,
            "seconds to start": start,  # which both pay, and which a larger corpus would hide
            "ratio after the start": (part - start) / (whole - start),
        }


def _scored(bench: Bench) -> Path:
    """The corpus with random scores, so that the kept rows lie in every page and no page can be passed over."""
    folder = bench.scratch / "scored"
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for path in bench.files("parquet"):
        table = pq.read_table(path)
        languages = pa.array(random.choice(["en", "de", "fr", "zh"], len(table)))
        table = table.append_column("int_score", pa.array(random.integers(0, 10, len(table))))
        table = table.append_column("score", pa.array(random.random(len(table), np.float32)))
        table = table.append_column("meta", pa.StructArray.from_arrays([languages], ["lang"]))
        pq.write_table(table, folder / path.name, row_group_size=ROWS_A_GROUP)
    return folder
