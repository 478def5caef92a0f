"""Resolve --tokenizer to a Description, which holds a self-contained tokenizer.json. Workers get only that file.

A tokenizer.json is read as it is, a maker's own file is converted, and a hub name or a folder goes to AutoTokenizer.
The result is cached, since the last two take seconds.
"""

import os
import subprocess
from functools import partial
from pathlib import Path

import msgspec

from lmshard.errors import LmshardError, brief, did_you_mean_path
from lmshard.interpreter import python_command
from lmshard.tokenizer import cache
from lmshard.tokenizer.bpe import Inexact
from lmshard.tokenizer.convert import describe_converted, describe_folder, files_to_convert, form_of, refused
from lmshard.tokenizer.description import Description, config_beside, describe

_FILE_SUFFIXES = (".json", ".tiktoken")  # no hub name ends so
_WHAT_TO_GIVE = "a hub name, a folder, a tokenizer.json, a tiktoken rank file, a tekken.json or a SentencePiece model"


def resolve_tokenizer(name: str, trust_remote_code: bool = False) -> Description:
    if "://" in name:
        raise LmshardError(f"The tokenizer {name} is a URL. Download it, and give {_WHAT_TO_GIVE}.")
    path = Path(os.path.expanduser(name))
    if not path.exists() and (name.endswith(_FILE_SUFFIXES) or name.startswith((".", "/", "~"))):
        raise LmshardError(f"The tokenizer {name} does not exist.{did_you_mean_path(name)} Give {_WHAT_TO_GIVE}.")
    cache.await_hub_check(name)
    if found := cache.read(name, trust_remote_code):
        return found
    if path.is_file():
        found = _from_file(path)
    elif not path.is_dir():
        found = _from_auto(name, trust_remote_code)
    elif files := files_to_convert(path):
        found = describe_folder(files, partial(_from_auto, str(path), trust_remote_code))
    else:
        found = _from_auto(str(path), trust_remote_code)
    cache.write(name, trust_remote_code, found)
    return found


def _from_file(path: Path) -> Description:
    if form := form_of(path):
        try:
            return describe_converted(path, form)
        except Inexact as refusal:
            raise refused(path, refusal) from None
    try:  # a tokenizer.json alone decides the ids; the files beside it say which token is the EOS, and how to chat
        return describe(path.read_text(encoding="utf-8-sig"), config_beside(path))
    except Exception as error:  # tokenizers raises plain Exception
        raise LmshardError(
            f"{path} cannot be loaded as a tokenizer.json ({brief(error)}). Give {_WHAT_TO_GIVE}."
        ) from None


def _from_auto(name: str, trust_remote_code: bool, *hidden_modules: str) -> Description:
    command, variables = python_command(
        "lmshard.tokenizer.auto:main", name, str(int(trust_remote_code)), *hidden_modules
    )
    done = subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if "MistralCommon" in cause and not hidden_modules:  # transformers prefers that to a tokenizer.json
            return _from_auto(name, trust_remote_code, "mistral_common")
        remedy = f"Give {_WHAT_TO_GIVE}; a gated model needs HF_TOKEN"
        if "custom code" in cause:
            remedy = "Pass --trust-remote-code if you trust it"
        if cause.startswith("We couldn't connect"):  # which it says of a mistyped folder too
            cause = "it is no local path, and the hub does not have it, or cannot be reached"
        raise LmshardError(f"Cannot load the tokenizer {name}: {cause}.{did_you_mean_path(name)} {remedy}.")
    return msgspec.msgpack.decode(done.stdout, type=Description)
