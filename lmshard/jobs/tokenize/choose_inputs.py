"""Which files are read for training, and which for validation."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lmshard.display.phrases import counted
from lmshard.errors import LmshardError
from lmshard.observer import Observer
from lmshard.options.commands import TokenizeOptions
from lmshard.sources.find import Finder
from lmshard.sources.gone import GoneInputs
from lmshard.sources.identity import is_etag
from lmshard.sources.inputs import Input
from lmshard.sources.names import is_url
from lmshard.sources.passed_over import leftover_kind
from lmshard.sources.split_names import held_out_by_name
from lmshard.sources.twins import find_twins

_HUB_OPTIONS = ("subset", "split", "revision", "download")


def choose_inputs(options: TokenizeOptions, observer: Observer) -> tuple[list[Input], list[Input]]:
    """The inputs, and those of --val-input."""
    inputs, val_inputs = find_inputs(options, observer)
    inputs = _without_held_out(inputs, val_inputs, observer)
    warn_of_doubts(inputs, val_inputs, observer)
    return inputs, val_inputs


def find_inputs(
    options: TokenizeOptions, observer: Observer, held: Iterable[str] = ()
) -> tuple[list[Input], list[Input]]:
    """All that INPUT names, and all that --val-input does. The `held` files of an append need not exist."""
    gone = GoneInputs(held)
    finder = _finder(options, options.split, gone, observer)
    with_splits = [text for text in options.inputs if finder.has_splits(text)]
    hub_flags = [f"--{name}" for name in _HUB_OPTIONS if getattr(options, name)]
    if hub_flags and not with_splits:
        observer.warn(f"No input is a hub dataset, so {', '.join(hub_flags)} does nothing: every file named is read.")
    inputs = finder.find(options.inputs)
    if gone.folders and not inputs:  # a disk that is not mounted must not pass for a day without data
        raise LmshardError(
            f"{gone.folders[0]} is gone or has no data files, and no other input is left. Check the path."
        )
    val_inputs = []
    for text in options.val_input:
        if with_splits and _may_name_a_split(text):
            val_inputs += _finder(options, text, gone, observer).find(with_splits)
        else:
            val_inputs += finder.find([text])
    if names := gone.files + gone.folders:
        observer.warn(
            f"Passed over {counted(len(names), 'input')} deleted since {options.out} was given the data, such as "
            f"{names[0]}."
        )
    return inputs, val_inputs


def warn_of_doubts(inputs: list[Input], val_inputs: list[Input], observer: Observer) -> None:
    """About files that will be read."""
    _warn_of_look_alikes(inputs, val_inputs, observer)
    _warn_of_empty(inputs, observer)
    _warn_of_repeated(inputs, observer)
    _warn_of_repeated(val_inputs, observer)
    _warn_of_twins([*inputs, *val_inputs], observer)
    _warn_of_leftovers([*inputs, *val_inputs], observer)


def warn_of_held_out(inputs: list[Input], options: TokenizeOptions, observer: Observer) -> None:
    """For inputs that are trained on. One who names a split has chosen it."""
    if not options.split and (found := held_out_by_name([item.name for item in inputs])):
        observer.warn(
            f"Training takes {counted(len(found), 'file')} named like test or validation data, such as {found[0]}. "
            "Pass such files as --val-input, or name only the training files."
        )


def _finder(options: TokenizeOptions, split: str | None, gone: GoneInputs, observer: Observer) -> Finder:
    return Finder(
        observer.warn,
        out=Path(options.out) if options.out and not is_url(options.out) else None,
        subset=options.subset,
        split=split,
        revision=options.revision,
        download=options.download,
        any_extension=options.format is not None,
        gone=gone,
    )


def _may_name_a_split(text: str) -> bool:
    return text.replace("-", "").replace("_", "").isalnum() and not os.path.isfile(text)


def _identity(item: Input) -> str:
    return item.identity or item.name


def _without_held_out(inputs: list[Input], val_inputs: list[Input], observer: Observer) -> list[Input]:
    held_out = {_identity(item) for item in val_inputs}
    in_both = [item.name for item in inputs if _identity(item) in held_out]
    if not in_both:
        return inputs
    if len(in_both) == len(inputs):
        raise LmshardError("--val-input names all of the input, which leaves nothing to train on. Name other files.")
    observer.warn(
        f"{len(in_both):,} input files, such as {in_both[0]}, are in --val-input too, and go to validation only."
    )
    return [item for item in inputs if _identity(item) not in held_out]


def _warn_of_look_alikes(inputs: list[Input], val_inputs: list[Input], observer: Observer) -> None:
    """An ETag proves nothing across URLs, since some servers make it of size and time. So nothing is left out."""
    held_out = {_likeness(item): item for item in val_inputs if item.is_remote}
    for item in inputs:
        if item.size and (twin := held_out.get(_likeness(item))):
            shared = "ETag" if is_etag(item.version) else "path"
            observer.warn(
                f"The input {item.name} has the size and {shared} of --val-input {twin.name}. If they are one file, "
                "leave it out of the inputs, or it is trained on too."
            )
            return


def _likeness(item: Input) -> tuple[object, ...]:
    return (item.size, item.version) if is_etag(item.version) else (item.size, item.name, item.query)


def _warn_of_empty(inputs: list[Input], observer: Observer) -> None:
    if empty := [item.name for item in inputs if item.size == 0]:
        observer.warn(f"{len(empty):,} of the input files are empty, such as {empty[0]}.")


def _warn_of_repeated(inputs: list[Input], observer: Observer) -> None:
    by_file = defaultdict(list)
    for item in inputs:
        by_file[_identity(item)].append(item.name)
    names = max(by_file.values(), key=len, default=[])
    if len(names) > 1:
        others = [name for name in names if name != names[0]]
        also = f" (also as {others[0]})" if others else ""
        repeated = sum(len(found) > 1 for found in by_file.values())
        more = f" In all, {repeated:,} files are repeated." if repeated > 1 else ""
        observer.warn(
            f"{names[0]} is among the inputs {len(names)} times{also}, and is read each time.{more} "
            "If that is not meant, name each file once."
        )


def _warn_of_twins(inputs: list[Input], observer: Observer) -> None:
    if twins := find_twins(inputs):
        original, twin = twins[0]
        observer.warn(
            f"{counted(len(twins), 'input file')} may repeat another's data, such as {twin} beside {original}. Both "
            "are read. To read one, name it, or choose with a glob."
        )


def _warn_of_leftovers(inputs: list[Input], observer: Observer) -> None:
    """These were named, perhaps by a shell's wildcard, and so are read."""
    if found := [item.name for item in inputs if leftover_kind(os.path.basename(item.name))]:
        observer.warn(
            f"Reading {counted(len(found), 'file')} named like an unfinished download or a temporary file, such as "
            f"{found[0]}. Name the folder to have such files left out."
        )
