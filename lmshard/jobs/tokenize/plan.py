"""From tokenize's options to a plan: the inputs found, the tokenizer resolved and every default decided."""

import itertools
import os
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from lmshard.encode.description import Description
from lmshard.encode.documents import Chatting, Encoding
from lmshard.encode.record import columns_of, guess_kind
from lmshard.encode.tokenizer import resolve_tokenizer
from lmshard.errors import LmshardError
from lmshard.format.layout import token_dtype
from lmshard.format.manifest import fingerprint
from lmshard.options.jobs import TokenizeOptions
from lmshard.runner.observer import Observer
from lmshard.runner.workspace import Request
from lmshard.sources.batches import BrokenFile, Reading, Unreachable
from lmshard.sources.find import Finder
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.records import Records

# Options that change the bytes just as they are given.
_AS_GIVEN = (
    *("text_field", "format", "encoding", "separator", "special_tokens", "shard_tokens", "val_tokens", "val_from"),
    *("skip_docs", "max_docs", "max_tokens", "shuffle", "seed"),
)
_CHOICE_FIELDS = ("question_field", "choices_field", "answer_field", "subject_field")


class Plan(Struct, frozen=True):
    options: TokenizeOptions
    inputs: list[Input]
    val_inputs: list[Input]
    tokenizer: Description
    templates: dict[str, str]
    recipe: dict[str, Any]  # the manifest's "options": all that decides the bytes, but for the inputs

    @property
    def reading(self) -> Reading:
        return reading_of(self.recipe)

    @property
    def request(self) -> Request:
        inputs = [*self.inputs, *self.val_inputs]
        entries: list[Any] = [{"name": item.name, "size": item.size, "version": item.version} for item in inputs]
        return Request(self.recipe, entries, repeatable=not any(item.pipe for item in inputs))


def reading_of(recipe: dict[str, Any]) -> Reading:
    columns = columns_of(recipe["kind"], tuple(recipe.get(name, "") for name in _CHOICE_FIELDS))
    return Reading(recipe["text_field"], columns, recipe["format"], recipe["encoding"], recipe["separator"])


def encoding_of(recipe: dict[str, Any], templates: dict[str, str]) -> Encoding:
    encoding = Encoding(
        recipe["kind"],
        recipe["dtype"],
        recipe["seed"],
        recipe["bos_id"],
        recipe["eos_id"],
        recipe["special_tokens"] == "parse",
    )
    if encoding.kind == "chat":
        variables = tuple(sorted(recipe["template_variables"].items()))
        chat = Chatting(tuple(sorted(templates.items())), variables, recipe["train_on"], recipe.get("template_time"))
        return msgspec.structs.replace(encoding, chat=chat)
    if encoding.kind == "choice":
        return msgspec.structs.replace(encoding, choice_fields=tuple(recipe[name] for name in _CHOICE_FIELDS))
    return encoding


def make_plan(options: TokenizeOptions, observer: Observer) -> Plan:
    options = msgspec.structs.replace(options, out=os.path.abspath(os.path.expanduser(options.out)))
    if options.val_input and (options.val_tokens is not None or options.val_from != "sample"):
        raise LmshardError("--val-input makes shard 0 of all those inputs. Leave out --val-tokens and --val-from.")
    inputs, val_inputs = _find_inputs(options, observer)
    kind = _kind(options, inputs)
    tokenizer = resolve_tokenizer(options.tokenizer, options.trust_remote_code)
    if tokenizer.differs_from_file:
        observer.warn(
            f"AutoTokenizer gives other ids for {options.tokenizer} than its tokenizer.json does. lmshard follows "
            f"AutoTokenizer; to follow the file, pass --tokenizer {tokenizer.differs_from_file}"
        )
    recipe = {
        "command": "tokenize",
        "kind": kind,
        "tokenizer": tokenizer.fingerprint,
        "dtype": token_dtype(tokenizer.vocab_size),
    }
    details: dict[str, Any] = {name: getattr(options, name) for name in _AS_GIVEN}
    details |= {"val_inputs": len(val_inputs), **_framing(options, kind, tokenizer)}
    templates = _templates(options, tokenizer) if kind == "chat" else {}
    if kind == "chat":
        named = {"eos_token": options.eos_token, "bos_token": options.bos_token}
        variables = tokenizer.special_tokens | {role: token for role, token in named.items() if token}
        details |= {
            "train_on": options.train_on or "assistant",
            "chat_template": fingerprint(templates),
            "template_variables": variables,
        }
    elif kind == "choice":
        details |= {name: getattr(options, name) for name in _CHOICE_FIELDS}
    return Plan(options, inputs, val_inputs, tokenizer, templates, recipe | details)


