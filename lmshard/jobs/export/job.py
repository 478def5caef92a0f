"""The export job. The folder appears whole, by a rename."""

import os
import re
import shutil
from pathlib import Path

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.atomic import sync_path
from lmshard.jobs.export.writers import WRITERS
from lmshard.read.dataset import Dataset
from lmshard.runner.lock import LOCK, locked

_EXPORTED = re.compile(r"(train|val)([-_]\d{6,})?\.(bin|idx|ds|ds\.index|ds\.metadata|npy|csv\.gz|parquet)")


def export(path: str, out: str, form: str, overwrite: bool) -> list[Path]:
    """The files written."""
    dataset, target = Dataset(path), Path(out).expanduser().resolve()
    _require_fit(dataset, form)
    if target.exists() and not target.is_dir():
        raise LmshardError(f"{target} is a file. Give -o a folder.")
    present = sorted(os.listdir(target)) if target.exists() else []
    if stranger := next((name for name in present if not _EXPORTED.fullmatch(name)), None):
        raise LmshardError(f"{target} holds {stranger}, which no export wrote. Choose a new or empty folder for -o.")
    if present and not overwrite:
        raise LmshardError(f"{target} holds an export already. Choose another -o, or pass --overwrite to replace it.")

    work = target.with_name(f".{target.name}.{layout.WORK}")
    work.mkdir(parents=True, exist_ok=True)
    with locked(work):
        try:
            _clear(work)  # of what a killed export left
            (work / "new").mkdir()
            for split in dataset.splits:
                WRITERS[form](dataset, split, work / "new")
            for file in (work / "new").iterdir():
                sync_path(file)
            if present:
                target.rename(work / "old")
            os.replace(work / "new", target)
            sync_path(target.parent)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    return sorted(target.iterdir())


def _clear(work: Path) -> None:
    for path in work.iterdir():
        if path.name != LOCK:
            shutil.rmtree(path)


def _require_fit(dataset: Dataset, form: str) -> None:
    manifest = dataset.manifest if form == "llmc" else dataset.require_manifest(f"the {form} format")
    if manifest and form != "parquet":
        if layout.has_masks(manifest["kind"]):
            raise LmshardError(
                f"The {form} format has no loss masks, so a trainer would learn the prompts of this {manifest['kind']} "
                "dataset too. Export as parquet."
            )
        if manifest["packing"]:
            raise LmshardError(
                f"The {form} format cannot hold packed rows. Export the unpacked dataset, or as parquet."
            )
