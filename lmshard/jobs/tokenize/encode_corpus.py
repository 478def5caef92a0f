"""The encode stage: from inputs to slices of parts, and the accounting."""

import os
from collections.abc import Sequence
from contextlib import closing

import msgspec
import xxhash
from msgspec import Struct

from lmshard.encode.documents import Encoding
from lmshard.encode.encoders import load_encoder
from lmshard.encode.engine import REFERENCE
from lmshard.format import layout
from lmshard.format.atomic import atomic_file, write_file
from lmshard.format.events import is_bad
from lmshard.format.manifest import Accounting, Choice
from lmshard.jobs.tokenize.encode_unit import EncodeUnit, Limits, UnitSummary
from lmshard.jobs.tokenize.ledger import EngineMismatch, Ledger
from lmshard.jobs.tokenize.parts import Slice, Store, part_names
from lmshard.jobs.tokenize.plan import Plan
from lmshard.runner.stages import Stages, Step
from lmshard.runner.workspace import PARTS, BadInput
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.units import parquet_cuts, plan_units, unit_size

_SMALLEST_PART = 1 << 20
_WAVE_GROWTH = 16


class Corpus(Struct):
    train: list[Slice]
    val: list[Slice]  # from --val-input
    accounting: Accounting
    engine: dict[str, str | None]
    choice: Choice | None


def encode_corpus(plan: Plan, encoding: Encoding, store: Store, stages: Stages) -> Corpus:
    """If the fast engine is caught out, everything is encoded again by the reference."""
    try:
        return _Encoding(plan, encoding, store, stages).run()
    except EngineMismatch as mismatch:
        stages.observer.warn(f"Starting again with the slower reference engine: {mismatch}.")
        stages.workspace.revise("fallback", str(mismatch))
        stages.workspace.free(set(os.listdir(stages.workspace.folder / PARTS)))
        return _Encoding(plan, encoding, store, stages).run()


def free_unused_parts(corpus: Corpus, stages: Stages) -> None:
    """Those past the limits, and those of an earlier run on other input."""
    present = {name for name in os.listdir(stages.workspace.folder / PARTS) if name.startswith("unit-")}
    stages.workspace.free(present - part_names(corpus.train, corpus.val))


