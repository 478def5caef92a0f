"""Measure lmshard beside its peers, and print one line of JSON for each result."""

import argparse
import json
import tempfile
from pathlib import Path

from scripts.bench import (
    chat,
    excluding,
    filtering,
    finding,
    packing,
    planning,
    reading,
    scale,
    selecting,
    serial,
    stores,
    tokenizing,
)
from scripts.bench.harness import Bench

SECTIONS = {
    "tokenize": tokenizing.against_peers,
    "copies": tokenizing.five_copies,
    "bytes": tokenizing.strings_against_bytes,
    "one-file": tokenizing.one_compressed_file,
    "serial": serial.measure,
    "engines": tokenizing.against_the_reference,
    "growth": tokenizing.at_ten_times_the_input,
    "shuffle": tokenizing.shuffle_and_dry_run,
    "dedup": tokenizing.dedup,
    "where": filtering.measure,
    "select": selecting.measure,
    "annotate": selecting.annotating,
    "read": reading.warm,
    "read-earlier": reading.against_earlier,
    "cold": reading.cold,
    "huge": reading.huge,
    "plan": planning.measure,
    "store-read": stores.reading,
    "store-write": stores.writing,
    "exclude": excluding.measure,
    "find": finding.measure,
    "pack": packing.measure,
    "balance": packing.balancing,
    "chat": chat.measure,
    "scale": scale.measure,
}

parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
parser.add_argument("corpus", type=Path, help="a folder with the same documents under jsonl/, zst/ and parquet/")
parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; all by default")
parser.add_argument("--baseline", type=Path, help="a script to compare with, run as SCRIPT TOKENIZER EOS OUT FILE...")
parser.add_argument("--llama2", type=Path, help="a Llama 2 tokenizer.json")
parser.add_argument("--web", type=Path, help="a JSON Lines file of web text, for the section bytes")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--chart", type=Path, help="draw the tokenize section to this SVG file")
args = parser.parse_args()
if unknown := set(args.sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown.pop()}")

with tempfile.TemporaryDirectory(dir=args.corpus.absolute().parent) as scratch:
    bench = Bench(args.corpus.absolute(), Path(scratch), args.repeats, args.baseline, args.llama2, args.web)
    for section in args.sections or SECTIONS:
        results = []
        for result in SECTIONS[section](bench):
            results.append(
                {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in result.items()}
            )
            print(json.dumps({"section": section} | results[-1]), flush=True)
        if section == "tokenize" and args.chart:
            tokenizing.draw(results, args.chart)
