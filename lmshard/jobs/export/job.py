"""The export job."""

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.jobs.export.folder import exporting_to
from lmshard.jobs.export.writers import WRITERS, SplitExport
from lmshard.observer import Observer
from lmshard.options.commands import ExportOptions
from lmshard.read.dataset import Dataset
from lmshard.storage import locate


def export(options: ExportOptions, observer: Observer) -> list[str]:
    """The names of the files written."""
    dataset = Dataset(options.dataset)
    _require_fit(dataset, options.format)
    splits = [dataset.split(name) for name in dataset.splits]
    shards = sum(len(split.shards) for split in splits)
    tokens = sum(len(split.tokens) for split in splits)
    target = locate(options.out).resolved()
    for folder in (layout.SHARDS, layout.INDEX, layout.MASKS):
        if f"{target}/".startswith(f"{dataset.location.resolved() / folder}/"):
            raise LmshardError(f"{target} lies among the dataset's own files. Choose another -o.")
    with exporting_to(target, options.overwrite) as files, observer.stage("export", shards, tokens) as add_tokens:
        for split in splits:
            WRITERS[options.format](SplitExport(dataset, split, files, add_tokens))
    return sorted(files.checksums)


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