class _Encoding:
    def __init__(self, plan: Plan, encoding: Encoding, store: Store, stages: Stages) -> None:
        self._plan, self._encoding, self._store, self._stages = plan, encoding, store, stages
        workspace, options, inputs = stages.workspace, plan.options, [*plan.inputs, *plan.val_inputs]
        fallback = workspace.settle("fallback", None)
        self._fast = options.engine == "auto" and fallback is None
        self._engine = {"name": None, "fallback": fallback}
        self._choice: Choice | None = None
        self._unit_bytes = workspace.settle("unit_bytes", options.sizes.unit_bytes or unit_size(inputs, stages.workers))
        self._cuts = workspace.settle("cuts", parquet_cuts(inputs, stages.workers))
        self._ledger = Ledger(store, inputs, plan.reading, options.on_error == "skip")
        text = plan.tokenizer.text.encode()
        self._tokenizer = workspace.folder / f"tokenizer-{xxhash.xxh3_64_hexdigest(text)}.json"
        if not self._tokenizer.exists():
            write_file(self._tokenizer, text, workspace.scratch)
        self._part_tokens = min(options.sizes.part_tokens, max(options.shard_tokens, _SMALLEST_PART))
        # A unit is known by what decides its parts, so a run on a repaired file reuses the units of all the others.
        self._recipe = msgspec.json.encode([self._tokenizer.name, plan.reading, encoding, self._part_tokens, fallback])

    def run(self) -> Corpus:
        options, plan = self._plan.options, self._plan
        train = self._encode("encode", plan.inputs, 0, Limits(options.skip_docs, options.max_docs, options.max_tokens))
        val = self._encode("encode-val", plan.val_inputs, len(plan.inputs), Limits())
        accounting = self._ledger.accounting()
        self._check_bad_records(accounting)
        if not train or (plan.val_inputs and not val):
            skipped = ", ".join(f"{count:,} {reason}" for reason, count in accounting["skipped"].items()) or "none"
            raise BadInput(
                f"No documents are left of {'--val-input' if train else 'the input'} (records skipped: {skipped}). "
                "Check the files, --text-field, --skip-docs and --max-tokens."
            )
        return Corpus(train, val, accounting, self._engine, self._choice)

    def _encode(self, stage: str, inputs: Sequence[Input], file_base: int, limits: Limits) -> list[Slice]:
        """With a limit, units go out in waves sized by what the earlier ones held, so reading stops soon after it."""
        ledger, units = self._ledger, list(plan_units(inputs, self._unit_bytes, self._cuts))
        ledger.begin(limits)
        done = documents = tokens = 0
        while done < len(units) and not ledger.full:
            wave = units[done : done + _wave(ledger.limits, done, documents, tokens)] if limits.bounded else units
            steps = [
                self._step(file_base + first, unit, ledger.limits if limits.bounded else Limits())
                for first, unit in wave
            ]
            results = self._stages.run(stage, steps, UnitSummary, _stopped, self._preload)
            with closing(results):
                for summary, (first, unit) in zip(results, wave):
                    self._note(summary)
                    ledger.add(file_base + first, unit, summary)
                    documents += sum(part.documents for part in summary.parts)
                    tokens += sum(part.tokens for part in summary.parts)
                    if ledger.full:
                        break
            done += len(wave)
        ledger.end_file()
        return ledger.slices

    def _step(self, first_file: int, unit: Unit, limits: Limits) -> Step:
        files = [(item.name, item.size, item.version, item.pipe and os.urandom(8)) for item in unit.inputs]
        identity = msgspec.json.encode([first_file, files, unit.start, unit.stop, unit.cuts, limits])
        key, options = xxhash.xxh3_128_hexdigest(self._recipe + identity)[:20], self._plan.options
        work = EncodeUnit(
            unit,
            f"unit-{key}",
            self._store,
            str(self._tokenizer),
            self._fast,
            self._plan.reading,
            self._encoding,
            limits,
            options.on_error == "fail",
            self._part_tokens,
            options.sizes.part_documents,
        )
        return Step(work, max(1, unit.size), key, here=unit.inputs[0].pipe)

    def _preload(self) -> None:
        load_encoder(str(self._tokenizer), self._encoding, self._fast)

    def _note(self, summary: UnitSummary) -> None:
        if self._engine["name"] in (None, REFERENCE):  # a resumed run may have used both
            self._engine["name"] = summary.engine
        self._engine["fallback"] = self._engine["fallback"] or summary.fallback
        if summary.choice and self._choice:
            self._choice["subjects"] |= summary.choice["subjects"]
            self._choice["letter_ids"] = max(self._choice["letter_ids"], summary.choice["letter_ids"], key=len)
        self._choice = self._choice or summary.choice

    def _check_bad_records(self, accounting: Accounting) -> None:
        workspace, most = self._stages.workspace, self._plan.options.max_errors
        bad, path = (
            sum(count for reason, count in accounting["skipped"].items() if is_bad(reason)),
            workspace.out / layout.BAD_RECORDS,
        )
        path.unlink(missing_ok=True)
        if bad:
            with atomic_file(path, workspace.scratch) as file:
                file.writelines(self._ledger.bad_record_lines())
        if bad > (most if most > 1 else most * accounting["records"]):
            allowed = f"{most:,.0f}" if most > 1 else f"{most * 100:g}%"
            raise BadInput(
                f"{bad:,} of {accounting['records']:,} records are bad ({bad / accounting['records']:.2%}), and "
                f"--max-errors allows {allowed}. They are listed in {path}. Fix them, or raise --max-errors."
            )


def _stopped(summary: UnitSummary) -> bool:
    return summary.stopped_on_record or (summary.fault is not None and not summary.fault.mismatch)


def _wave(left: Limits, units: int, documents: int, tokens: int) -> int:
    """How many more units should meet the limits, going by the `units` so far."""
    if not documents:
        return max(1, units)
    needed = [left.documents / documents if left.documents else None, left.tokens / tokens if left.tokens else None]
    share = left.skip / documents + min(need for need in needed if need is not None)
    return max(1, min(int(units * share) + 1, _WAVE_GROWTH * units))
