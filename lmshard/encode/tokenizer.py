"""Resolve --tokenizer to a self-contained tokenizer.json, and cache the result by content.

Importing transformers takes seconds, so it runs once for each tokenizer, in a process of its own. Workers get only
the file.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec
import xxhash

from lmshard.encode.convert.converted import Inexact
from lmshard.encode.convert.file import ADDED_TOKENS_FILE, describe_converted, refused
from lmshard.encode.convert.folder import describe_folder
from lmshard.encode.convert.forms import files_to_convert, form_of
from lmshard.encode.convert.rank_file import settings_file
from lmshard.encode.description import CONFIG_FILES, Description, config_beside, describe
from lmshard.errors import LmshardError, brief
from lmshard.storage import locate
from lmshard.version import __version__

_HUB_CHECK_SECONDS = 3600
_FILE_SUFFIXES = (".json", ".tiktoken")  # no hub name ends so
_WHAT_TO_GIVE = "a hub name, a folder, a tokenizer.json, a tiktoken rank file, a tekken.json or a SentencePiece model"
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken")


def resolve_tokenizer(name: str, trust_remote_code: bool = False) -> Description:
    path = Path(os.path.expanduser(name))
    if not path.exists() and (name.endswith(_FILE_SUFFIXES) or name.startswith((".", "/", "~"))):
        raise LmshardError(f"The tokenizer {name} does not exist. Give {_WHAT_TO_GIVE}.")
    if (entry := _cache_entry(name, path, trust_remote_code)) is not None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode(entry.read_bytes(), type=Description)
    if path.is_file():
        found = _from_file(path)
    elif path.is_dir():
        found = _from_folder(path, trust_remote_code)
    else:
        found = _from_auto(name, trust_remote_code)
    if (entry := _cache_entry(name, path, trust_remote_code, just_fetched=True)) is not None:
        with suppress(OSError):  # a read-only home only costs time
            entry.parent.mkdir(parents=True, exist_ok=True)
            locate(entry).write(msgspec.msgpack.encode(found))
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


def _from_folder(folder: Path, trust_remote_code: bool) -> Description:
    load_auto = partial(_from_auto, str(folder), trust_remote_code)
    if files := files_to_convert(folder):
        return describe_folder(files, load_auto)
    return load_auto()


def _from_auto(name: str, trust_remote_code: bool, *hidden_modules: str) -> Description:
    command = [sys.executable, "-m", "lmshard.encode.auto", name, str(int(trust_remote_code)), *hidden_modules]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if "MistralCommon" in cause and not hidden_modules:  # transformers prefers that to a tokenizer.json
            return _from_auto(name, trust_remote_code, "mistral_common")
        remedy = f"Give {_WHAT_TO_GIVE}; a gated model needs HF_TOKEN"
        if "custom code" in cause:
            remedy = "Pass --trust-remote-code if you trust it"
        raise LmshardError(f"Cannot load the tokenizer {name}: {cause}. {remedy}.")
    return msgspec.msgpack.decode(done.stdout, type=Description)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lmshard"


def _cache_entry(name: str, path: Path, trust_remote_code: bool, just_fetched: bool = False) -> Path | None:
    libraries = [version("tokenizers"), "" if path.is_file() else version("transformers")]
    digest = xxhash.xxh3_128(repr([__version__, Description.__struct_fields__, libraries, trust_remote_code]).encode())
    if path.exists():
        for file in filter(Path.is_file, _tokenizer_files(path)):
            digest.update(file.name.encode(errors="replace") + b"\0" + file.read_bytes())
        if path.is_dir() and files_to_convert(path):  # its description may hold a warning that names it
            digest.update(os.fsencode(path))
    elif commit := _hub_commit(name, just_fetched):
        digest.update(f"{name}@{commit}".encode())
    else:
        return None
    return _cache_folder() / f"{digest.hexdigest()}.msgpack"


def _tokenizer_files(path: Path) -> list[Path]:
    """All that may decide what a file or a folder resolves to."""
    if path.is_file():
        return [path, settings_file(path), *map(path.with_name, [*CONFIG_FILES, ADDED_TOKENS_FILE])]
    files = [*path.iterdir(), *path.glob("additional_chat_templates/*")]
    return sorted({*(file for file in files if file.name.endswith(_TOKENIZER_SUFFIXES)), *files_to_convert(path)})


def _hub_commit(name: str, just_fetched: bool) -> str | None:
    """The commit in the hub client's own cache, which is brought up to date at most once an hour."""
    home = os.environ.get("HF_HOME") or _cache_folder().with_name("huggingface")
    cache = Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")))
    reference = cache / f"models--{name.replace('/', '--')}" / "refs" / "main"
    if not reference.is_file():
        return None
    checked = _cache_folder() / f"{xxhash.xxh3_128_hexdigest(os.fsencode(reference))}.checked"
    if not checked.exists() or time.time() - checked.stat().st_mtime > _HUB_CHECK_SECONDS:
        if not just_fetched:
            from huggingface_hub import hf_hub_download

            with suppress(Exception):  # offline, the cached commit stands, as it does for AutoTokenizer
                hf_hub_download(name, "tokenizer_config.json")
        with suppress(OSError):
            checked.parent.mkdir(parents=True, exist_ok=True)
            checked.touch()
    return reference.read_text().strip()
