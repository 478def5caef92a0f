"""Whether a run that writes a dataset begins, resumes, is refused or has nothing to do.

A job describes what it will make as a `Request`, and calls `run_plan`, which compares that with what OUT holds.
"""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from lmshard.display import Observer
from lmshard.errors import LmshardError, counted
from lmshard.format import layout
from lmshard.format.arrays import missing
from lmshard.format.manifest import (
    DIFFERENT_RULES,
    InputEntry,
    Manifest,
    matching_rules,
    read_manifest,
    read_manifest_unverified,
    state_with_checksum,
    val_input_numbers,
)
from lmshard.format.recipe import Difference, Recipe, TokenizeRecipe
from lmshard.inputs.input import is_same, respelled
from lmshard.jobs.dataset import DatasetOutput, is_unfinished_append
from lmshard.options.commands import RunOptions, ShardingOptions
from lmshard.options.declare import flag_of
from lmshard.read.dataset import Dataset, open_shards
from lmshard.runner.slurm import Detached
from lmshard.runner.stages import Stages, driving, once_file
from lmshard.runner.workspace import JobRecord, Workspace
from lmshard.storage import Location
from lmshard.storage.location import StoreError

_TOKENIZER_NAME = "tokenizer_name"  # among what an unfinished run has settled
_FOLLOW_THE_INPUTS = {"dataset", "answer_as"}  # of a recipe's fields
_FOLLOW_THE_TOKENIZER = ("dtype", "eos_id", "bos_id", "template_variables")
_NOT_FLAGS = {
    "eos_id": "the EOS (--eos, --eos-token)",
    "bos_id": "the BOS (--bos, --bos-token)",
    "val_share": "the share of --val-tokens",
    "val_inputs": "the number of --val-input files",
}
_DIGESTS = {  # of these a recipe keeps only a digest, which tells a reader nothing
    "chat_template": "the chat template was another",
    "dataset": "it was packed from another dataset",
    "exclude": "--exclude named other documents",
    "parts": "it took other documents, or its datasets have changed or been annotated since",
}
_CHANGES_SHOWN = 3

R = TypeVar("R", bound=Recipe)
P = TypeVar("P", bound="Plan")


class Request(NamedTuple):
    """All that decides a dataset's bytes."""

    recipe: Recipe
    inputs: list[InputEntry]
    repeatable: bool = True  # false if an input is a pipe
    matching_rules: str | None = None  # of the tokenizer's added tokens
    append: bool = False  # whether --append was given, even if there is no dataset yet
    base: str | None = None  # the checksum of the manifest that is added to; `inputs` are then the new ones alone
    reusable_until: str | None = None  # until `Stages.once` has this result, tasks may serve other inputs too
    tokenizer_name: str | None = None  # for messages; the recipe has its fingerprint

    @property
    def remedy(self) -> str:
        if self.append:  # such a command may name only the new files
            return (
                "Choose another -o. Or name all the inputs, old and new, with --overwrite in place of --append: that "
                "removes all that it holds now"
            )
        return "Choose another -o, or pass --overwrite to replace it"


class Plan(Protocol):
    """A job with every default decided. It can be stored as JSON, and carried on from another machine."""

    @property
    def options(self) -> RunOptions: ...
    @property
    def request(self) -> Request: ...


class Outcome(NamedTuple):
    state: Literal["finished", "already finished", "submitted"]
    manifest: Manifest | None = None
    slurm_jobs: tuple[str, ...] = ()
    is_append: bool = False  # to a dataset that was there before


def run_plan(plan: P, build: Callable[[P, Stages], Manifest], observer: Observer, continuing: bool = False) -> Outcome:
    """Take a planned job to its manifest. `build` runs its stages, and ends with `commit` or `commit_append`."""
    options, request = plan.options, plan.request
    is_append = request.base is not None
    with open_run(options.target, request, options.overwrite and not continuing, continuing, observer) as opened:
        if not isinstance(opened, Workspace):
            return Outcome("already finished", opened, is_append=is_append)
        with driving(opened, options, observer, request.recipe.command, plan, continuing) as stages:
            try:
                manifest = build(plan, stages)
                is_unchanged = manifest["checksum"] == request.base  # an append found nothing new after all
                return Outcome("already finished" if is_unchanged else "finished", manifest, is_append=is_append)
            except Detached as detached:
                return Outcome("submitted", slurm_jobs=tuple(detached.jobs), is_append=is_append)


