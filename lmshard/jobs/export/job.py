"""The export job."""

from typing import NamedTuple

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.writing import check_index
from lmshard.jobs.excluding import excluded_from, warn_of_no_match
from lmshard.jobs.export.folder import exporting_to
from lmshard.jobs.export.kept import kept_of
from lmshard.jobs.export.split_export import SplitExport
from lmshard.jobs.export.writers import WRITERS
from lmshard.observer import Observer
from lmshard.options.commands import ExportOptions
from lmshard.read.dataset import Dataset
from lmshard.storage import locate


class Exported(NamedTuple):
    files: list[str]  # their names
    excluded_documents: int
    excluded_tokens: int


def export(options: ExportOptions, observer: Observer) -> Exported:
    dataset = Dataset(options.dataset)
    _require_fit(dataset, options.format)
    excluded = excluded_from(dataset, options.exclude, observer)
    if excluded and dataset.manifest:  # a shard that seems to be excluded whole is never checked again
        check_index(dataset.location, dataset.manifest)
    kept = {name: kept_of(dataset.split(name), excluded) for name in dataset.splits}
    shards = [shard for of_split in kept.values() for shard in of_split.shards]
    if not shards:
        raise LmshardError(f"--exclude leaves nothing of {dataset.location}. Check the list.")
    if excluded and not any(of_split.excluded_tokens for of_split in kept.values()):
        warn_of_no_match(excluded, dataset, observer)
    target = locate(options.out).resolved()
    for folder in (layout.SHARDS, layout.INDEX, layout.MASKS):
        if f"{target}/".startswith(f"{dataset.location.resolved() / folder}/"):
            raise LmshardError(f"{target} lies among the dataset's own files. Choose another -o.")
    tokens = sum(shard.tokens for shard in shards)
    with exporting_to(target, options.overwrite) as files, observer.stage("export", len(shards), tokens) as add_tokens:
        for name, of_split in kept.items():
            if of_split.shards:
                WRITERS[options.format](SplitExport(dataset, dataset.split(name), of_split.shards, files, add_tokens))
            else:
                observer.warn(f"Every document of the {name} split is excluded, so the export has none.")
    return Exported(
        sorted(files.checksums),
        sum(of_split.excluded_documents for of_split in kept.values()),
        sum(of_split.excluded_tokens for of_split in kept.values()),
    )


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
