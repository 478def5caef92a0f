"""What to do with a file in which no record has the text field, to judge by the fields that it has."""

import re

from lmshard.encode.record import ANSWERS, QUESTIONS, choice_columns
from lmshard.sources.selection import KEYED_BY_ROW

_ID_FIELDS = {"input_ids", "token_ids", "tokens", "ids", "input_tokens", "prompt_ids", "completion_ids"}
_BESIDE_IDS = re.compile(r"(.*_)?(masks?|ids?|idx|index|labels?|len|lengths?|count|tokens|tags|targets|source|url)")
_CHOICES = {"choices", "options", "endings", "question.choices", "choices.text", "options.a"}


def remedy_for_append(fixed: str) -> str:
    """No flag helps there, since one that differs from the dataset's own is refused."""
    return (
        f"Under --append, OUT fixes {fixed}. Rewrite this file to match, or tokenize it into another -o and give the "
        "loader both datasets"
    )


def remedy_for_text(names: list[str], form: str | None, records: int) -> str:
    fields = {name.casefold() for name in names}
    if fields & _ID_FIELDS and all(_BESIDE_IDS.fullmatch(field) for field in fields - _ID_FIELDS):
        return "These records are tokenized already. Pass --kind tokens, with the --tokenizer that made them"
    is_one_object = records == 1 and form in ("json", "jsonl")
    if is_one_object and fields and all(field.partition(".")[0].isdigit() for field in fields):
        return f"This is one object, {KEYED_BY_ROW}"
    remedy = "Name the right one with --text-field"
    asked = [name for name in (*QUESTIONS, "prompt", "instruction") if name in fields]
    answered = [name for name in (*ANSWERS, "answer", "output", "solution") if name in fields]
    if fields & _CHOICES or {"a", "b", "c"} <= fields or choice_columns(fields):
        return f"{remedy}, or for multiple choice, pass --question-field, --choices-field and --answer-field as needed"
    if asked and answered:
        return f"{remedy}, or to fine-tune, pass --prompt-field {asked[0]} --completion-field {answered[0]}"
    if form in ("csv", "tsv", "tsv-unquoted"):
        return f"{remedy}; if those are values, the file has no header, so add one"
    return f"{remedy}. If the text lies within a list, save that list's records as JSON Lines"