@contextmanager
def open_run(
    out: Location, request: Request, overwrite: bool, continuing: bool, observer: Observer
) -> Iterator[Workspace | Manifest]:
    """Lock OUT. Gives the workspace to build in, or the manifest if the work is done."""
    output = DatasetOutput(out)
    with output.lock(continuing) as record:
        found: JobRecord | Manifest
        if request.base:
            found = _begin_append(out, record, request, continuing, observer)
        elif (out / layout.MANIFEST).exists() and not overwrite:
            found = _finished(out, record, request, observer)
        else:
            found = _begin_or_resume(out, None if overwrite else record, request, observer)
        if not isinstance(found, JobRecord):
            yield found
            return
        found.base = request.base
        found.options = request.recipe.stored()
        found.inputs = request.inputs
        found.digest = request.matching_rules
        found.settled[_TOKENIZER_NAME] = request.tokenizer_name
        workspace = Workspace(output.work, found)
        with workspace.in_use(keep_failures=continuing):
            yield workspace


def _finished(out: Location, record: JobRecord | None, request: Request, observer: Observer) -> Manifest:
    manifest = read_manifest(out)
    _require_complete(out, manifest, request)
    _require_whole(out, manifest)
    if request.matching_rules:
        text = (out / layout.TOKENIZER).read()
        try:
            stored_rules = matching_rules(json.loads(text))
        except (ValueError, KeyError, TypeError):
            raise LmshardError(
                f"{out / layout.TOKENIZER} is damaged. Restore it, or remove it and pass --overwrite."
            ) from None
        _require_same_rules(out, stored_rules, manifest["tokenizer"]["name"], request)
    if is_unfinished_append(record, manifest):
        observer.warn(f"An append to {out} is unfinished, and is left as it is. Its own command resumes it.")
    else:
        DatasetOutput(out, manifest).discard_pending()
    return manifest


def _require_whole(out: Location, manifest: Manifest) -> None:
    """As far as names and sizes show."""
    try:
        open_shards(out)
        present = {layout.BAD_RECORDS, *DatasetOutput(out).present()}
        if absent := next((name for name in manifest["files"] if name not in present), None):
            raise missing(out / absent)
    except StoreError:
        raise
    except LmshardError as error:
        raise LmshardError(f"{error} Pass --overwrite for that.") from None


def _begin_or_resume(out: Location, record: JobRecord | None, request: Request, observer: Observer) -> JobRecord:
    manifest = None
    if (out / layout.MANIFEST).exists():  # whose list of files serves even if it fails its checksum
        manifest = read_manifest_unverified(out)
    output = DatasetOutput(out, manifest)
    output.refuse_as_inputs(entry["name"] for entry in request.inputs)
    output.refuse_changed_files()
    if record:
        if not record.is_of_this_version and not record.base:
            raise output.other_version()
        has_grown = _has_grown(record, request)
        _require_resumable(out, record, request, has_grown)
        if record.may_have_lost_parts:
            observer.warn(
                f"Starting again: the short run that began {out} was killed on another machine, or before a reboot, "
                "so what it had written may not have reached the disk."
            )
        elif has_grown and not _can_reuse_tasks(out, record, request):
            observer.warn(f"Starting again: more input has come since the unfinished run in {out} began.")
        elif request.reusable_until or not record.stopped_on_input:  # other tasks' results are for one request alone
            output.reserve()
            return record
    output.reserve()
    record = output.start()  # first, since the old run could not resume without its files
    output.discard()
    return record


def _has_grown(record: JobRecord, request: Request) -> bool:
    """Whether --append names all the inputs of an unfinished first run, and more."""
    if not request.append or record.options.get("command") != request.recipe.command:
        return False
    differences = {found.name for found in request.recipe.differences(record.options)}
    has_more = _names_beyond(request.inputs, record.inputs) and not _names_beyond(record.inputs, request.inputs)
    return bool(has_more) and differences <= _FOLLOW_THE_INPUTS and record.digest == request.matching_rules


def _require_resumable(out: Location, record: JobRecord, request: Request, has_grown: bool) -> None:
    if record.base:
        raise LmshardError(
            f"{out} holds an unfinished append, and its {layout.MANIFEST} is missing. Restore that. {request.remedy}."
        )
    if not record.stopped_on_input and not has_grown:
        tokenizer_name = record.settled.get(_TOKENIZER_NAME)
        _require_same(out, record.options, record.inputs, tokenizer_name, request)
        _require_same_rules(out, record.digest, tokenizer_name, request)


def _begin_append(
    out: Location, record: JobRecord | None, request: Request, continuing: bool, observer: Observer
) -> JobRecord | Manifest:
    """The record to work under, or the manifest if there is nothing to add.

    Nothing of an unfinished append is in the dataset. So any other append may take its place, and the result is that
    of an unbroken run of the last command.
    """
    assert request.base
    manifest = read_manifest(out)
    if manifest["checksum"] != request.base:
        if continuing and state_with_checksum(manifest, request.base):  # Slurm ran the last job again
            return manifest
        raise LmshardError(f"Another run changed {out} while this one was being planned. Run the command again.")
    output = DatasetOutput(out, manifest)
    if request.inputs:
        output.refuse_unknown_files()
    if record and is_unfinished_append(record, manifest):
        if not record.is_of_this_version:
            raise output.other_version(f"give that append up by removing {output.work}")
        if _resumes_append(out, record, request, observer):
            output.reserve()
            return record
    output.discard_pending()
    if not request.inputs:
        return manifest
    output.reserve()
    return output.start()


