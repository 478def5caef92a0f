"""What lmshard is compared with, each as a command of its own."""

import json
import sys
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


if __name__ == "__main__":
    {"datatrove": datatrove, "chat-loop": chat_loop, "trl-pack": trl_pack}[sys.argv[1]](*sys.argv[2:])
