"""`lmshard show`, and how it prints text: headed by its source and fields, with the trained tokens marked."""

import json
import os
import sys
from functools import partial
from typing import Any

import click

from lmshard.cli.flags import command
from lmshard.cli.reports import print_result
from lmshard.display import tell_warning
from lmshard.errors import counted, safe
from lmshard.jobs.perform import Result
from lmshard.options.commands import ShowOptions

_VALUE_CHARACTERS, _PIECE_VALUE_CHARACTERS, _PIECE_LINE_CHARACTERS = 200, 60, 240
_TOKENS_ON_A_TERMINAL = 4096


@command(ShowOptions, "Print a document, or what one GPU saw at one step.")
def show(options: ShowOptions) -> None:
    """Print a document, or exactly what one GPU saw at one step, traced to source files and rows.

    \b
    Examples:
      lmshard show out
      lmshard show out --doc 7
      lmshard show out --step 1200 --rank 3 --world-size 8 --batch-size 4 --seq-len 1024 --seed 42
      lmshard show run.yaml --step 120000 --rank 3 --world-size 64
      lmshard show --state loader.json --steps 2 --rank 3 --world-size 8 --batch-size 4
    """
    from lmshard.jobs.show import read_document, read_first_documents, read_steps

    color = options.color
    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if options.doc is not None:
        most = _TOKENS_ON_A_TERMINAL if sys.stdout.isatty() and not options.json else None
        result, report = read_document(options, options.doc, tell_warning, most), _one_document
    elif options.wants_steps:
        result, report = read_steps(options, tell_warning), _steps
    else:
        result, report = read_first_documents(options, tell_warning), _first_documents
    print_result(result, partial(report, color=color), options.json, color)


def _first_documents(result: Result, color: bool) -> list[str]:
    lines = [line for document in result["documents"] for line in (*_document(document, color), "")]
    of_all = counted(result["count"], _noun(result["documents"][0]))
    return [*lines, f"{len(result['documents'])} of {of_all}. For one, pass --doc N; for a batch, --step N."]


def _one_document(result: Result, color: bool) -> list[str]:
    is_cut = len(result["tokens"]) < result["length"]
    return _document(result, color) + (["For all of it, pipe this command to `less` or a file."] if is_cut else [])


def _document(result: Result, color: bool) -> list[str]:
    heading = f"{_noun(result)} {result['document']}: {_origin(result)}, {result['length']:,} tokens"
    if "runs" in result:
        heading += f", {result['trained']:,} trained ({_legend(color)})"
    if result.get("excluded"):
        heading += ", excluded"
    fields = [f"   {field}" for field in _fields(result, _VALUE_CHARACTERS)]
    rest = result["length"] - len(result["tokens"])
    text = _text(result, color) + (_heading(f"… and {counted(rest, 'more token')}", color) if rest else "")
    return [_heading(line, color) for line in (heading, *fields)] + [text]


def _noun(document: Result) -> str:
    return f"{document['split']} {'piece' if document.get('packed') else 'document'}"


def _steps(result: Result, color: bool) -> list[str]:
    lines = [safe(result["assumes"])] if "assumes" in result else []
    for step in result["steps"]:
        for number, row in enumerate(step["rows"]):
            what = f"sample {row['sample_id']} of {row['dataset']}" if "dataset" in row else "filling"
            stage = f" ({step['stage']})" if "stage" in step else ""
            where = f"step {step['step']}{stage}, rank {result['rank']} of {result['world_size']}, batch row {number}"
            lines.append(_heading(f"== {where}: {what}", color))
            for piece in row.get("pieces", ()):
                lines.append(_heading(f"-- positions {piece['start']} to {piece['end'] - 1}: {_origin(piece)}", color))
                if fields := ", ".join(_fields(piece, _PIECE_VALUE_CHARACTERS)):
                    lines.append(_heading(f"   {_shortened(fields, _PIECE_LINE_CHARACTERS)}", color))
                lines.append("(excluded, and served as padding)" if piece.get("excluded") else _text(piece, color))
            if row.get("pieces") == []:  # a bare folder has neither index nor tokenizer
                lines.append(" ".join(map(str, row["input_ids"])))
    return lines


def _origin(piece: Result) -> str:
    origin = f"{piece['source']}, row {piece['row']}"
    if piece["offset"]:
        origin += f", from token {piece['offset']}"
    return origin


def _fields(piece: Result, characters: int) -> list[str]:
    """Written as JSON, so that a line break in a name or a value stays on its line."""

    def written(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    return [
        f"{_shortened(written(name)[1:-1], characters)}: {_shortened(written(value), characters)}"
        for name, value in piece["fields"].items()
    ]


def _shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[: characters - 1]}…"


def _legend(color: bool) -> str:
    return "in green" if color else "between ⟦ and ⟧"


def _heading(text: str, color: bool) -> str:
    return click.style(safe(text), bold=True) if color else safe(text)


def _text(piece: Result, color: bool) -> str:
    if "runs" not in piece:
        return safe(piece["text"])
    return "".join(_marked(safe(run["text"]), run["trained"], color) for run in piece["runs"])


def _marked(text: str, trained: bool, color: bool) -> str:
    if color:
        return click.style(text, fg="green") if trained else click.style(text, dim=True)
    return f"⟦{text}⟧" if trained else text