def _can_reuse_tasks(out: Location, record: JobRecord, request: Request) -> bool:
    """Whether an unfinished run's folder serves a run on other inputs."""
    if request.reusable_until is None:
        return False
    return not once_file(out / layout.WORK / record.run, request.reusable_until).exists()


def _resumes_append(out: Location, record: JobRecord, request: Request, observer: Observer) -> bool:
    """Whether to keep the work of an unfinished append. The user hears of whatever is given up."""
    if dropped := _names_beyond(record.inputs, request.inputs):
        observer.warn(
            f"Giving up an unfinished append: this command does not name {counted(len(dropped), 'file')} of it, such "
            f"as {dropped[0]}. {out} holds nothing of them, and they can be appended later."
        )
    if not request.inputs:
        return False
    if record.may_have_lost_parts:
        cause = "it was killed on another machine, or before a reboot, so its files may not have reached the disk"
    elif _is_resumed_by(record.options, record.inputs, request) or _can_reuse_tasks(out, record, request):
        return True
    else:
        cause = "its input has changed since"
    if not dropped:
        observer.warn(f"Starting the unfinished append to {out} again: {cause}.")
    return False


# How a request differs from what OUT holds.


def _require_same(
    out: Location, recipe: Mapping[str, Any], inputs: list[InputEntry], tokenizer_name: str | None, request: Request
) -> None:
    """`recipe`, `inputs` and `tokenizer_name` are as OUT has stored them."""
    remedy = request.remedy
    if recipe.get("command") != request.recipe.command:
        raise LmshardError(f"{out} was made by `lmshard {recipe.get('command')}`. {remedy}.")
    if differences := request.recipe.differences(recipe):
        changes = _option_changes(differences, _tokenizer_change(tokenizer_name, request.tokenizer_name))
        raise LmshardError(f"{out} was made with other options: {changes}. {remedy}.")
    if not request.repeatable:
        raise LmshardError(
            f"{out} holds an earlier run, and an iterator, standard input or a pipe cannot resume. {remedy}."
        )
    inputs = respelled(inputs, request.inputs)
    if inputs != request.inputs:
        raise LmshardError(f"{out} was made from other inputs: {_input_changes(inputs, request.inputs)}. {remedy}.")


def _require_complete(out: Location, manifest: Manifest, request: Request) -> None:
    """That a finished dataset is what the request asks for."""
    stored, wanted = manifest["inputs"], request.inputs
    if "earlier" in manifest and isinstance(request.recipe, TokenizeRecipe):
        stored = _in_standard_order(*_under_present_names(stored, val_input_numbers(manifest), wanted))
        wanted = _in_standard_order(wanted, range(len(wanted) - request.recipe.val_inputs, len(wanted)))
    try:
        _require_same(out, manifest["options"], stored, manifest["tokenizer"]["name"], request._replace(inputs=wanted))
    except LmshardError as error:
        both_tokenize = manifest["options"].get("command") == request.recipe.command == TokenizeRecipe.command
        if both_tokenize and not request.append and _names_beyond(wanted, stored):
            raise LmshardError(f"{error} To keep it and add the new files, pass --append.") from None
        raise


def _under_present_names(
    stored: list[InputEntry], val_numbers: range, wanted: list[InputEntry]
) -> tuple[list[InputEntry], set[int]]:
    """An append lists a moved or touched file once more. Keep the entries that a command names, and say which are val.

    An input that it names by none of its entries keeps its first.
    """
    by_name = {entry["name"]: entry for entry in wanted}
    originals = [entry.get("same_as", number) for number, entry in enumerate(stored)]
    kept = {n for n, entry in enumerate(stored) if entry["name"] in by_name and is_same(entry, by_name[entry["name"]])}
    numbers = sorted(kept | (set(originals) - {originals[number] for number in kept}))
    return [stored[n] for n in numbers], {index for index, n in enumerate(numbers) if originals[n] in val_numbers}


def _is_resumed_by(recipe: Mapping[str, Any], inputs: list[InputEntry], request: Request) -> bool:
    """Whether the request is the one that began a run with this stored recipe and these inputs."""
    same_inputs = respelled(inputs, request.inputs) == request.inputs
    return request.repeatable and same_inputs and not request.recipe.differences(recipe)


