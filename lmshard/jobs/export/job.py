"""The export job. The folder appears whole, by a rename."""

import re

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.jobs.export.writers import WRITERS, SplitExport
from lmshard.observer import Observer
from lmshard.options.commands import ExportOptions
from lmshard.read.dataset import Dataset
from lmshard.storage import Location, locate

_EXPORTED = re.compile(r"(train|val)([-_]\d{6,})?\.(bin|idx|ds|ds\.index|ds\.metadata|npy|csv\.gz|parquet)")


def export(options: ExportOptions, observer: Observer) -> list[str]:
    """The names of the files written."""
    dataset = Dataset(options.dataset)
    target = locate(options.out).resolved()
    _require_fit(dataset, options.format)
    if target.is_file():
        raise LmshardError(f"{target} is a file. Give -o a folder.")
    present = sorted(target.names())
    if stranger := next((name for name in present if not _EXPORTED.fullmatch(name)), None):
        raise LmshardError(f"{target} holds {stranger}, which no export wrote. Choose a new or empty folder for -o.")
    if present and not options.overwrite:
        raise LmshardError(f"{target} holds an export already. Choose another -o, or pass --overwrite to replace it.")

    work = target.parent / f".{target.name}.{layout.WORK}"
    work.make_folder()
    with work.locked():
        try:
            for name in ("new", "old"):  # which a killed export may have left
                (work / name).remove_tree()
            (work / "new").make_folder()
            _write_files(dataset, options, work / "new", observer)
            if present:
                target.move_to(work / "old")
            (work / "new").move_to(target)
            target.parent.flush()
        finally:
            work.remove_tree()
    return sorted(target.names())


def _write_files(dataset: Dataset, options: ExportOptions, folder: Location, observer: Observer) -> None:
    splits = [dataset.split(name) for name in dataset.splits]
    shards = sum(len(split.shards) for split in splits)
    with observer.stage("export", shards, sum(len(split.tokens) for split in splits)) as add_tokens:
        for split in splits:
            WRITERS[options.format](SplitExport(dataset, split, folder, add_tokens))


def _require_fit(dataset: Dataset, form: str) -> None:
    manifest = dataset.manifest if form == "llmc" else dataset.require_manifest(f"the {form} format")
    if manifest is None or form == "parquet":
        return
    if layout.has_masks(manifest["kind"]):
        raise LmshardError(
            f"The {form} format has no loss masks, so a trainer would learn the prompts of this {manifest['kind']} "
            "dataset too. Export as parquet."
        )
    if manifest["packing"]:
        raise LmshardError(f"The {form} format cannot hold packed rows. Export the unpacked dataset, or as parquet.")