def _find_inputs(options: TokenizeOptions, observer: Observer) -> tuple[list[Input], list[Input]]:
    def finder(split: str | None) -> Finder:
        hub = (options.subset, split, options.revision, options.download)
        return Finder(observer.warn, Path(options.out), *hub, any_extension=options.format is not None)

    with_splits = [text for text in options.inputs if finder(options.split).has_splits(text)]
    hub_flags = [f"--{name}" for name in ("subset", "split", "revision", "download") if getattr(options, name)]
    if hub_flags and not with_splits:
        observer.warn(f"No input is a hub dataset, so {', '.join(hub_flags)} does nothing: every file named is read.")
    inputs, val_inputs = finder(options.split).find(options.inputs), []
    for text in options.val_input:
        is_split = with_splits and text.replace("-", "").replace("_", "").isalnum() and not os.path.isfile(text)
        val_inputs += finder(text).find(with_splits) if is_split else finder(options.split).find([text])
    held_out = {item.name for item in val_inputs}
    if both := [item.name for item in inputs if item.name in held_out]:
        inputs = [item for item in inputs if item.name not in held_out]
        if not inputs:
            raise LmshardError(
                "--val-input names all of the input, which leaves nothing to train on. Name other files."
            )
        observer.warn(
            f"{len(both):,} input files, such as {both[0]}, are in --val-input too, and go to validation only."
        )
    if empty := [item.name for item in inputs if item.size == 0]:
        observer.warn(f"{len(empty):,} of the input files are empty, such as {empty[0]}.")
    for name, count in Counter((item.name, item.location) for item in inputs).most_common(1):
        if count > 1:
            observer.warn(f"{name[0]} is among the inputs {count} times, and is read each time.")
    return inputs, val_inputs


def _kind(options: TokenizeOptions, inputs: list[Input]) -> str:
    """What the flags say or imply, else what the first records look like."""
    fields = tuple(getattr(options, name) for name in _CHOICE_FIELDS)
    implied = {
        "text": [flag for flag in ("text_field", "separator") if getattr(options, flag)],
        "chat": [flag for flag in ("chat_template", "train_on") if getattr(options, flag)],
        "choice": [flag for flag, field in zip(_CHOICE_FIELDS, fields) if flag != f"{field}_field"],
    }
    kind = options.kind or next((kind for kind, flags in implied.items() if flags), None)
    for other, flags in implied.items():
        if flags and other != kind:
            raise LmshardError(
                f"--{flags[0].replace('_', '-')} is for {other} records, and these are {kind}. Leave it out."
            )
    if kind:
        return kind
    columns = (*(columns_of("chat", fields) or ()), *(columns_of("choice", fields) or ()), "text", "content")
    reading = Reading(None, columns, options.format, options.encoding)
    for item in itertools.islice((item for item in inputs if item.size != 0), 8):
        try:
            if records := Records(item, Unit([item]), reading, peek=True).first_records():
                return guess_kind(records, fields)
        except Unreachable as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except BrokenFile:  # plain text, or a fault that the run will report with its line
            break
    return "text"


def _framing(options: TokenizeOptions, kind: str, tokenizer: Description) -> dict[str, int | None]:
    """The ids to put before and after each document."""
    ids: dict[str, int | None] = {}
    for role, wanted, token in (("bos", options.bos, options.bos_token), ("eos", options.eos, options.eos_token)):
        named = None if token is None else tokenizer.token_id(token, f"--{role}-token")
        if named is not None and wanted is False:
            raise LmshardError(f"--no-{role} and --{role}-token contradict each other. Leave one out.")
        if kind == "chat" or (kind, role) == ("choice", "eos"):
            if wanted or (named is not None and kind == "choice"):
                cause = "A chat template adds its own" if kind == "chat" else "A question ends in its answer, not an"
                raise LmshardError(f"{cause} {role.upper()}. Leave out --{role}{'' if wanted else '-token'}.")
            wanted = False
        elif wanted is None:
            wanted = role == "eos" or named is not None or bool(tokenizer.prefix)
        if wanted and named is None:
            own = tokenizer.prefix if role == "bos" else []
            named = own[0] if len(own) == 1 else None if own else tokenizer.role_id(f"{role}_token")
            if named is None:
                raise LmshardError(
                    f"Cannot tell which token is the {role.upper()} of {options.tokenizer}. Pass --{role}-token, "
                    f"or --no-{role}."
                )
        ids[f"{role}_id"] = named if wanted else None
    return ids


def _templates(options: TokenizeOptions, tokenizer: Description) -> dict[str, str]:
    if options.chat_template:
        try:
            return {"default": Path(options.chat_template).expanduser().read_text(encoding="utf-8-sig")}
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise LmshardError(
                f"Cannot read --chat-template {options.chat_template:.200} ({cause}). Name a Jinja file."
            ) from None
    if "default" not in tokenizer.chat_templates:
        raise LmshardError(
            f"These are chat records, and {options.tokenizer} has no chat template. Use an instruct model's "
            "--tokenizer, or pass --chat-template FILE. To read one field as plain text, pass --text-field."
        )
    return {name: source for name, source in tokenizer.chat_templates.items() if name in ("default", "tool_use")}
