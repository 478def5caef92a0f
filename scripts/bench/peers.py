"""What lmshard is compared with, each as a command of its own."""

import json
import sys
import time
from collections import Counter
from multiprocessing import Pool
from pathlib import Path

import numpy as np


def datatrove(source: str, tokenizer: str, out: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader, ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = (ParquetReader if any(Path(source).glob("*.parquet")) else JsonlReader)(source)
    writer = DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([reader, writer], tasks=2, workers=2, logging_dir=f"{out}/logs", start_method="fork").run()


def _apply_template(lines: list[bytes]) -> np.ndarray:
    rows = (_tokenizer.apply_chat_template(json.loads(line)["messages"])["input_ids"] for line in lines)
    return np.array([token for row in rows for token in row], np.uint32)


def chat_loop(source: str, tokenizer: str, out: str) -> None:
    """On two cores, and with no masks."""
    from transformers import AutoTokenizer

    global _tokenizer
    _tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    lines = Path(source).read_bytes().splitlines()
    with Pool(2) as pool:
        tokens = np.concatenate(pool.map(_apply_template, [lines[at : at + 500] for at in range(0, len(lines), 500)]))
    Path(out).mkdir()
    np.save(Path(out, "tokens.npy"), tokens)


def trl_pack(source: str, length: str) -> None:
    """`datasets` writes the result beside the source."""
    from datasets import load_from_disk
    from trl.data_utils import pack_dataset

    pack_dataset(load_from_disk(source), int(length), "bfd_split")


def engines(source: str, tokenizer: str) -> None:
    """Strings and fastokens, as in lmshard, beside Arrow buffers and gigatoken. They take turns, on one thread."""
    from lmshard.runner.process import configure_libraries, keep_freed_memory

    configure_libraries()
    keep_freed_memory()
    import awkward
    import fastokens
    import gigatoken
    import msgspec
    import pyarrow as pa
    import pyarrow.json as pj

    fast, giga = fastokens.Tokenizer.from_file(tokenizer), gigatoken.Tokenizer(tokenizer)
    decoder = msgspec.json.Decoder(msgspec.defstruct("Record", [("text", str)], gc=False))
    reading = pj.ReadOptions(use_threads=False, block_size=64 << 20)
    only_text = pj.ParseOptions(pa.schema([("text", pa.large_string())]), unexpected_field_behavior="ignore")

    def strings(lines: bytes) -> None:
        fast.encode_batch_flat([record.text for record in decoder.decode_lines(lines)])

    def buffers(lines: bytes) -> None:
        giga.encode_batch(awkward.from_arrow(pj.read_json(pa.BufferReader(lines), reading, only_text)[0].chunk(0)))

    for encode in strings, buffers:
        encode(b'{"text": "What is done once is not timed."}')
    costs: Counter[str] = Counter()
    for text in "new", "repeated":
        with open(source, "rb") as file:
            while lines := file.read(2 << 20) + file.readline():
                for encode in strings, buffers:
                    began = time.process_time_ns()
                    encode(lines)
                    costs[f"{encode.__name__}, {text}"] += time.process_time_ns() - began
    print(json.dumps({name: cost / Path(source).stat().st_size for name, cost in costs.items()}))


if __name__ == "__main__":
    {"datatrove": datatrove, "chat-loop": chat_loop, "trl-pack": trl_pack, "engines": engines}[sys.argv[1]](
        *sys.argv[2:]
    )
