"""The encode stage, as the driver sees it: from inputs to slices of parts, with every record accounted for.

`encode_corpus` cuts the inputs into units and has the workers encode them, in any order. `RecordCounter` then takes
their summaries in source order, so limits, counts and errors do not depend on the cuts. It reads a part only where a
limit falls within it, or to name a record. An input whose digest shows it to be a duplicate is then left out.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import msgspec
import xxhash
from msgspec import Struct

from lmshard.encode.choice import merge_choices, sort_subjects
from lmshard.encode.documents import EncoderSettings
from lmshard.encode.kinds import load_encoder
from lmshard.errors import counted
from lmshard.format.columns import TypeConflict, Types, settled, widened
from lmshard.format.events import NOTES, Event, count_bad, is_bad, notice_of
from lmshard.format.manifest import Accounting, Choice, EngineEntry, InputEntry, TurnTokens
from lmshard.inputs.filter import FILTERED, TYPE_ERROR, Lacking, count_reasons
from lmshard.inputs.http import shared_in
from lmshard.inputs.input import Input, Unit, is_compressed, parquet_cuts, plan_units, unit_size
from lmshard.inputs.keep import MEND_FIELD
from lmshard.jobs.dataset import DatasetOutput
from lmshard.jobs.tokenize.advice import Shape, remedy_for_append, remedy_for_file, remedy_for_mix
from lmshard.jobs.tokenize.dedup import DigestTable
from lmshard.jobs.tokenize.encode import (
    FATAL_REASONS,
    EncodeInBlocks,
    EncodeUnit,
    Fault,
    FileSummary,
    Limits,
    PartSummary,
    UnitSummary,
)
from lmshard.jobs.tokenize.identify import Digest, match_inputs, stored_digests
from lmshard.jobs.tokenize.parts import Part, PartStore, Slice, count_records, extra_tokens, part_names
from lmshard.jobs.tokenize.plan import TokenizePlan
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.workspace import BadInput
from lmshard.tokenizer.engine import REFERENCE

_SMALLEST_PART = 1 << 20
_WAVE_GROWTH = 16
_HUGE_FILE = 1 << 30  # stored bytes; a larger file that cannot be divided is resumed block by block


class Corpus(Struct):
    train: list[Slice]
    val: list[Slice]  # from --val-input
    accounting: Accounting
    engine: EngineEntry
    choice: Choice | None
    examples: dict[str, str]  # by reason
    unchecked_input: str | None
    digests: dict[int, Digest]  # by the input's number in this run
    duplicates: dict[int, int]  # likewise, the inputs that were left out, each with its original's in the manifest
    types: Types  # of the dataset's fields
    turn_tokens: TurnTokens


class Ingested(NamedTuple):
    """What the dataset that an append adds to has already. The default is for a first run."""

    inputs: Sequence[InputEntry] = ()
    duplicates: Mapping[int, int] = {}  # the run's inputs that are among those
    validation: DigestTable | None = None
    types: Types = {}


def encode_corpus(
    plan: TokenizePlan, settings: EncoderSettings, store: PartStore, stages: Stages, ingested: Ingested
) -> Corpus:
    """If the audit finds the fast engine wrong, the reference encodes everything again."""
    try:
        return _CorpusEncoder(plan, settings, store, stages, ingested).run()
    except _EngineMismatch as mismatch:
        stages.workspace.revise("fallback", str(mismatch))
        stages.workspace.free(stages.workspace.parts.names())
        if not plan.request.repeatable:
            raise BadInput(
                f"Everything must be encoded again, because {mismatch}. But standard input or a pipe can be read only "
                "once. Run the command again, with --engine reference."
            ) from None
        stages.observer.warn(f"Starting again with the slower reference engine: {mismatch}.")
        return _CorpusEncoder(plan, settings, store, stages, ingested).run()


def free_unused_parts(corpus: Corpus, stages: Stages) -> None:
    """Those past the limits, and those of an earlier run on other input."""
    present = {name for name in stages.workspace.parts.names() if name.startswith("unit-")}
    stages.workspace.free(present - part_names(corpus.train, corpus.val))


class _EngineMismatch(Exception):
    """Nothing that the fast engine made in this run can be trusted."""


class _CorpusEncoder:
    def __init__(
        self,
        plan: TokenizePlan,
        settings: EncoderSettings,
        store: PartStore,
        stages: Stages,
        ingested: Ingested,
    ) -> None:
        self._ingested = ingested
        self._duplicates = dict(ingested.duplicates)
        self._plan = plan
        self._settings = settings
        self._store = store
        self._stages = stages
        workspace, options, inputs = stages.workspace, plan.options, plan.all_inputs
        fallback: str | None = workspace.settle("fallback", None)
        self._fast = options.engine == "auto" and fallback is None
        self._engine = EngineEntry(name=REFERENCE, fallback=fallback)
        self._warned: set[str] = set()
        self._unit_bytes = workspace.settle("unit_bytes", options.sizes.unit_bytes or unit_size(inputs, stages.workers))
        self._cuts = workspace.settle("cuts", parquet_cuts(inputs, stages.workers))
        self._nonce = os.urandom(8)
        text = plan.tokenizer.text.encode()
        self._tokenizer = workspace.folder / f"tokenizer-{xxhash.xxh3_64_hexdigest(text)}.json"
        if not self._tokenizer.exists():
            self._tokenizer.write(text)
        self._part_tokens = min(options.sizes.part_tokens, max(plan.recipe.shard_tokens, _SMALLEST_PART))
        # A unit is known by what decides its parts, so a run on a repaired file reuses the units of all the others.
        self._shared_identity = msgspec.json.encode(
            [self._tokenizer.name, plan.reading, settings, self._part_tokens, fallback]
        )

    def run(self) -> Corpus:
        """A duplicate shows only once it is encoded. The count then starts again without it, and reuses other units."""
        plan = self._plan
        while True:
            self._choice: Choice | None = None
            self._types: Types = dict.fromkeys(plan.reading.keep)
            self._counter = RecordCounter(self._store, plan)
            train = self._encode("encode", plan.inputs, 0, plan.limits)
            is_full = self._counter.full
            skipped_in_training = Counter(self._counter.accounting()["skipped"] if train else {})
            val = self._encode("encode-val", plan.val_inputs, len(plan.inputs), Limits())
            duplicates, repeated = self._find_duplicates()
            if not duplicates:
                break
            self._duplicates |= duplicates
        if plan.base and is_full:
            raise BadInput(plan.past_limits)
        self._warn_of_duplicates(repeated)
        for warning in self._counter.warnings:
            self._stages.observer.warn(warning)
        accounting = self._counter.accounting()
        self._check_bad_records(accounting)
        # An append may find nothing to keep. Its inputs are recorded all the same, so that the next passes over them.
        if not plan.base and (not train or (plan.val_inputs and not val)):
            if all(number in self._duplicates for number in range(len(plan.inputs))):
                raise BadInput(
                    "--val-input has all the input's records, which leaves nothing to train on. Name others."
                )
            if is_full and not train:
                raise BadInput(plan.too_long(self._counter.length_at_cut))
            counts = Counter(accounting["skipped"]) - skipped_in_training
            which = "--val-input" if train else "the input"
            if not counts:
                raise BadInput(f"No documents, since {which} has no records. Check that it is not empty, and --format.")
            skipped = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
            suspects = "the files, --text-field and --skip-docs"
            if FILTERED in counts:
                suspects = f'--where "{plan.recipe.where:.200}"; then {suspects}'
            raise BadInput(f"No documents are left of {which} (records skipped: {skipped}). Check {suspects}.")
        if train and (empty := [name for name, kind in self._types.items() if kind is None]):
            self._stages.observer.warn(f"No document has a value for {', '.join(map(repr, empty))}. Check --keep.")
        if self._choice:
            sort_subjects(self._choice)
        counter = self._counter
        digests = {number: digest for number, digest in counter.digests.items() if number not in self._duplicates}
        return Corpus(
            train,
            val,
            accounting,
            self._engine,
            self._choice,
            counter.examples,
            counter.unchecked,
            digests,
            self._duplicates,
            settled(widened(self._ingested.types, self._types)),
            {"all": accounting["tokens"], "last": accounting["tokens"] - counter.extra_tokens},
        )

    def _find_duplicates(self) -> tuple[dict[int, int], list[list[Input]]]:
        """More inputs to leave out, and the groups of equal ones that are all read since the user named them."""
        plan, counter = self._plan, self._counter
        inputs, before = plan.all_inputs, len(self._ingested.inputs)
        digests = {number: digest for number, digest in counter.digests.items() if digest.rows}
        if (cut := counter.cut_short) is not None and not inputs[cut].pipe:
            match = match_inputs({cut: inputs[cut]}, digests, plan.reading, self._stages).get(cut)
            if match and match.same is not None:
                digests[cut] = digests[match.same]
        groups: dict[Digest, list[int]] = defaultdict(list)
        for number in sorted(digests):
            groups[digests[number]].append(number)
        ingested = {digest: number for number, digest in stored_digests(self._ingested.inputs).items()}
        duplicates: dict[int, int] = {}
        repeated = []
        for digest, numbers in groups.items():
            if digest in ingested:
                duplicates |= {number: ingested[digest] for number in numbers if not inputs[number].pipe}
                continue
            val = [number for number in numbers if number >= len(plan.inputs)]
            alike = val or numbers  # validation keeps what training has too
            left_out = dict.fromkeys(set(numbers).difference(alike), alike[0])
            if listed := [number for number in alike if inputs[number].listed]:
                left_out |= dict.fromkeys(listed[1:], listed[0])
            duplicates |= {number: before + original for number, original in left_out.items()}
            if len(alike) > 1:
                repeated.append([inputs[number] for number in alike])
        return duplicates, repeated

    def _warn_of_duplicates(self, repeated: list[list[Input]]) -> None:
        warn, inputs = self._stages.observer.warn, self._plan.all_inputs
        if left_out := sorted(self._duplicates.keys() - self._ingested.duplicates.keys()):
            all_names = [*(entry["name"] for entry in self._ingested.inputs), *(item.name for item in inputs)]
            original = self._duplicates[left_out[0]]
            flag = "--val-input " if original >= len(self._ingested.inputs) + len(self._plan.inputs) else ""
            warn(
                f"Left out {counted(len(left_out), 'duplicate file')}: {inputs[left_out[0]].name} has the same "
                f"records as {flag}{all_names[original]}."
            )
        if repeated:
            names = [item.name for item in max(repeated, key=len)]
            also = next((f" (also as {name})" for name in names if name != names[0]), "")
            more = f" In all, {len(repeated):,} files are repeated." if len(repeated) > 1 else ""
            warn(
                f"{names[0]} is among the inputs {len(names)} times{also}, and is read each time.{more} "
                "If that is not meant, name each file once."
            )

    def _encode(self, stage: str, inputs: Sequence[Input], file_base: int, limits: Limits) -> list[Slice]:
        """With a limit, units go out in waves sized by what the earlier ones held, so reading stops soon after it."""
        counter = self._counter
        # Duplicates stay in the plan of units, so that the other units stay the same.
        planned = plan_units(shared_in(self._stages.workspace.folder, inputs), self._unit_bytes, self._cuts)
        units = [
            (first, unit)
            for first, unit in planned
            if len(self._duplicates_in(file_base + first, unit)) < len(unit.inputs)
        ]
        counter.begin(limits, for_validation=stage == "encode-val")
        done = documents = tokens = 0
        while done < len(units) and not counter.full:
            if limits.bounded:
                unit_limits = counter.limits
                wave = units[done : done + _wave(unit_limits, done, documents, tokens)]
            else:
                unit_limits, wave = Limits(), units
            # A pipe's one result must serve however many duplicates before it are left out later.
            assignments = [
                self._assignment(
                    file_base + first, unit, limits if unit.inputs[0].pipe and limits.bounded else unit_limits
                )
                for first, unit in wave
            ]
            assignments = self._with_blocks(assignments)
            results = self._stages.run(stage, assignments, UnitSummary, _stopped, self._preload)
            with closing(results):
                for summary, (first, unit) in zip(results, wave):
                    self._note(summary, unit)
                    counter.add(file_base + first, unit, summary)
                    documents += sum(part.documents for part in summary.parts)
                    tokens += sum(part.tokens for part in summary.parts)
                    if counter.full:
                        break
            done += len(wave)
        counter.end_file(is_cut_short=counter.full)
        return counter.slices

    def _duplicates_in(self, first_file: int, unit: Unit) -> tuple[int, ...]:
        return tuple(number for number in range(len(unit.inputs)) if first_file + number in self._duplicates)

    def _assignment(self, first_file: int, unit: Unit, limits: Limits) -> Assignment:
        # A pipe gives other records in each run, so no earlier result may be taken for its own.
        files = [(item.name, item.size, item.version, self._nonce if item.pipe else item.query) for item in unit.inputs]
        duplicates = self._duplicates_in(first_file, unit)
        identity = msgspec.json.encode([first_file, files, duplicates, unit.start, unit.stop, unit.cuts, limits])
        key = xxhash.xxh3_128_hexdigest(self._shared_identity + identity)[:20]
        options = self._plan.options
        work = EncodeUnit(
            unit=unit,
            name=f"unit-{key}",
            store=self._store,
            tokenizer=str(self._tokenizer),
            fast=self._fast,
            reading=self._plan.reading,
            settings=self._settings,
            limits=limits,
            stop_on_bad=options.on_error == "fail",
            part_tokens=self._part_tokens,
            part_documents=options.sizes.part_documents,
            validation=self._ingested.validation,
            duplicates=duplicates,
        )
        return Assignment(work, max(1, unit.size), key, here=unit.inputs[0].pipe, subject=_files_of(unit))

    def _with_blocks(self, assignments: list[Assignment]) -> list[Assignment]:
        """A whole file that is much of the work gets its share of the local workers."""
        stages, block_bytes = self._stages, self._plan.options.sizes.block_bytes
        total = sum(assignment.weight for assignment in assignments)

        def changed(assignment: Assignment) -> Assignment:
            work = assignment.work
            assert isinstance(work, EncodeUnit)
            item, *others = work.unit.inputs
            if others or item.stream or work.unit.stop is not None:
                return assignment
            share = 1 if item.pipe else assignment.weight / total  # a pipe is read while nothing else runs
            workers = max(1, round(share * stages.workers)) if stages.executor.shares_memory else 1
            if workers == 1 and work.unit.size < _HUGE_FILE and not block_bytes:
                return assignment
            return assignment._replace(work=EncodeInBlocks(work, workers, block_bytes))

        return list(map(changed, assignments))

    def _preload(self) -> None:
        load_encoder(str(self._tokenizer), self._settings, self._fast)

    def _note(self, summary: UnitSummary, unit: Unit) -> None:
        try:
            self._types = widened(self._types, summary.types)
            widened(self._ingested.types, self._types)
        except TypeConflict as error:
            raise BadInput(f"{_files_of(unit)}: {error}. {MEND_FIELD}.") from None
        if self._engine["name"] == REFERENCE:  # a resumed run may have used both
            self._engine["name"] = summary.engine
        self._engine["fallback"] = self._engine["fallback"] or summary.fallback
        self._choice = merge_choices(self._choice, summary.choice)
        for warning in summary.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._stages.observer.warn(warning)

    def _check_bad_records(self, accounting: Accounting) -> None:
        bad, records = count_bad(accounting["skipped"]), accounting["records"]
        name = self._plan.bad_records
        listing = self._plan.options.target / name
        output = DatasetOutput(self._plan.options.target)
        output.withdraw(name)
        if bad:
            output.publish(self._stages.workspace, name, self._counter.bad_record_lines())
        most = self._plan.options.max_errors
        is_count = most > 1
        lost = bad + accounting["skipped"].get("missing_field", 0)
        if lost > (most if is_count else most * records):
            allowed = f"{most:,.0f}" if is_count else f"{most * 100:g}%"
            what, why = "are bad" if lost == bad else "cannot be used", self._counter.explain_loss(str(listing))
            raise BadInput(
                f"{lost:,} of {records:,} records {what} ({lost / records:.2%}), and --max-errors allows {allowed}. "
                f"{why}."
            )


def _files_of(unit: Unit) -> str:
    names = [item.name for item in unit.inputs]
    return names[0] if len(names) == 1 else f"one of the {len(names)} files from {names[0]} to {names[-1]}"


def _stopped(summary: UnitSummary) -> bool:
    has_fault = summary.fault is not None and not summary.fault.mismatch
    return has_fault or summary.stopped_on_record or summary.damage is not None


def _wave(left: Limits, units: int, documents: int, tokens: int) -> int:
    """How many more units should meet the limits, going by the `units` so far."""
    if not documents:
        return max(1, units)
    # Each limit's need, as a multiple of what those units gave. The first to be met ends the run.
    needs = []
    if left.documents is not None:
        needs.append(left.documents / documents)
    if left.tokens is not None:
        needs.append(left.tokens / tokens)
    share = left.skip / documents + min(needs)
    return max(1, min(int(units * share) + 1, _WAVE_GROWTH * units))


class _Numbering(NamedTuple):
    """Turns a unit's own numbering into the corpus's."""

    file_base: int
    row_base: int
    files: list[FileSummary]


class _RowOfFile(NamedTuple):
    """In a unit's own numbering. These sort in source order."""

    file: int
    row: int


