"""Resolve --tokenizer to a self-contained tokenizer.json, and cache the result by content.

Importing transformers takes seconds, so it runs once for each tokenizer, in a process of its own. Workers get only
the file.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from lmshard.encode.description import Description, describe
from lmshard.errors import LmshardError, brief
from lmshard.storage import locate
from lmshard.version import __version__

_HUB_CHECK_SECONDS = 3600
_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken")


def resolve_tokenizer(name: str, trust_remote_code: bool = False) -> Description:
    path = Path(os.path.expanduser(name))
    if not path.exists() and (name.endswith(".json") or name.startswith((".", "/", "~"))):
        raise LmshardError(f"The tokenizer {name} does not exist. Give a hub name, a folder or a tokenizer.json.")
    if (entry := _cache_entry(name, path, trust_remote_code)) is not None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode(entry.read_bytes(), type=Description)
    found = _from_file(path) if path.is_file() else _from_auto(str(path) if path.is_dir() else name, trust_remote_code)
    if (entry := _cache_entry(name, path, trust_remote_code, just_fetched=True)) is not None:
        with suppress(OSError):  # a read-only home only costs time
            entry.parent.mkdir(parents=True, exist_ok=True)
            locate(entry).write(msgspec.msgpack.encode(found))
    return found


def _from_file(path: Path) -> Description:
    """The file alone decides the ids. The files beside it only say which token is the EOS, and how to chat."""
    try:
        config: dict[str, Any] = {}
        for beside in (path.with_name(name) for name in _CONFIG_FILES[:2]):
            config |= json.loads(beside.read_bytes()) if beside.is_file() else {}
        if (template := path.with_name("chat_template.jinja")).is_file():
            config["chat_template"] = template.read_text(encoding="utf-8")
        return describe(path.read_text(encoding="utf-8-sig"), config)
    except Exception as error:  # tokenizers raises plain Exception
        raise LmshardError(
            f"{path} cannot be loaded as a tokenizer.json ({brief(error)}). Give a hub name, a tokenizer's folder, or "
            "its tokenizer.json."
        ) from None


def _from_auto(name: str, trust_remote_code: bool) -> Description:
    command = [sys.executable, "-m", "lmshard.encode.auto", name, str(int(trust_remote_code))]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        remedy = "Give a hub name, a folder or a tokenizer.json; a gated model needs HF_TOKEN"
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
        files = [path, *map(path.with_name, _CONFIG_FILES)] if path.is_file() else _tokenizer_files(path)
        for file in filter(Path.is_file, files):
            digest.update(file.name.encode(errors="replace") + b"\0" + file.read_bytes())
    elif commit := _hub_commit(name, just_fetched):
        digest.update(f"{name}@{commit}".encode())
    else:
        return None
    return _cache_folder() / f"{digest.hexdigest()}.msgpack"


def _tokenizer_files(folder: Path) -> list[Path]:
    files = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    return [file for file in files if file.name.endswith(_TOKENIZER_SUFFIXES)]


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