def _names_beyond(inputs: list[InputEntry], others: list[InputEntry]) -> list[str]:
    """Those of `inputs` that `others` does not name."""
    known = set(map(_label, others))
    return [_label(entry) for entry in inputs if _label(entry) not in known]


def _require_same_rules(out: Location, stored: str | None, tokenizer_name: str | None, request: Request) -> None:
    if stored != request.matching_rules:
        change = _tokenizer_change(tokenizer_name, request.tokenizer_name)
        raise LmshardError(f"{out} was made with another tokenizer: {change} ({DIFFERENT_RULES}). {request.remedy}.")


def _tokenizer_change(before: str | None, now: str | None) -> str:
    if before == now:
        return f"--tokenizer is still {now}, but that has changed since"
    return f"--tokenizer was {before or 'another'}, and is now {now}"


def _option_changes(differences: list[Difference], tokenizer_change: str) -> str:
    if all(found.name != "tokenizer" for found in differences):
        return "; ".join(map(_option_change, differences))
    others = [found for found in differences if found.name not in ("tokenizer", *_FOLLOW_THE_TOKENIZER)]
    return "; ".join([tokenizer_change, *map(_option_change, others)])


def _option_change(difference: Difference) -> str:
    name, before, now = difference
    if name in _DIGESTS:
        return _DIGESTS[name]
    was, given = ("not given" if value is None else f"{value!r:.80}" for value in (before, now))
    return f"{_NOT_FLAGS.get(name, flag_of(name))} was {was}, and is now {given}"


def _label(entry: InputEntry) -> str:
    return f"{entry['name']} (query {entry['query']})" if entry.get("query") else entry["name"]


def _in_standard_order(entries: list[InputEntry], val_indices: Container[int]) -> list[InputEntry]:
    """For a dataset that was appended to, which lists its inputs as they came, and took no empty file."""
    train = [entry for index, entry in enumerate(entries) if index not in val_indices and entry["size"] != 0]
    return [*sorted(train, key=_label), *(entry for index, entry in enumerate(entries) if index in val_indices)]


def _input_changes(before: list[InputEntry], now: list[InputEntry]) -> str:
    old = {_label(entry): entry for entry in before}
    new = {_label(entry): entry for entry in now}
    changes = [f"{name} is new" for name in new if name not in old]
    changes += [f"{name} is no longer among them" for name in old if name not in new]
    changed = [name for name in new if name in old and new[name] != old[name]]
    changes += [f"{name} has changed (its size, or its time or version)" for name in changed]
    if not changes:
        return "they are repeated or ordered differently"
    if len(changes) > _CHANGES_SHOWN:
        changes[_CHANGES_SHOWN:] = [f"and {len(changes) - _CHANGES_SHOWN:,} more"]
    return ", ".join(changes)


# What an append takes from the dataset that it adds to.


class Conflict(NamedTuple):
    """An option that was given, and that OUT does not share. Its values are in words."""

    flag: str
    stored: str
    given: str

    @classmethod
    def of(cls, flag: str, stored: object, given: object) -> "Conflict":
        return cls(flag, "not set" if stored is None else repr(stored), repr(given))

    @classmethod
    def of_switch(cls, name: str, given: bool) -> "Conflict":
        """For a switch that has a --no- flag too."""
        return cls(f"--{name}" if given else f"--no-{name}", "not in effect", "given")


def open_base(options: ShardingOptions, command: str) -> Dataset | None:
    """The dataset to add to. None means a plain run."""
    if not options.append or not options.out or not (options.target / layout.MANIFEST).exists():
        return None
    made_by = read_manifest(options.target)["options"].get("command")
    if made_by != command:
        remedy = "Append to its parent, and select again" if made_by == "select" else "Append with that"
        raise LmshardError(f"{options.target} was made by `lmshard {made_by}`. {remedy}, or choose another -o.")
    return Dataset(options.out)


def stored_recipe(shape: type[R], dataset: Dataset) -> R:
    stored = dataset.require_manifest("appending")["options"]
    recipe = shape.from_stored(stored)
    if unknown := recipe.differences(stored):
        raise LmshardError(
            f"{dataset.location} was made with the option {unknown[0].name!r}, which this lmshard does not know. "
            "Upgrade lmshard."
        )
    return recipe


def refuse_conflicts(out: Location, conflicts: list[Conflict]) -> None:
    if conflicts:
        listed = "; ".join(f"{flag} was {stored}, and is now {given}" for flag, stored, given in conflicts)
        flags = " and ".join(conflict.flag for conflict in conflicts)
        raise LmshardError(
            f"{out} was made with other options: {listed}. An append takes the options of the dataset: leave out "
            f"{flags}, or choose another -o."
        )