class _Kept(NamedTuple):
    """What the limits keep of one part."""

    first: int  # document
    last: int
    tokens: int
    events: Counter[str]
    records: int  # that have a document among those kept
    passed_over: int  # records of which --skip-docs takes every document
    end: _RowOfFile | None = None  # the first record that is not counted, if the limits end in this part
    extra_tokens: int = 0


class RecordCounter:
    """Takes the units' summaries in source order. Applies the limits, counts every record, and stops at bad input."""

    def __init__(self, store: PartStore, plan: TokenizePlan) -> None:
        self._store = store
        self._kind = plan.recipe.kind
        self._appends = plan.base is not None
        self._inputs = plan.all_inputs
        self._reading = plan.reading
        self._skip_bad = plan.options.on_error == "skip"
        self.limits = Limits()  # what is left of them
        self._for_validation = False
        self.length_at_cut = 0  # of the first document that the limits could have kept of the part that they cut
        self.full = False
        self.slices: list[Slice] = []
        self._counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}  # the first record with each reason that is warned of
        self.warnings: list[str] = []
        self.unchecked: str | None = None  # the compressed input in which the limits ended, far from its checksum
        self.digests: dict[int, Digest] = {}  # of the files that were read to their end
        self.cut_short: int | None = None  # the file in which the limits ended
        self._written_records = self._documents = self._tokens = self.extra_tokens = 0
        self._with_bad_records: list[tuple[str, _Numbering, _RowOfFile | None]] = []
        self._shape: Shape | None = None  # of the first record that lacks the field
        self._file = -1  # the current one
        self._so_far = FileSummary()  # of that file, over its units

    def begin(self, limits: Limits, for_validation: bool) -> None:
        """Begin the training or the validation inputs, which have limits of their own."""
        self._for_validation = for_validation
        self.limits = limits
        self.full = False
        self.slices = []

    def add(self, first_file: int, unit: Unit, summary: UnitSummary) -> None:
        numbering = _Numbering(first_file, self._so_far.rows if unit.start else 0, summary.files)
        if summary.fault and summary.fault.mismatch:
            raise _EngineMismatch(f"{summary.fault.detail} of {self._inputs[first_file + len(summary.files) - 1].name}")
        last_file = len(summary.files)
        for part in summary.parts:
            end = self._take(part, numbering._replace(row_base=numbering.row_base + part.row_base))
            if end is not None:
                last_file = end.file + 1
                break
        for number, file in enumerate(summary.files[:last_file], first_file):
            self._follow_file(number, file)
        if self.full and last_file == len(summary.files):
            name = self._inputs[self._file].name
            if summary.damage:
                raise BadInput(
                    f"{name}: {summary.damage}. This was found past the limit, but the documents before it cannot be "
                    "trusted without the file's checksum."
                )
            if summary.unchecked:
                self.unchecked = name
        if summary.fault and not self.full:
            if summary.fault.lacking:
                raise self._lacks_fields(summary.fault.lacking)
            where = self._position_of(summary.fault, summary.files[-1])
            raise BadInput(f"{self._inputs[self._file].name}{where}: {summary.fault.detail}.")

    def _position_of(self, fault: Fault, file: FileSummary) -> str:
        rows = self._so_far.rows
        if fault.is_of_file:
            return ""
        if fault.line:
            return f", line {fault.line}"
        if file.format == "jsonl":
            return f", line {rows + 1}"
        return f", after row {rows}" if rows else ""

    def end_file(self, is_cut_short: bool = False) -> None:
        """Call when the current file has been read to its end, or as far as the limits allow."""
        file = self._so_far
        if file.lacking and file.lacking.fields:
            if not is_cut_short:
                raise self._lacks_fields(file.lacking)
            # The rest of the file may have the field, and how much of that was read depends on the units.
            cause = file.lacking.cause("no record before the limit")
            self.warnings.append(f"{self._inputs[self._file].name}: {cause}. {file.lacking.remedy()}.")
        if file.without_field and not file.with_field and not file.rejected_with_field:
            shape = file.shape or Shape()
            remedy = self._remedy(remedy_for_file(shape, self._kind, file.format, file.without_field))
            raise BadInput(
                f"{self._inputs[self._file].name}: no record has a value in the field {self._wanted}. Its fields "
                f"are: {shape.listed}. {remedy}."
            )
        self._shape = self._shape or file.shape
        if is_cut_short:
            self.cut_short = self._file
        elif self._file >= 0:
            self.digests[self._file] = file.digest
        self._file = -1
        self._so_far = FileSummary()

    @property
    def _wanted(self) -> str:
        if not self._reading.columns:
            return " or ".join(map(repr, self._reading.text_fields))
        return repr(self._reading.columns[0]) if self._kind == "tokens" else f"that a {self._kind} record needs"

    def _remedy(self, otherwise: str) -> str:
        fixed = f"that the records are {self._kind}, and the names of their fields"
        return remedy_for_append(fixed) if self._appends else otherwise

    def explain_loss(self, listing: str) -> str:
        """For a run that has lost more records than --max-errors allows."""
        bad, lacking = count_bad(self._counts), self._counts["missing_field"]
        if lacking > bad:
            shape, first = self._shape or Shape(), self.examples["missing_field"]
            return (
                f"{lacking:,} lacked the field that the others are read from. The first is {first}, whose fields are: "
                f"{shape.listed}. {self._remedy(remedy_for_mix(shape, self._kind, self._reading))}"
            )
        if self._have_one_fault(self._counts):
            return f"They are listed in {listing}. All have the fault of the first: {self._common_fault()}"
        return f"They are listed in {listing}. Fix them, or raise --max-errors"

    def _have_one_fault(self, reasons: Counter[str]) -> bool:
        """Whether all records so far are bad in one way, so that skipping them would leave nothing."""
        return not self._documents and sum(map(is_bad, reasons)) == 1

    def _common_fault(self) -> str:
        name, where, event = next(self._bad_records())
        hint = " If the file is not JSON Lines, name its --format" if event.reason == "broken_json" else ""
        return f"{name}, {where}: {event.detail}.{hint}".removesuffix(".")

    def _lacks_fields(self, lacking: Lacking) -> BadInput:
        remedy = remedy_for_append("--where") if self._appends else lacking.remedy()
        if self._for_validation:
            remedy = "--where applies to --val-input too. Add the field there, or use --val-tokens instead"
        return BadInput(f"{self._inputs[self._file].name}: {lacking.cause()}. {remedy}.")

    def _follow_file(self, number: int, file: FileSummary) -> None:
        if number != self._file:
            self.end_file()
            self._file = number
        self._so_far.add(file)

    def _take(self, part: PartSummary, numbering: _Numbering) -> _RowOfFile | None:
        """Count a part, or as much of it as the limits allow. If they end in it, say at which file and row."""
        kept = self._kept_of(part)
        if any(map(is_bad, kept.events)):
            self._with_bad_records.append((part.name, numbering, kept.end))
            if not self._skip_bad or any(reason in kept.events for reason in FATAL_REASONS):
                raise self._first_stop(not part.documents and self._have_one_fault(kept.events))
        if unseen := {reason for reason in kept.events if notice_of(reason) and reason not in self.examples}:
            self._find_examples(part.name, numbering, kept.first, unseen)
        documents = kept.last - kept.first
        self._counts += kept.events + Counter(skip_docs=kept.passed_over)
        self._written_records += kept.records
        self._documents += documents
        self._tokens += kept.tokens
        self.extra_tokens += kept.extra_tokens
        self.limits = self.limits.after(kept.first, documents, kept.tokens)
        if documents:
            file_base, row_base, _ = numbering
            self.slices.append(
                Slice(part.name, kept.tokens, documents, kept.first, kept.last, file_base=file_base, row_base=row_base)
            )
        self.full = kept.end is not None
        return kept.end

    def _first_stop(self, all_share_it: bool) -> BadInput:
        stops = (bad for bad in self._bad_records() if not self._skip_bad or bad[2].reason in FATAL_REASONS)
        name, where, event = next(stops)
        if event.reason not in FATAL_REASONS:
            may_be_damage = is_compressed(name) and event.reason in ("broken_json", "invalid_utf8")
            hint = " A damaged download can look like this too: test it, as with `gzip -t`." if may_be_damage else ""
            fault = (
                self._common_fault() if all_share_it else f"{name}, {where}: {event.detail}, or pass --on-error skip"
            )
            return BadInput(f"{fault}.{hint}")
        if event.reason == TYPE_ERROR and self._appends:
            return BadInput(f"{name}, {where}: {event.detail}. {remedy_for_append('--where')}.")
        return BadInput(f"{name}, {where}: {event.detail}.")

    def _kept_of(self, part: PartSummary) -> _Kept:
        """The part itself is read only if a limit may fall within it."""
        limits = self.limits
        records = part.documents - part.extra_documents
        if 0 < part.documents <= limits.skip:
            events = Counter({reason: count for reason, count in part.events.items() if reason not in NOTES})
            return _Kept(part.documents, part.documents, 0, events, 0, records)
        first = min(limits.skip, part.documents)
        meets_documents = limits.documents is not None and part.documents - first >= limits.documents
        meets_tokens = limits.tokens is not None and part.tokens >= limits.tokens
        if first or meets_documents or meets_tokens:
            return self._cut(Part(self._store, part.name), first)
        return _Kept(0, part.documents, part.tokens, Counter(part.events), records, 0, None, part.extra_tokens)

    def _cut(self, part: Part, first: int) -> _Kept:
        limits, index = self.limits, part.index
        start = int(index["start"][first])
        self.length_at_cut = int(index["end"][first]) - start
        last = len(index) if limits.documents is None else min(len(index), first + limits.documents)
        if limits.tokens is not None:
            last = min(last, int(index["end"].searchsorted(start + limits.tokens, "right")))
        tokens = int(index["end"][last - 1]) - start if last > first else 0

        def row_of(document: int) -> _RowOfFile:
            return _RowOfFile(int(index["file"][document]), int(index["row"][document]))

        end = None
        is_met_exactly = last - first == limits.documents or tokens == limits.tokens  # nothing later is looked at
        ends_within_record = first < last < len(index) and row_of(last - 1) == row_of(last)
        if is_met_exactly or ends_within_record:
            file, row = row_of(last - 1)
            end = _RowOfFile(file, row + 1)
        elif last < len(index):
            end = row_of(last)
        events = []
        for file, event in part.events:
            is_past_end = end is not None and (file, event.row) >= end
            is_of_skipped_document = event.reason in NOTES and (file, event.row) < row_of(first)
            if not is_past_end and not is_of_skipped_document:
                events.append(event)
        passed_over = count_records(index[: first + 1]) - 1 if first else 0
        kept = index[first:last]
        return _Kept(
            first, last, tokens, count_reasons(events), count_records(kept), passed_over, end, extra_tokens(kept)
        )

    def _find_examples(self, name: str, numbering: _Numbering, first_kept: int, reasons: set[str]) -> None:
        part = Part(self._store, name)
        for file, event in part.events:
            if event.reason not in reasons or event.reason in self.examples:
                continue
            if event.reason in NOTES and (file, event.row) < part.index[["file", "row"]][first_kept].item():
                continue  # its document is one of --skip-docs
            source, where, _ = self._located(numbering, file, event)
            self.examples[event.reason] = f"{source}, {where}: {event.detail}" if event.detail else f"{source}, {where}"

    def _bad_records(self) -> Iterator[tuple[str, str, Event]]:
        for part, numbering, end in self._with_bad_records:
            for file, event in Part(self._store, part).events:
                if is_bad(event.reason) and (end is None or (file, event.row) < end):
                    yield self._located(numbering, file, event)

    def _located(self, numbering: _Numbering, file: int, event: Event) -> tuple[str, str, Event]:
        """The name of an event's file, its position there in words, and the event as the whole file numbers it."""
        row = event.row + numbering.row_base
        line = row if numbering.files[file].format == "jsonl" else event.line
        where = f"line {line}" if line else f"row {row}"
        return self._inputs[numbering.file_base + file].name, where, event._replace(row=row, line=line)

    def bad_record_lines(self) -> Iterator[bytes]:
        for name, _, event in self._bad_records():
            listed = {
                "file": name,
                "line": event.line,
                "row": event.row,
                "reason": event.reason,
                "detail": event.detail,
            }
            yield json.dumps(listed).encode() + b"\n"

    def accounting(self) -> Accounting:
        counts = dict(sorted(self._counts.items()))
        skipped = {reason: count for reason, count in counts.items() if reason not in NOTES}
        accounting: Accounting = {
            "records": self._written_records + sum(skipped.values()),
            "documents": self._documents,
            "tokens": self._tokens,
            "skipped": skipped,
            "notes": {reason: count for reason, count in counts.items() if reason in NOTES},
        }
        if self._documents > self._written_records:
            accounting["extra_documents"] = self._documents - self._written_records
        return accounting
