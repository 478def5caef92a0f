"""Read the questions once at planning time, so that every worker and every resume reads their answers alike."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from lmshard.encode.choice.survey import AnswerSurvey
from lmshard.encode.record import ChoiceFields
from lmshard.errors import LmshardError
from lmshard.format.recipe import TokenizeRecipe
from lmshard.lookup import MISSING, lookup
from lmshard.observer import Observer
from lmshard.sources.batches import BrokenFile, Reading, Unreachable
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.records import Records

_ENOUGH_RECORDS = 50_000


def with_answers_decided(
    recipe: TokenizeRecipe, inputs: list[Input], reading: Reading, observer: Observer
) -> TokenizeRecipe:
    if recipe.answer_as:
        return recipe
    verdict = _survey(recipe, inputs, reading).verdict()
    for warning in verdict.warnings:
        observer.warn(warning)
    return dataclasses.replace(recipe, answer_as=verdict.answer_as)


def require_same_answers(recipe: TokenizeRecipe, inputs: list[Input], reading: Reading) -> None:
    """An append reads answers as the dataset did, which would go wrong in silence if the new files count otherwise."""
    if objection := _survey(recipe, inputs, reading).objection(recipe.answer_as):
        insist = f", or pass --answer-as {recipe.answer_as} if that reading is right" if recipe.answer_as else ""
        raise LmshardError(
            f"The new files do not write their answers as the dataset's did. {objection}. Rewrite the answers, or "
            f"tokenize these files into another -o{insist}."
        )


def _survey(recipe: TokenizeRecipe, inputs: list[Input], reading: Reading) -> AnswerSurvey:
    survey = AnswerSurvey(ChoiceFields.named_by(recipe))
    is_limited = recipe.max_docs is not None or recipe.max_tokens is not None  # the input may then have no end
    kept_records = _records(inputs, replace(reading, where=recipe.where))  # the others' answers are never read
    for count, (item, row, record) in enumerate(kept_records, 1):
        survey.add(record, item.name, row)
        if count % _ENOUGH_RECORDS == 0 and (is_limited or not survey.verdict().warnings):
            break
    return survey


def require_context_field(field: str, inputs: list[Input], reading: Reading) -> None:
    """A misspelled name would drop every passage."""
    count = 0
    for count, (_, _, record) in enumerate(_records(inputs, reading), 1):
        if lookup(record, field) is not MISSING:
            return
        if count == _ENOUGH_RECORDS:
            break
    if count:
        raise LmshardError(f"None of the first {count:,} records has the field {field!r}. Check --context-field.")


def _records(inputs: list[Input], reading: Reading) -> Iterator[tuple[Input, int, dict[str, Any]]]:
    for item in inputs:
        try:
            for batch in Records(item, Unit([item]), reading, replay=True):
                for row, record in zip(batch.rows, batch.values):
                    yield item, row, record
        except Unreachable as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except BrokenFile:  # the run reports it, with its line
            continue
